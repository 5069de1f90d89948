"""How one kind of memory is exported by decode, and mapped by prefill."""

from collections.abc import Callable, Sequence
from typing import Annotated, Literal, NamedTuple, Protocol

from msgspec import Meta, Struct

from sgl_disagg_ext.layout.regions import Region


class Export(Struct, frozen=True):
    """One whole allocation, at its address in the process that owns it."""

    kind: Literal["shared memory", "CUDA IPC", "fabric"]
    region: Region
    handle: Annotated[bytes, Meta(max_length=256)]


class Mapping(NamedTuple):
    # Where the allocation lies in this process.
    address: int
    unmap: Callable[[], None]


class Sharing(Protocol):
    def export(self, regions: Sequence[Region]) -> list[Export]:
        """The allocations that hold the regions. A ConfigError names the cause and the remedy."""

    def map(self, export: Export) -> Mapping:
        """A ConnectionError names the cause and the remedy."""
