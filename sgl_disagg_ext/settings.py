"""The `SGL_DISAGG_*` environment variables, parsed and checked once."""

import difflib
import ipaddress
import logging
import os
import re
from collections.abc import Mapping, MutableMapping
from fnmatch import fnmatchcase
from typing import Annotated, Any, Final, Literal
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta

from sgl_disagg_ext.addresses import without_password
from sgl_disagg_ext.errors import ConfigError

logger = logging.getLogger(__name__)

PREFIX = "SGL_DISAGG_"
MIB = 1 << 20
# The mapped wire's setting, which is also its name on a GPU, and its name in host memory.
MAPPED: Final = "mapped"
MAPPED_HOST = "mapped_host"
NIXL = "nixl"
BUILT_IN_NAMES = ("mooncake", "mooncake_tcp")
# The names of a backend that ask for NIXL: SGLang's own, and ours.
NIXL_EXT = "nixl_ext"
NIXL_NAMES = (NIXL, NIXL_EXT)
# The launcher puts here the name of the backend that ours has replaced, for its ranks' logs.
REPLACED = "SGLANG_MOONCAKE_EXT_REPLACED"
_OPTIONAL_FACTS = "adapter|media|weights|weight_version|rope|kv_recipe|kv_scales"
_SECRETS = ("token", "bootstrap_url")

Network = ipaddress.IPv4Network | ipaddress.IPv6Network


