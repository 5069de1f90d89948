"""What the two ends of a link tell each other about the agent that takes the writes."""

from typing import Annotated

from msgspec import Meta, Struct

from sgl_disagg_ext.layout.geometry import Name
from sgl_disagg_ext.wire.nixl.agent import Addresses, Endpoint


class Position(Struct, frozen=True):
    """A sender's note: as it approaches, as its link opens, and in answer to a `Move`."""

    # The agents through which it has a write, or may start one.
    uses: Annotated[tuple[Name, ...], Meta(max_length=16)]
    # The agent whose ports it may now be admitted to, and the addresses that it would call from.
    approaches: Name
    hosts: Addresses


class Move(Struct, frozen=True):
    """Decode's question, while it waits for its senders to leave an old agent."""

    to: Endpoint
    # The links that the new agent's ports admit so far.
    admitted: tuple[Name, ...]
