"""The names under which Mooncake writes to peers.

Mooncake keeps for good what it has learnt under a name. So each new process at an address gets a
new name, in which the port is spelled with more leading zeros.
"""

import contextlib
import ctypes
import threading
from collections import Counter
from collections.abc import Iterator

from sgl_disagg_ext.addresses import join_address, split_address
from sgl_disagg_ext.wire.mooncake.native import STRING_ARGUMENT, String

_MOST_ADDRESSES = 16384
# `mooncake::TransferEngine::removeLocalSegment(std::string const&)`.
_REMOVE = f"_ZN8mooncake14TransferEngine18removeLocalSegmentE{STRING_ARGUMENT}"


class Sessions:
    """Raises AttributeError if the library does not export the method that forgets a name."""

    def __init__(self, library: str, engine: int) -> None:
        self._remove, self._engine = ctypes.PyDLL(library)[_REMOVE], ctypes.c_void_p(engine)
        self._known: dict[str, tuple[str, int]] = {}
        self._fewest_zeros = 0
        self._submitting: Counter[str] = Counter()
        self._changed = threading.Condition()

    def name_for(self, session: str, process: str) -> str:
        if session not in self._known and len(self._known) >= _MOST_ADDRESSES:
            # To forget the old names safely, give every later one more zeros than any of them had.
            self._fewest_zeros = 1 + max(zeros for _, zeros in self._known.values())
            self._known.clear()
        known, zeros = self._known.get(session, (process, self._fewest_zeros))
        zeros += known != process
        self._known[session] = process, zeros
        host, port = split_address(session)
        return join_address(host, "0" * zeros + str(port))

    @contextlib.contextmanager
    def submitting(self, name: str) -> Iterator[None]:
        """Mooncake cannot report on a batch whose peer it forgot in the middle of submitting."""
        with self._changed:
            self._submitting[name] += 1
        try:
            yield
        finally:
            with self._changed:
                self._submitting -= Counter([name])
                self._changed.notify_all()

    def forget(self, name: str) -> None:
        """Mooncake then fails what it would have retried, and what is submitted to `name` later."""
        with self._changed:
            self._changed.wait_for(lambda: not self._submitting[name])
            self._remove(self._engine, ctypes.byref(String(name.encode(), len(name))))
