"""The shipped `Links`, watched for crashes and needless drops, and made to tell lies."""

import sys

from msgspec.structs import replace

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.links import Links
from tests.protocol.simulation.checks import require
from tests.protocol.simulation.lies import lies_for

# Slots here are tiny, so that small requests need many chunks. A message cannot carry such a size,
# so `Hello` and `Welcome` travel with this one, and are corrected as they arrive.
LEGAL_SLOT_BYTES = 1 << 20


def peer_of(link):
    return link.control.connection.other.rank


class WatchedLinks(Links):
    def __init__(self, rank):
        super().__init__(rank.limits.peer_timeout)
        self._rank = rank

    def refuse(self, link, why, replaced=False):
        """`Links.read` turns any exception into a refusal, which must not hide a crash."""
        error = sys.exc_info()[1]
        require(error is None or isinstance(error, DisaggError), "crash", repr(error))
        super().refuse(link, why, replaced)

    def send_unsent(self):
        for link in self.unsent:
            end = self._end_of(link)
            true, link.outbox = [self._leaving(link, message) for message in link.outbox], []
            for message in true:
                lies = end.named("lie") in end.world.faults and lies_for(message)
                link.outbox += (
                    end.world.rng.choice(lies) if lies and end.strikes("lie") else [message]
                )
        super().send_unsent()

    def drop(self, link, why=None, replaced=False):
        end, is_blamed = self._end_of(link), why and why.cause in ("protocol", "mismatch")
        require(not is_blamed or end.world.seen[end.named("lie")], "needless failure", why)
        if "WRITE_TIMEOUT" in str(why):
            end.note("overdue write")
        super().drop(link, why, replaced)

    def _end_of(self, link):
        """KV flows to the rank that has dialed."""
        connection = link.connection
        has_dialed = connection is None or connection is connection.connection.ends[0]
        return self._rank.inbound if has_dialed else self._rank.outbound

    def _leaving(self, link, message):
        """It invites larger chunks than it has room for, as if its staging were fragmented."""
        if isinstance(message, m.Welcome):
            return replace(
                message, slot_bytes=LEGAL_SLOT_BYTES, packed_bytes=4 * message.packed_bytes
            )
        if isinstance(message, m.Grant) and message.slot is not None:
            inbound = self._rank.inbound
            size = message.chunk.size(inbound.downlinks.all[link].plan[message.chunk.band])
            slots = range(message.slot, message.slot - (-size // inbound.staging.slot_bytes))
            inbound.slot_holders.update(dict.fromkeys(slots, message.number))
        return message

    def _hear(self, link, message):
        peer = link.connection.other.rank
        if isinstance(message, m.Hello):
            message = replace(message, staging=peer.inbound.staging)
        elif isinstance(message, m.Welcome):
            message = replace(message, slot_bytes=peer.outbound.staging.slot_bytes)
        super()._hear(link, message)
