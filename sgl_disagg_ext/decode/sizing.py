"""How many Mamba state slots a decode server has, and how many requests they serve."""

from typing import Literal

from msgspec import Struct

from sgl_disagg_ext.errors import ConfigError

# SGLang never runs more than this unless it is told to.
DEFAULT_MAX_RUNNING = 4096

Limit = Literal["--max-mamba-cache-size", "--mamba-full-memory-ratio", "--max-running-requests"]


class MambaSizes(Struct, frozen=True):
    """All for one DP rank."""

    slots: int
    running: int
    in_transfer: int
    slots_per_request: int
    limited_by: Limit


def size_mamba_pool(
    *,
    cap: int | None,
    affordable: int | None,
    max_running: int | None,
    extra_slots: int,
    per_request: int,
    radix_cache: bool,
) -> MambaSizes:
    """Fit requests into `cap` slots or, without a cap, into the `affordable` ones, if given.

    Running requests are served first; requests in transfer get what is left. Slots that no
    request can use are allocated only if the radix cache can keep states in them.
    """
    running = DEFAULT_MAX_RUNNING if max_running is None else max_running
    wanted = (running + extra_slots) * per_request
    budget = next(slots for slots in (cap, affordable, wanted) if slots is not None)
    limit: Limit = "--mamba-full-memory-ratio" if cap is None else "--max-mamba-cache-size"
    requests = budget // per_request
    if requests < 1:
        fix = (
            "Raise --mem-fraction-static" if cap is None else f"Raise it to {per_request} a DP rank"
        )
        without_cache = ", or turn decode's radix cache off" if radix_cache else ""
        raise ConfigError(
            f"{limit} leaves {max(budget, 0)} Mamba slots, and one request needs {per_request}. "
            f"{fix}{without_cache}."
        )
    if max_running is None:
        running = min(running, max(1, requests - extra_slots))
    running = min(running, requests)
    in_transfer = min(extra_slots, requests - running)
    slots = budget if radix_cache else (running + in_transfer) * per_request
    limited_by: Limit = limit if budget < wanted else "--max-running-requests"
    return MambaSizes(slots, running, in_transfer, per_request, limited_by)
