"""Waits for a batch of Mooncake writes, without the GIL and without spinning.

Mooncake's Python calls cannot do this. They spin on a core, and they return at the first failed
descriptor while the others may still be sent, so nobody could say when the target is safe to
reuse. The C++ methods beneath them report each descriptor, and are called here.
"""

import ctypes
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

# `getTransferStatus`, `getBatchTransferStatus` and `freeBatchID` of `mooncake::TransferEngine`.
_METHODS = (
    "_ZN8mooncake14TransferEngine17getTransferStatusEmmRNS_9Transport14TransferStatusE",
    "_ZN8mooncake14TransferEngine22getBatchTransferStatusEmRNS_9Transport14TransferStatusE",
    "_ZN8mooncake14TransferEngine11freeBatchIDEm",
)
# Values of `TransferStatusEnum`. A descriptor that has timed out (5) may still be sent.
_WAITING, _COMPLETED, _FAILED = 0, 4, 6
_INTERRUPTED = -1
_SHORTEST_NAP_MICROSECONDS, _LONGEST_NAP_MICROSECONDS = 30, 20_000

_usleep = types.ExternalFunction("usleep", types.int32(types.uint32))


@intrinsic
def _call(_: Any, method: Any, result: Any, engine: Any, a: Any, b: Any, c: Any) -> Any:
    """Call a C++ method that returns its `Status` through the hidden pointer `result`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        word = ir.IntType(64)
        status = ir.LiteralStructType([word, word]).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [status, word, word, word, word])
        arguments = [builder.inttoptr(args[1], status), *args[2:]]
        builder.call(
            builder.inttoptr(args[0], kind.as_pointer()), arguments, arg_attrs={0: ("sret",)}
        )

    return types.void(*[types.int64] * 6), emit


@njit("i8(i8[::1], i8, i8, i8, i8, i8, i8[::1])", nogil=True, cache=True)
def _wait(
    methods: Any, engine: int, batch: int, count: int, expected: int, precision: int, closed: Any
) -> int:
    of_descriptor, of_batch, free = methods
    outputs = np.zeros(32, dtype=np.int32)
    state = np.int64(outputs.ctypes.data)
    result = state + 64
    # The last descriptor tends to end last, and is cheaper to ask about than the whole batch.
    # Only after a failure does each descriptor have to be asked about in turn.
    last, whole = -2, -1
    step, outcome, waited = last, _COMPLETED, expected
    while step < count and not (step == 0 and outcome == _COMPLETED):
        if closed[0]:
            return _INTERRUPTED
        outputs[0] = _WAITING
        if step == whole:
            _call(of_batch, result, engine, batch, state, 0)
            outcome = outputs[0]
        else:
            _call(of_descriptor, result, engine, batch, count - 1 if step == last else step, state)
        if outputs[0] == _COMPLETED or outputs[0] == _FAILED:
            step += 1
        else:
            nap = min(_SHORTEST_NAP_MICROSECONDS + waited // precision, _LONGEST_NAP_MICROSECONDS)
            _usleep(np.uint32(nap))
            waited += nap
    _call(free, result, engine, batch, 0, 0)
    return outcome


class Batches:
    """A wait naps for a `precision`-th of its expected length plus its length so far.

    Raises AttributeError if the library at `path` does not export the methods.
    """

    def __init__(self, path: str, engine: int, precision: int) -> None:
        library = ctypes.CDLL(path)
        addresses = [ctypes.cast(getattr(library, name), ctypes.c_void_p) for name in _METHODS]
        self._methods = np.array([address.value for address in addresses], dtype=np.int64)
        self._engine = engine
        self._precision = precision
        self._closed = np.zeros(1, dtype=np.int64)

    def wait(self, batch: int, count: int, expected_seconds: float = 0) -> bool:
        """Returns once all `count` descriptors have ended, and says whether all of them arrived."""
        pace = int(expected_seconds * 1e6), self._precision
        outcome = _wait(self._methods, self._engine, batch, count, *pace, self._closed)
        if outcome == _INTERRUPTED:
            raise InterruptedError("the engine was closed during a write")
        return bool(outcome == _COMPLETED)

    def close(self) -> None:
        self._closed[0] = 1
