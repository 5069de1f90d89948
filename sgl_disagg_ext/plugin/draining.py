"""Takes a server out of service, for `sgl-disagg drain` or after SIGTERM.

The state is a file, because a server may have several tokenizer processes.
"""

import asyncio
import atexit
import logging
from collections.abc import Callable
from typing import Any

from sgl_disagg_ext.bootstrap.drain import DrainOrder, DrainStatus, State
from sgl_disagg_ext.plugin import health

logger = logging.getLogger(__name__)

# SGLang answers nothing while it shuts down, so a router must first see a failed health check.
_NOTICE_SECONDS = 3.0
_MARKED: tuple[State, ...] = ("closed", "leaving")


def state() -> State:
    return next((each for each in _MARKED if health.marker(each).exists()), "serving")


def is_closed() -> bool:
    return health.marker("closed").exists()


def obey(tokenizer: Any, order: DrainOrder) -> DrainStatus:
    if order.state not in (None, state()) and not hasattr(tokenizer, "mooncake_ext_terminated"):
        _become(order.state)
    return DrainStatus(state(), len(tokenizer.rid_to_state))


def close_before_exit(original: Callable[..., None], handler: Any, *signal: Any) -> None:
    """SGLang would go on taking requests, and leave its last ones unanswered."""
    notice = 0 if is_closed() else _NOTICE_SECONDS
    handler.tokenizer_manager.mooncake_ext_terminated = True
    _become("closed")
    asyncio.get_running_loop().call_later(notice, original, handler, *signal)


def _become(new: State | None) -> None:
    logger.warning("This server is now %s.", new)
    if new in _MARKED:
        health.marker(new).touch()
        atexit.register(health.marker(new).unlink, missing_ok=True)
    for old in _MARKED:
        if old != new:
            health.marker(old).unlink(missing_ok=True)
