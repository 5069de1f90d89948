"""For each module in `RESTORED`, a function that adds the released names which it has lost."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from sgl_disagg_ext._compat.adapt import alias, also_taking, flag


def decode_sizing(module: Any) -> None:
    def slots_per_request(*, radix_cache: bool, extra_buffer: bool, overlap: bool) -> int:
        return import_module("sgl_disagg_ext.tools.planning.pools").slots_per_request(
            radix_cache=radix_cache, extra_buffer=extra_buffer, overlap=overlap
        )

    module.slots_per_request = slots_per_request


def layout_geometry(module: Any) -> None:
    module.Shard.seat = property(lambda own: (own.position.pp_rank, own.position.tp_rank))


def layout_pairing(module: Any) -> None:
    def partner_seats(source: Any, target: Any) -> frozenset[tuple[int, int]]:
        ranks = module.partner_ranks(source, target)
        return frozenset(divmod(rank, target.layout.tp_size) for rank in ranks)

    module.Seat, module.partner_seats = tuple[int, int], partner_seats


def plugin__release(module: Any) -> None:
    module.importlib = import_module("importlib")
    module.load_mooncake = import_module("sgl_disagg_ext.wire._library").load_mooncake


def plugin_intake(module: Any) -> None:
    def announce_tokenizer_rejection(
        original: Callable[..., Any], tokenizer: Any, obj: Any, *args: Any, **kwargs: Any
    ) -> Any:
        try:
            return original(tokenizer, obj, *args, **kwargs)
        except ValueError as error:
            module._announce(obj, error)
            raise

    module.announce_tokenizer_rejection = announce_tokenizer_rejection


def protocol_expectations(module: Any) -> None:
    module.accept_offer = also_taking(
        module.accept_offer, "leg ready layout targets rule", leg="member"
    )


def protocol_incoming(module: Any) -> None:
    module.PrefillLink.legs = module.Incoming.legs = alias("members")
    module.PrefillLink.closed = flag("lost", "never_opened")
    module.Incoming.writers = property(
        lambda own: len(own.page_writers) + (own.state in ("storing_aux", "draining_aux"))
    )
    leg = module.Leg = module.PrefillMember
    leg.matched, leg.heard_last = flag("matched", "offered"), flag("offered")
    leg.__init__ = also_taking(leg.__init__, "self incoming link matched heard_last offered queue")
    arrival = module.Arrival
    arrival.leg = alias("member")
    arrival.landing, arrival.landed = flag("landing", "released"), flag("released")
    released = "self number leg chunk failures slot pieces rows landing landed source_digests"
    arrival.__init__ = also_taking(arrival.__init__, released, leg="member")


@dataclass
class FailedMeeting:
    why: Any
    expires: float
    prefill_came: bool
    awaited: set[tuple[int, int]] | None


def protocol_lobby(module: Any) -> None:
    module.FailedMeeting = FailedMeeting


def protocol_outgoing(module: Any) -> None:
    module.DecodeLink.writing = property(lambda own: len(own.writes))
    module.DecodeLink.closed = flag("lost", "never_opened")
    module.DecodeLink.seats = property(
        lambda own: frozenset(divmod(rank, own.hello.shard.layout.tp_size) for rank in own.partners)
    )
    member = module.Member = module.DecodeMember
    member.may_go, member.done = flag("cleared"), flag("done")
    released = "self link generation room prefix outgoing may_go done"
    member.__init__ = also_taking(member.__init__, released)


def protocol_slots(module: Any) -> None:
    module.SlotPool.take = lambda self: self.take_run(1).start


def protocol_states(module: Any) -> None:
    kind = module.Status
    module.TRANSITIONS = {
        **{status: frozenset({kind(status + 1), kind.FAILED}) for status in module._STAGES},
        kind.SUCCESS: frozenset(),
        kind.FAILED: frozenset(),
    }

    def advance(self: Any, status: Any) -> None:
        if status not in module.TRANSITIONS[self.status]:
            raise RuntimeError(f"room {self.room}: {self.status.name} cannot become {status.name}")
        states = (state for state in self.table if module._STATUSES[state] is status)
        self.state, self.status = "failed" if status is kind.FAILED else next(states), status

    module.Room.advance = advance


def protocol_withheld(module: Any) -> None:
    module.Hold.sender_drained = flag("fencing", "safe")
    module.Hold.__init__ = also_taking(module.Hold.__init__, "self link arrivals sender_drained")


def transfer_metrics(module: Any) -> None:
    def total(self: Any, name: str, **labels: str) -> float:
        return sum(
            sample.value
            for family in self.registry.collect()
            for sample in family.samples
            if sample.name == f"sgl_disagg_{name}" and labels.items() <= sample.labels.items()
        )

    module.Metrics.total = total


class Peer(NamedTuple):
    route: bytes
    session: str


def transfer_prefill(module: Any) -> None:
    module.Peer = Peer


class Watch(NamedTuple):
    pending: Any
    then: Callable[[], None]
    on_error: Callable[[Exception], None]
    since: float


def transfer_reactor(module: Any) -> None:
    copier = import_module("sgl_disagg_ext.kernels.copier")

    def watch(
        self: Any, pending: Any, then: Callable[[], None], on_error: Callable[[Exception], None]
    ) -> None:
        """Call `then` once `pending` has finished, after every command posted before it did."""

        def conclude(error: Exception | None) -> None:
            try:
                if error is not None:
                    raise error
                then()
            except Exception as raised:
                on_error(raised)

        self.waiters.run(partial(copier.block_until, pending), conclude)

    module.Pollable, module.Watch, module.Reactor.watch = copier.Pollable, Watch, watch


def wire_sockets(module: Any) -> None:
    module.listening_ports = lambda: {s.port for s in module.own_tcp_sockets() if s.listening}


@dataclass(frozen=True)
class Tuning:
    slot_bytes: int
    min_direct_run: int


def wire_transport(module: Any) -> None:
    costs_of = import_module("sgl_disagg_ext.wire._costs").costs_of
    slot_bytes = import_module("sgl_disagg_ext.layout.chunks").SLOT_BYTES

    def tuning_for(transport: str) -> Tuning:
        return Tuning(slot_bytes, round(costs_of(transport).rule().min_run_bytes))

    module.Tuning, module.tuning_for = Tuning, tuning_for
    module.TCP_TUNING, module.RDMA_TUNING = tuning_for("tcp"), tuning_for("rdma")
    module.path_rule = lambda transport, settings: costs_of(transport).rule(settings.path)
