"""A tiny model, and the bytes that each rank should hold of a request. The oracle is `Buffer`."""

import functools
import zlib
from dataclasses import dataclass, field
from typing import NamedTuple

from sgl_disagg_ext.layout.geometry import Layout, Part, Section, Stream

LAYERS = 2
AUX = {"first_token": 4, "logprob": 2}
WEIGHTS = {"weights": "current"}


class Model(NamedTuple):
    heads: int
    value_bytes: int
    window: int
    recurrent: bool

    def parts(self):
        """For each stream and part, the (count, bytes) of the units in each section of a row."""
        streams = {"kv": {"k": ((self.heads, 2),), "v": ((self.heads, self.value_bytes),)}}
        if self.window:
            streams["swa"] = {"k": ((self.heads, 2),)}
        if self.recurrent:
            streams["mamba"] = {"conv": ((6, 1), (1, 2))}
        return streams


class Buffer(NamedTuple):
    stream: str
    name: str
    whole_row: int
    # The ranges of the whole model's row that this rank holds, in order.
    held: tuple[tuple[int, int], ...]
    stride: int

    def row(self, request, position):
        whole, at = request.contents[self.name], position * self.whole_row
        return b"".join([whole[at + start : at + stop] for start, stop in self.held])


@dataclass(eq=False)
class Request:
    room: int
    tokens: int
    prefix: int
    contents: dict[str, bytes]
    aux: dict[str, bytes]
    relayed: bool = False
    # Its beginning as decode's cache holds it, if both servers have reuse.
    history: "Request | None" = None
    jobs: list = field(default_factory=list)

    @classmethod
    def draw(cls, rng, model, room, tokens, prefix):
        whole = buffers(model, 1, 0, 1, 0)
        contents = {buffer.name: rng.randbytes(tokens * buffer.whole_row) for buffer in whole}
        aux = {name: rng.randbytes(size) for name, size in AUX.items()}
        return cls(room, tokens, prefix, contents, aux)

    @property
    def facts(self):
        return {"tokens": f"{zlib.crc32(self.contents['kv/k/0'] + self.aux['first_token']):x}"}

    def needed(self, model, stream):
        """The positions that decode goes on to read."""
        if stream == "mamba":
            return range(1)
        first = self.prefix if stream == "kv" else max(0, self.tokens - model.window)
        return range(first, self.tokens)


def stage_layers(pp_size, pp_rank):
    return tuple(layer for layer in range(LAYERS) if layer * pp_size // LAYERS == pp_rank)


@functools.cache
def buffers(model, tp_size, tp_rank, pp_size, pp_rank):
    found = []
    for stream, parts in model.parts().items():
        for part, sections in parts.items():
            held, base = [], 0
            for count, size in sections:
                if count >= tp_size:
                    share = count // tp_size * size
                    held.append((base + tp_rank * share, base + (tp_rank + 1) * share))
                else:
                    unit = tp_rank // (tp_size // count)
                    held.append((base + unit * size, base + (unit + 1) * size))
                base += count * size
            stride = sum(stop - start for start, stop in held)
            found += [
                Buffer(stream, f"{stream}/{part}/{layer}", base, tuple(held), stride)
                for layer in stage_layers(pp_size, pp_rank)
            ]
    return found


@functools.cache
def layout(model, tp_size, page_size, pp_size, pp_rank, stripe_rows=0):
    """With `stripe_rows`, the ranks take turns to hold so many tokens."""
    turns = {"group": tp_size, "stripe_rows": stripe_rows} if stripe_rows else {}
    layers = stage_layers(pp_size, pp_rank)
    streams = tuple(
        Stream(
            stream,
            0 if stream == "mamba" else 1,
            tuple(
                Part(
                    part, layers, "uint8", tuple(Section(*section) for section in sections), **turns
                )
                for part, sections in parts.items()
            ),
        )
        for stream, parts in model.parts().items()
    )
    return Layout({}, tp_size, page_size, streams, AUX)
