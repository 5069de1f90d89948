"""Keeps a server whose every address is on loopback out of reach of other hosts.

Whatever SGLang's addresses are, PyTorch's store listens on all interfaces, and Gloo and NCCL on the
host's own address.
"""

import logging
import os
from typing import Any

from sgl_disagg_ext.addresses import is_loopback
from sgl_disagg_ext.wire.guards.sockets import confine_listeners

logger = logging.getLogger(__name__)


def applies(host: str, nodes: int) -> bool:
    return nodes == 1 and is_loopback(host) and is_loopback(os.environ.get("SGLANG_HOST_IP", ""))


def prepare(config: Any) -> None:
    """In the launcher, before any rank has started."""
    if applies(config.host, config.nnodes):
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo")


def confine() -> None:
    """In a rank, once PyTorch's process group stands."""
    from sglang.srt.runtime_context import get_parallel, get_serving

    try:
        if applies(get_serving().host, get_parallel().nnodes):
            confine_listeners()
    except OSError as error:
        logger.warning("This kernel cannot keep PyTorch's ports from other hosts (%s).", error)
