"""The limit: one engine write or one memory copy for each pair of ranks, in the same pools."""

from collections.abc import Iterator

from bench.rig.driver import Servers, call, collect, post

# Longer than any plain write on a fast wire.
_BUSY_SECONDS = 0.1


class PlainWrites:
    def __init__(self, servers: Servers) -> None:
        self._servers = servers
        engines = call(servers.ranks, "start_raw_engine", hosts=servers.hosts)
        self._source_bytes = engines[0][2]
        self._raw = [(session, address) for session, address, _ in engines[len(servers.prefill) :]]

    def map_peers(self) -> None:
        """After this, `time` can take the command "copy_raw"."""
        sessions = (session for session, _ in self._raw)
        exports = dict(zip(sessions, call(self._servers.decode, "export_raw"), strict=True))
        call(self._servers.prefill, "map_raw", exports=exports)

    def time(self, needed: int, busy: bool = False, command: str = "write_raw") -> float:
        """The seconds that `needed` bytes take. With `busy`, a decode rank counts meanwhile."""
        senders = self._servers.prefill
        counting = self._servers.decode[:1] if busy else []
        size = needed // max(len(senders), len(self._raw))
        # As before any other transfer, so that the caches are in the same state.
        call(self._servers.decode, "clear")
        post(counting, "count_for", seconds=_BUSY_SECONDS)
        for index, rank in enumerate(senders):
            post([rank], command, writes=list(self._writes(index, size)))
        replies = collect(senders)
        collect(counting)
        return float(max(r["ended"] for r in replies) - min(r["began"] for r in replies))

    def _writes(self, sender: int, size: int) -> Iterator[tuple[str, int, int, int]]:
        senders, receivers = len(self._servers.prefill), len(self._raw)
        if senders >= receivers:
            fan_in = senders // receivers
            session, address = self._raw[sender // fan_in]
            yield session, 0, address + sender % fan_in * size, size
            return
        fan_out = receivers // senders
        for turn, (session, address) in enumerate(self._raw[sender * fan_out :][:fan_out]):
            # Replicated heads make the shares add up to more than the pool.
            yield session, min(turn * size, self._source_bytes - size), address, size
