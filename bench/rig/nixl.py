"""Makes SGLang's own NIXL backend a fair rival on a machine with few cores and perhaps no GPU."""

import functools
from typing import Any

_PROGRESS_MICROSECONDS = 10_000


@functools.cache
def tame_built_in_nixl(device: str) -> None:
    """Its progress threads then sleep until UCX wakes them, as ours do, rather than spin.

    It also registers every pool as GPU memory, which fails on the CPU.
    """
    from nixl import _api, _bindings

    spinning, start = _bindings.nixlAgent, _api.nixl_agent.__init__

    def sleeping(name: str, config: Any) -> Any:
        config.pthrDelay = _PROGRESS_MICROSECONDS
        return spinning(name, config)

    def start_tamed(agent: Any, *arguments: Any, **options: Any) -> None:
        _bindings.nixlAgent = sleeping
        try:
            start(agent, *arguments, **options)
        finally:
            _bindings.nixlAgent = spinning
        if device == "cpu":
            agent.nixl_mems["VRAM"] = agent.nixl_mems["DRAM"]

    _api.nixl_agent.__init__ = start_tamed
