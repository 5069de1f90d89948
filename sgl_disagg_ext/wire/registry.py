"""The wires, by the value of SGL_DISAGG_TRANSPORT. Each is imported only when it is chosen."""

from collections.abc import Callable
from dataclasses import dataclass

from sgl_disagg_ext.addresses import is_loopback
from sgl_disagg_ext.kernels.copier import Copier
from sgl_disagg_ext.settings import MAPPED, NIXL, Settings
from sgl_disagg_ext.wire.base import Wire


@dataclass(frozen=True, kw_only=True)
class Site:
    """Where a wire is to run."""

    host: str
    copier: Copier
    settings: Settings
    # Whether the pools are on a GPU, and its number if so.
    cuda: bool = False
    gpu: int = 0
    ib_devices: str | None = None


def _mooncake(site: Site) -> Wire:
    from sgl_disagg_ext.wire.mooncake.transport import TransportRequest
    from sgl_disagg_ext.wire.mooncake.wire import MooncakeWire

    request = TransportRequest.resolve(site.settings, site.ib_devices, site.cuda)
    return MooncakeWire(site.host, request, site.copier, site.settings.nat_networks())


def _mapped(site: Site) -> Wire:
    from sgl_disagg_ext.wire.mapped.wire import MappedWire

    return MappedWire(site.host, site.copier, site.cuda)


def _nixl(site: Site) -> Wire:
    from sgl_disagg_ext.wire.nixl.options import Options
    from sgl_disagg_ext.wire.nixl.wire import NixlWire

    options = Options.read(site.ib_devices, is_local=is_loopback(site.host))
    gpu = site.gpu if site.cuda else None
    return NixlWire(site.host, options, site.copier, gpu, site.settings.nat_networks())


WIRES: dict[str, Callable[[Site], Wire]] = {
    "auto": _mooncake,
    "mooncake": _mooncake,
    "tcp": _mooncake,
    "rdma": _mooncake,
    MAPPED: _mapped,
    NIXL: _nixl,
}


def start_wire(site: Site) -> Wire:
    return WIRES[site.settings.transport](site)
