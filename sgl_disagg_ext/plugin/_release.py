"""What differs between SGLang's releases. The rest of this package asks `release()` for it.

This loads in every SGLang process, so each method imports what it needs from SGLang itself.
"""

from functools import cache
from importlib import metadata
from typing import Any

from packaging.specifiers import SpecifierSet

from sgl_disagg_ext.errors import ConfigError

# We hook SGLang's internals, which any release may change.
TESTED_SGLANG = SpecifierSet(">=1.0.1,<1.0.2")


class Release1_0:
    last_resolution_step = "validate_training_free_loop"
    # The targets of hooks, under `sglang.srt`.
    checksum_factory = "disaggregation.checksum.KvChecksumComputer.for_kv_args"
    health_check = "managers.tokenizer_manager.TokenizerManager.create_health_check_rid"
    queued_abort = "managers.scheduler_components.request_retirer.RequestRetirer.abort"
    rejection = "managers.scheduler_components.request_retirer.RequestRetirer.retire_unadmitted"
    retraction = "managers.schedule_batch.retract_decode"

    def mamba_tracking_slots(self, extra_buffer: bool, overlap: bool) -> int:
        from sglang.srt.mem_cache.allocation_sizing import get_mamba_tracking_slots

        return get_mamba_tracking_slots(extra_buffer=extra_buffer, overlap=overlap)

    def transfer_of(self, queue: Any, req: Any) -> tuple[int, Any]:
        """The tokens and the state payloads that a transfer of `req` would have now."""
        from sglang.srt.disaggregation.utils import pre_alloc_fill_len

        tokens = pre_alloc_fill_len(req)
        return tokens, queue.state_transfer_payloads(req, total_prefix_len=0, seq_len=tokens)

    def steps_in_flight(self, scheduler: Any) -> Any:
        """The overlap scheduler's deque of steps whose results it has yet to take."""
        return scheduler.inflight_steps


ADAPTERS = {SpecifierSet("==1.0.*"): Release1_0}


def installed_version(*distributions: str) -> str | None:
    for name in distributions:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return None


def check_sglang(version: str | None) -> None:
    if version is None or not TESTED_SGLANG.contains(version, prereleases=True):
        found = "is not installed" if version is None else f"{version} is not a tested release"
        raise ConfigError(f"SGLang {found}", fix=f"Run: pip install 'sglang{TESTED_SGLANG}'")


def sglang_version() -> str | None:
    return installed_version("sglang", "sglang-cpu")


@cache
def release() -> Release1_0:
    check_sglang(version := sglang_version() or "0")
    return next(kind() for served, kind in ADAPTERS.items() if served.contains(version, True))
