"""Where a request went, as far as the client and not a router chose it."""

from dataclasses import dataclass

from sgl_disagg_ext.tools.workload.reply import Reply


@dataclass
class Route:
    """The client fills this in as it goes, so a request that never ends can be found too."""

    rid: str | None = None
    room: int | None = None
    prefill_url: str | None = None
    decode_url: str | None = None
    prefill_reply: Reply | None = None
