"""Every state of a request, a grant and a link. Each table reads: state, event, next state.

The first state of a table is the one in which a record begins. An event that is not listed for
the current state is an error. A request's state also has a row in `_STATUSES` of `states.py`.
"""

from typing import ClassVar

from sgl_disagg_ext.errors import ProtocolError

Table = dict[str, dict[str, str]]

PREFILL_REQUEST: Table = {
    "waiting": {"match": "matched", "fail": "failed"},
    "matched": {"start": "computing", "fail": "failed"},
    "computing": {"last_offer": "offered", "fail": "failed"},
    "offered": {"succeed": "succeeded", "fail": "failed"},
    "succeeded": {},
    "failed": {},
}
# A draining request has failed, but keeps its memory until nothing can write to that any more.
DECODE_REQUEST: Table = {
    "routing": {"open": "opened", "fail": "failed"},
    "opened": {"request": "receiving", "fail": "failed"},
    "receiving": {"store_aux": "storing_aux", "succeed": "succeeded", "fail": "draining"},
    "storing_aux": {"succeed": "succeeded", "fail": "draining_aux"},
    "draining": {"drain": "failed"},
    "draining_aux": {"drain": "failed"},
    "succeeded": {},
    "failed": {},
}

# One decode rank's part in a request, as prefill sees it. Only a pipeline uses "go".
DECODE_MEMBER: Table = {
    "opened": {"request": "requested", "fail": "failed"},
    "requested": {"match": "matched", "fail": "failed"},
    "matched": {"go": "cleared", "done": "done", "fail": "failed"},
    "cleared": {"done": "done", "fail": "failed"},
    "done": {},
    "failed": {},
}
# One prefill rank's part in a request, as decode sees it. Only a pipeline uses "match".
PREFILL_MEMBER: Table = {
    "opened": {"match": "matched", "last_offer": "offered"},
    "matched": {"last_offer": "offered"},
    "offered": {},
}

# A grant on decode, which issued it. "answer" is an answer of "done" or "skipped".
DECODE_GRANT: Table = {
    "granted": {"answer": "landing", "withhold": "withheld"},
    "landing": {"land": "released"},
    "withheld": {"release": "released"},
    "released": {},
}
# Grants that are withheld together, and the two proofs that they need.
HOLD: Table = {
    "awaiting_sender": {"sender_drained": "fencing"},
    "fencing": {"fence_passed": "safe"},
    "safe": {},
}
# A grant on prefill. Only an early one stays in the first state, until its KV has been offered.
PREFILL_GRANT: Table = {
    "awaiting_kv": {"stop_waiting": "writing"},
    "writing": {"answer": "answered"},
    "answered": {},
}
# One write of such a grant, until it is reported. Only its writer thread changes its state.
WRITE: Table = {
    "gathering": {"gathered": "on_wire"},
    "on_wire": {"cancel": "cancelled"},
    "cancelled": {},
}

# Decode's wire lets prefill's in at "admit".
# Prefill's test write has ended at "welcome", and decode has found it at "probe_found".
DECODE_LINK: Table = {
    "opening": {"approach": "approaching", "lose": "never_opened"},
    "approaching": {"admit": "probing", "lose": "never_opened"},
    "probing": {"welcome": "open", "lose": "never_opened"},
    "open": {"lose": "lost"},
    "never_opened": {},
    "lost": {},
}
PREFILL_LINK: Table = {
    "opening": {"admit": "admitted", "lose": "never_opened"},
    "admitted": {"welcome": "checking", "lose": "never_opened"},
    "checking": {"probe_found": "open", "lose": "never_opened"},
    "open": {"lose": "lost"},
    "never_opened": {},
    "lost": {},
}


class Stateful:
    """A record that follows one of the tables, as in `class Hold(Stateful, table=HOLD)`."""

    table: ClassVar[Table]
    state: str

    def __init_subclass__(cls, table: Table | None = None) -> None:
        if table is not None:
            cls.table, cls.state = table, next(iter(table))

    def on(self, event: str) -> None:
        if event not in self.table[self.state]:
            raise ProtocolError(f"{event!r} is out of order: {type(self).__name__} is {self.state}")
        self.state = self.table[self.state][event]