def default_staging_mb(gpu_bytes: int) -> int:
    """A fast wire needs large chunks to stay full, but a small GPU cannot spare much."""
    return min(max(gpu_bytes // 64 // MIB, 256), 1024)


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """Each field is read from the variable `SGL_DISAGG_<FIELD>`; docs/settings.md explains them."""

    transport: Literal["auto", "mooncake", "tcp", "rdma", "mapped", "nixl"] = "auto"
    path: Literal["auto", "packed", "direct"] = "auto"
    staging_mb: Annotated[int, Meta(ge=8, le=16384)] = 256
    retraction_store_mb: Annotated[float, Meta(ge=0, le=1 << 22)] = 4096
    withhold_limit: Annotated[float, Meta(ge=0, le=1)] = 0.25
    write_timeout: Annotated[float, Meta(gt=0, le=86400)] = 30
    one_sided_timeout: Annotated[float, Meta(ge=10, le=86400)] = 10
    control_ports: Annotated[str, Meta(pattern=r"^\d{1,5}-\d{1,5}$")] | None = None
    bootstrap_url: str | None = None
    token: Annotated[str, Meta(pattern=r"^[!-~]+$", max_length=512)] | None = None
    prefill_hosts: Annotated[str, Meta(pattern=r"^[\w.*:/, -]+$")] | None = None
    nat_hosts: str | None = None
    unchecked: (
        Annotated[str, Meta(pattern=rf"^({_OPTIONAL_FACTS})( *, *({_OPTIONAL_FACTS}))*$")] | None
    ) = None
    replace_mooncake: bool = False
    replace_nixl: bool = False
    slow_seconds: Annotated[float, Meta(ge=0, le=86400)] = 1
    layerwise: bool = False
    layer_step_kb: Annotated[int, Meta(ge=1, le=1 << 22)] | None = None
    reuse: bool = False
    pull_seconds: Annotated[float, Meta(gt=0, le=86400)] | None = None

    @classmethod
    def from_env(cls, environ: Mapping[str, str] = os.environ, gpu_bytes: int = 0) -> "Settings":
        """`gpu_bytes` is the memory of the rank's GPU, if that sends over RDMA or NVLink."""
        values: dict[str, Any] = {"staging_mb": default_staging_mb(gpu_bytes)}
        for variable in environ:
            if not variable.startswith(PREFIX) or not (raw := environ[variable]).strip():
                continue
            field = variable.removeprefix(PREFIX).lower()
            if field in cls.__struct_fields__:
                values[field] = _parse(variable, field, raw.strip())
            elif field not in ("api_key", "router_key"):  # Only the command line reads these.
                _report_unknown(variable, field)
        settings = _with_default_wire(cls(**values), environ)
        if settings.is_mapped and settings.path == "packed":
            problem = f"{PREFIX}PATH=packed needs staging, which {PREFIX}TRANSPORT=mapped has not"
            raise ConfigError(problem, fix=f"Unset {PREFIX}PATH.")
        settings.control_port_range()
        settings.allows_prefill("")
        settings.nat_networks()
        if settings.bootstrap_url is not None:
            _check_url(settings.bootstrap_url)
        return settings

    def __repr__(self) -> str:
        shown = {
            name: "..." if value and name in _SECRETS else value
            for name, value in msgspec.structs.asdict(self).items()
        }
        return f"Settings({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

    @property
    def is_mapped(self) -> bool:
        return self.transport == MAPPED

    @property
    def uses_mooncake(self) -> bool:
        return self.transport not in (MAPPED, NIXL)

    @property
    def staging_bytes(self) -> int:
        """For KV on its way from prefill to decode."""
        return 0 if self.is_mapped else self.staging_mb * MIB

    @property
    def pull_staging_bytes(self) -> int:
        """For KV on its way back."""
        return max(self.staging_mb // 4, 8) * MIB if self.reuse else 0

    @property
    def all_staging_bytes(self) -> int:
        """What a rank takes from its KV pool."""
        return self.staging_bytes + self.pull_staging_bytes

    def unchecked_facts(self) -> frozenset[str]:
        return frozenset(_listed(self.unchecked))

    def allows_prefill(self, host: str) -> bool:
        # A list, so that a bad entry is reported wherever it stands.
        covered = [_covers(entry, host) for entry in _listed(self.prefill_hosts)]
        return self.prefill_hosts is None or any(covered)

    def nat_networks(self) -> list[Network]:
        try:
            return [ipaddress.ip_network(entry, strict=False) for entry in _listed(self.nat_hosts)]
        except ValueError as error:
            fix = "Write addresses like 10.1.2.3 or 10.0.0.0/8."
            raise ConfigError(f"{PREFIX}NAT_HOSTS is not valid: {error}", fix=fix) from None

    def control_port_range(self) -> range | None:
        if self.control_ports is None:
            return None
        first, last = map(int, self.control_ports.split("-"))
        if not 0 < first <= last < 65536:
            raise ConfigError(
                f"{PREFIX}CONTROL_PORTS={self.control_ports} is not a port range like 17100-17199."
            )
        return range(first, last + 1)


def replaces(backend: str, environ: Mapping[str, str] = os.environ) -> bool:
    """Whether that name stands for this backend. No setting that does not concern it is read."""
    if (variable := replacing_variable(backend)) is None:
        return backend == NIXL_EXT
    settings = Settings.from_env({variable: environ.get(variable, "")})
    return settings.replace_mooncake or settings.replace_nixl


def replacing_variable(backend: str) -> str | None:
    if backend in BUILT_IN_NAMES:
        return f"{PREFIX}REPLACE_MOONCAKE"
    return f"{PREFIX}REPLACE_NIXL" if backend == NIXL else None


def stand_in_for(backend: str, environ: MutableMapping[str, str] = os.environ) -> None:
    """Notes the name that the user gave, and makes its wire the default."""
    environ[REPLACED] = backend
    chosen = environ.get(f"{PREFIX}TRANSPORT", "").strip().lower()
    if backend in NIXL_NAMES and chosen in ("", "auto"):
        environ[f"{PREFIX}TRANSPORT"] = NIXL


def transport_setting(environ: Mapping[str, str] = os.environ) -> Settings:
    """This checks no other setting, so a mistake in one of those does not get in the way."""
    variable = f"{PREFIX}TRANSPORT"
    return _with_default_wire(Settings.from_env({variable: environ.get(variable, "")}), environ)


def asks_for_mapped_wire(environ: Mapping[str, str] = os.environ) -> bool:
    return transport_setting(environ).is_mapped


def asks_for_nixl(environ: Mapping[str, str] = os.environ) -> bool:
    return transport_setting(environ).transport == NIXL


_EXPECTED = {
    "replace_mooncake": "1 or 0",
    "replace_nixl": "1 or 0",
    "layerwise": "1 or 0",
    "reuse": "1 or 0",
    "pull_seconds": "a number of seconds above 0, and at most 86400",
    "layer_step_kb": "a whole number of KiB from 1 to 4194304",
    "transport": "auto, mooncake, tcp, rdma, mapped or nixl",
    "path": "auto, packed or direct",
    "staging_mb": "a whole number of MiB from 8 to 16384",
    "retraction_store_mb": "a number of MiB, 0 or more",
    "withhold_limit": "a fraction from 0 to 1",
    "write_timeout": "a number of seconds above 0, and at most 86400",
    "one_sided_timeout": "a number of seconds from 10 to 86400",
    "slow_seconds": "a number of seconds from 0 to 86400",
    "control_ports": "a port range like 17100-17199",
    "prefill_hosts": "addresses, networks and names, like 10.0.0.0/8,*.prefill.svc",
    "nat_hosts": "addresses and networks, like 10.1.2.3,10.2.0.0/16",
    "unchecked": f"some of {_OPTIONAL_FACTS.replace('|', ', ')}",
    "token": "at most 512 printable ASCII characters without spaces",
}


def _with_default_wire(settings: Settings, environ: Mapping[str, str]) -> Settings:
    """Where Mooncake would use CUDA IPC, the mapped wire does so faster. It cannot pack."""
    over_cuda_ipc = (
        "MC_INTRANODE_NVLINK" in environ
        and "MC_FORCE_TCP" not in environ
        and environ.get("MOONCAKE_PROTOCOL", "rdma").lower() == "rdma"
    )
    packs = environ.get(f"{PREFIX}PATH", "").strip().lower() == "packed"
    if settings.transport == "auto" and over_cuda_ipc and not packs:
        return msgspec.structs.replace(settings, transport=MAPPED)
    return settings


def _listed(text: str | None) -> list[str]:
    return (text or "").replace(",", " ").split()


def _covers(entry: str, host: str) -> bool:
    """A network covers only addresses, and a name only names: `10.*` could be `10.example.org`."""
    if "/" not in entry and ":" not in entry and re.search("[A-Za-z]", entry):
        return fnmatchcase(host.lower(), entry.lower())
    try:
        network = ipaddress.ip_network(entry, strict=False)
    except ValueError:
        fix = "Write addresses like 10.1.2.3 or 10.0.0.0/8, and names without a port."
        raise ConfigError(f"{PREFIX}PREFILL_HOSTS has the entry {entry!r}", fix=fix) from None
    try:
        return ipaddress.ip_address(host) in network
    except ValueError:
        return False


def _parse(variable: str, field: str, raw: str) -> object:
    value = raw.lower() if field in ("transport", "path", "unchecked") else raw
    try:
        if value.lower() == "null":  # Lax conversion would read it as "unset".
            raise msgspec.ValidationError
        return getattr(msgspec.convert({field: value}, Settings, strict=False), field)
    except msgspec.ValidationError:
        shown = variable if field == "token" else f"{variable}={without_password(raw)!r}"
        expected = _EXPECTED.get(field, "a URL")
        raise ConfigError(f"{shown} is not valid: expected {expected}.") from None


def _report_unknown(variable: str, field: str) -> None:
    near = difflib.get_close_matches(field, Settings.__struct_fields__, n=1, cutoff=0.85)
    if near:
        meant = PREFIX + near[0].upper()
        raise ConfigError(f"{variable} is not a setting", fix=f"Did you mean {meant}?")
    # Not an error: Kubernetes injects such names for a Service called sgl-disagg-*.
    logger.warning("%s is not a setting of sgl-disagg-ext and has no effect.", variable)


def _check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    # Routes are appended to it, so it cannot have a query or a fragment.
    if not valid or "?" in url or "#" in url:
        shown = without_password(url)
        raise ConfigError(f"{PREFIX}BOOTSTRAP_URL={shown!r} is not a URL like http://daemon:8998.")
