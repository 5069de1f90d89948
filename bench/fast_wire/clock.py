"""Lets a modelled call take its time, with the GIL or really without it."""

import ctypes
import time

import numpy as np
from numba import njit, types

_clock_gettime = types.ExternalFunction("clock_gettime", types.int32(types.int32, types.int64))
_usleep = types.ExternalFunction("usleep", types.int32(types.uint32))
_CLOCK_MONOTONIC = time.CLOCK_MONOTONIC
# Linux lets a sleep run this much too long, so a shorter wait is spent spinning.
_SLEEP_OVERSHOOT_SECONDS = 50e-6
# Long enough for a thread that waits for the GIL to wake up and take it.
_HAND_OVER_SECONDS = 100e-6
_LIBC = ctypes.PyDLL(None)


@njit("void(f8)", nogil=True, cache=True)
def _pass_time_until(moment: float) -> None:
    now = np.zeros(2, dtype=np.int64)
    while True:
        _clock_gettime(np.int32(_CLOCK_MONOTONIC), np.int64(now.ctypes.data))
        left = moment - now[0] - now[1] * 1e-9
        if left <= 0:
            return
        if left > _SLEEP_OVERSHOOT_SECONDS:
            _usleep(np.uint32((left - _SLEEP_OVERSHOOT_SECONDS) * 1e6))


class Clock:
    def __init__(self) -> None:
        # While this is set, every release of the GIL loses it, as on the H200.
        self.scheduler_is_busy = False
        self.releases = 0

    def hold(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            pass

    def release(self, seconds: float) -> None:
        self.release_until(time.monotonic() + seconds)

    def release_until(self, moment: float) -> None:
        self.releases += 1
        soonest = time.monotonic() + _HAND_OVER_SECONDS if self.scheduler_is_busy else 0.0
        _pass_time_until(max(moment, soonest))

    def hold_without_a_core(self) -> None:
        """A moment of a busy scheduler, for when this machine lacks a core for each of them."""
        _LIBC.usleep(100)
