"""Where a request went, as far as the client and not a router chose it."""

from dataclasses import dataclass, field

from sgl_disagg_ext.tools.workload.reply import Reply


@dataclass
class Route:
    """The client fills this in as it goes, so a request that never ends can be found too.

    If it names the two servers already, the request goes to those.
    """

    rid: str | None = None
    room: int | None = None
    prefill_url: str | None = None
    decode_url: str | None = None
    prefill_reply: Reply | None = None
    headers: dict[str, str] = field(default_factory=dict)
    """For a router to choose by."""

    def of_next_turn(self) -> "Route":
        return Route(prefill_url=self.prefill_url, decode_url=self.decode_url, headers=self.headers)
