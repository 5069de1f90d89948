"""Sends a byte on each control connection for as long as this process runs.

Its thread never needs the GIL. So a rank that hogs the GIL stays alive to its peers, and a frozen
one does not.
"""

import ctypes
import socket
import threading
from typing import Any

import numpy as np
from numba import njit, types

from sgl_disagg_ext.transfer.control.framing import PULSE

_MOST_DESCRIPTORS = 1 << 20
_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_LIBC = ctypes.PyDLL(None)

_word, _int = types.int64, types.int32
_lock = types.ExternalFunction("pthread_mutex_lock", _int(_word))
_unlock = types.ExternalFunction("pthread_mutex_unlock", _int(_word))
_send = types.ExternalFunction("send", _word(_int, _word, _word, _int))
_usleep = types.ExternalFunction("usleep", _int(types.uint32))


@njit("void(b1[::1], i8[::1], i8[::1], u1[::1], i8)", nogil=True, cache=True)
def _beat(is_open: Any, bound: Any, mutex: Any, pulse: Any, microseconds: int) -> None:
    """Runs until `bound[0]`, which lies above every open descriptor, is negative."""
    while bound[0] >= 0:
        _lock(np.int64(mutex.ctypes.data))
        for descriptor in range(bound[0]):
            if is_open[descriptor]:
                _send(np.int32(descriptor), np.int64(pulse.ctypes.data), 1, np.int32(_FLAGS))
        _unlock(np.int64(mutex.ctypes.data))
        _usleep(np.uint32(microseconds))


class Pulse:
    def __init__(self, seconds: float) -> None:
        self._is_open = np.zeros(_MOST_DESCRIPTORS, dtype=np.bool_)
        self._bound = np.zeros(1, dtype=np.int64)
        # Zeros are an unlocked `pthread_mutex_t`.
        self._mutex = np.zeros(16, dtype=np.int64)
        pulse = np.frombuffer(bytearray(PULSE), dtype=np.uint8)
        arguments = self._is_open, self._bound, self._mutex, pulse, int(seconds * 1e6)
        threading.Thread(target=_beat, args=arguments, name="sgl-disagg-pulse", daemon=True).start()

    def add(self, descriptor: int) -> None:
        self._is_open[descriptor] = True
        self._bound[0] = max(self._bound[0], descriptor + 1)

    def remove(self, descriptor: int) -> None:
        """Call this before closing it, or a pulse could reach the next socket with its number."""
        mutex = ctypes.c_void_p(self._mutex.ctypes.data)
        _LIBC.pthread_mutex_lock(mutex)
        self._is_open[descriptor] = False
        _LIBC.pthread_mutex_unlock(mutex)

    def stop(self) -> None:
        self._bound[0] = -1
