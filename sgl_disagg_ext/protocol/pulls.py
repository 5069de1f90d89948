"""Prefill's side of taking a prompt's beginning from decode's cache.

A decode that lends names its ranks in each `Hello`, and says in each `Request` how much of the
prompt it holds. Prefill dials those ranks, and is the receiver on these links. They are not the
links that carry KV to decode, so whatever goes wrong on them fails only pulls, and no request.

Pulls are always packed. So decode can write only to prefill's staging, and a late write can hold
up slots, but never pages.
"""

import logging
from functools import partial

from msgspec.structs import replace
from numpy.typing import ArrayLike

from sgl_disagg_ext.layout.geometry import Shard
from sgl_disagg_ext.layout.pairing import are_partners
from sgl_disagg_ext.protocol.downlinks import Downlinks
from sgl_disagg_ext.protocol.failures import Failure, failure
from sgl_disagg_ext.protocol.incoming import Downlink, Incoming
from sgl_disagg_ext.protocol.messages import Hello, Linked
from sgl_disagg_ext.protocol.outgoing import Uplink
from sgl_disagg_ext.protocol.receiver import Receiver
from sgl_disagg_ext.protocol.source import States
from sgl_disagg_ext.protocol.states import LinkState
from sgl_disagg_ext.protocol.topology import Sending
from sgl_disagg_ext.protocol.uplinks import Uplinks

logger = logging.getLogger(__name__)

# How long prefill leaves a decode rank alone after a link to it has failed to open.
RETRY_SECONDS = 10.0


class Pull(Incoming):
    """It takes the tokens from `prefix` to `length`, from the server at the end of `lender`."""

    def __init__(self, room: int, lender: Uplink, prefix: int, length: int) -> None:
        super().__init__(room)
        self.lender, self.prefix, self.length = lender, prefix, length
        self.peer, self.sources = lender.hello.address, {"pulled": length - prefix}
        self.began: float | None = None
        # The time from its request to its end.
        self.took = 0.0

    def end(self, why: Failure | None, now: float, peer: str = "") -> None:
        self.took = 0.0 if self.began is None else now - self.began
        super().end(why, now, peer)


class Pulls:
    """`uplinks` carry KV to decode, and `downlinks` bring it back."""

    def __init__(self, uplinks: Uplinks, downlinks: Downlinks, receiver: Receiver) -> None:
        # The uplinks whose servers can be pulled from at once. The scheduler reads this.
        self.ready: frozenset[Uplink] = frozenset()
        self._uplinks, self._downlinks, self._receiver = uplinks, downlinks, receiver
        self._local = receiver.local
        self._lenders: dict[Uplink, list[Sending]] = {}
        # By the epoch of a rank that could not be linked to: when to try again, and what failed.
        self._retries: dict[str, float] = {}
        self._obstacles: dict[str, str] = {}
        uplinks.on_change, downlinks.on_change = self.follow_uplinks, self._link_changed

    def start(self, pull: Pull, pages: ArrayLike, states: States, seconds: float) -> None:
        """`pages` are to hold its tokens. It fails unless they are there within `seconds`."""
        if pull.ended:
            return
        if pull.lender not in self.ready:
            self._receiver.end(pull, failure("peer_lost", "the link has closed"))
            return
        pull.began = self._local.now
        links = [self._downlinks.link_to(lender) for lender in self._lenders[pull.lender]]
        self._receiver.open(pull, links)
        self._receiver.request(pull, pages, states, pull.prefix)
        too_slow = partial(failure, "timeout", f"it did not end within {seconds:.3g} s")
        if not pull.ended:
            pull.set_deadline(pull.began + seconds, too_slow)

    def describe(self, link: Uplink, listed: Linked) -> Linked:
        """Adds, for `doctor`, whether the server at the end of `link` can be pulled from."""
        if link in self.ready:
            return replace(listed, pulls="ready")
        if reason := _reason_not_to_pull(link.hello, self._local.shard):
            return replace(listed, pulls="blocked", obstacle=f"it {reason}")
        for lender in self._lenders.get(link, ()):
            if lender.epoch in self._obstacles:
                return replace(listed, pulls="blocked", obstacle=self._obstacles[lender.epoch])
        return replace(listed, pulls="opening")

    def follow_uplinks(self) -> None:
        """Keeps links to the decodes that are linked to this rank, and to no others."""
        known, now = self._lenders, self._local.now
        self._lenders = {
            link: known[link] if link in known else self._lenders_behind(link)
            for link in self._uplinks.open.values()
        }
        self._retries = {epoch: when for epoch, when in self._retries.items() if when > now}
        wanted = {each.epoch: each for lenders in self._lenders.values() for each in lenders}
        self._obstacles = {epoch: x for epoch, x in self._obstacles.items() if epoch in wanted}
        for lender in (each for epoch, each in wanted.items() if epoch not in self._retries):
            self._downlinks.link_to(lender)
        # One whose writes are unaccounted for keeps its link, on which it can say that they ended.
        needed = wanted.keys() | {hold.link.epoch for hold in self._receiver.withheld.holds}
        for link in [link for link in self._downlinks.all.values() if link.epoch not in needed]:
            self._downlinks.close(link)
        self._note_ready()

    def _lenders_behind(self, link: Uplink) -> list[Sending]:
        hello, own = link.hello, self._local.shard
        if reason := _reason_not_to_pull(hello, own):
            logger.warning("%s %s, so nothing is pulled from it.", link.name, reason)
            return []
        layout = without_first_token(hello.shard).layout
        ranks = (
            Sending(hello.server, Shard(layout, x.position), x.epoch, x.name_as("decode"), x)
            for x in hello.lenders
        )
        return [rank for rank in ranks if are_partners(rank.shard, own)]

    def _link_changed(self, link: Downlink, why: Failure | None) -> None:
        if why is not None and why.cause != "aborted" and link.state is LinkState.NEVER_OPENED:
            if self._is_wanted(link) and link.epoch not in self._retries:
                logger.warning("Cannot pull from %s: %s", link.name, why.detail)
            self._retries.setdefault(link.epoch, self._local.now + RETRY_SECONDS)
            self._obstacles[link.epoch] = why.detail
        elif link.is_open:
            self._obstacles.pop(link.epoch, None)
        self._note_ready()

    def _is_wanted(self, link: Downlink) -> bool:
        return any(link.peer in lenders for lenders in self._lenders.values())

    def _note_ready(self) -> None:
        linked = {link.epoch for link in self._downlinks.open()}
        self.ready = frozenset(
            link
            for link, lenders in self._lenders.items()
            if lenders and all(each.epoch in linked for each in lenders)
        )


def _reason_not_to_pull(hello: Hello, own: Shard) -> str | None:
    if not hello.lenders:
        return "has no SGL_DISAGG_REUSE"
    if own.layout.has_draft() and not hello.shard.layout.has_draft():
        return "has no draft's KV"
    return None if _names_its_group(hello) else "does not name its ranks rightly"


def _names_its_group(hello: Hello) -> bool:
    """A pull from only some of the ranks would succeed, and leave the others' heads unwritten."""
    at, size = hello.shard.position, hello.shard.layout.tp_size
    epochs = {each.position: each.epoch for each in hello.lenders}
    return (
        epochs.keys() == {replace(at, tp_rank=rank) for rank in range(size)}
        and len(set(epochs.values())) == len(hello.lenders)
        and epochs[at] == hello.epoch
    )


def without_first_token(shard: Shard) -> Shard:
    """A rank as it takes part in pulls, which carry no such metadata."""
    return replace(shard, layout=replace(shard.layout, aux={}))
