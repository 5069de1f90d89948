"""Ports for servers that will bind them only seconds from now."""

import random
import socket

from sgl_disagg_ext.errors import DisaggError

LOOPBACK = "127.0.0.1"

# Nothing else takes one of these in the meantime. Mooncake draws its ports from 15000 to 17000,
# SGLang from 22000 to 29999, and the kernel from 32768 up.
_CANDIDATES = range(17100, 22000)
_handed_out: set[int] = set()


def is_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((LOOPBACK, port))
        except OSError:
            return False
    return True


def free_port() -> int:
    """A port that is free now, and that this process has not been given before."""
    for port in random.SystemRandom().sample(_CANDIDATES, 500):
        if port not in _handed_out and is_free(port):
            _handed_out.add(port)
            return port
    raise DisaggError(f"No free port from {_CANDIDATES.start} to {_CANDIDATES.stop - 1}.")
