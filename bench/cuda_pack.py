"""The CUDA kernel against a device-to-device copy and plain torch indexing.

A push is the mapped wire's copy from pool to pool, on few SMs. Here both pools are on one GPU.

Needs only torch, Triton and NumPy. A time runs from the first launch until the device is idle,
so it includes the cost of launching.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from sgl_disagg_ext.kernels.cuda_copier import CudaCopier
from sgl_disagg_ext.layout.pieces import Copy, Pieces, Selection

MIB = 1 << 20
TARGET = 0.7
# A stand-in for a forward pass: this many products of square matrices, for each push beside it.
_PRODUCTS = 4


class Shape(NamedTuple):
    """`length` bytes from the end of each row of `row_bytes`, in `per_layer` buffers a layer."""

    name: str
    per_layer: int
    row_bytes: int
    length: int


SHAPES = (
    Shape("whole rows", 2, 2048, 2048),
    Shape("2 of 8 heads", 2, 2048, 512),
    Shape("MLA", 1, 1152, 1152),
)


class Contest:
    """Shuffled rows of every buffer, and each way of moving them to and from one slot."""

    def __init__(self, copier: CudaCopier, shape: Shape, slot_bytes: int, options: Any) -> None:
        count, device = shape.per_layer * options.layers, options.device
        tokens = max(1, slot_bytes // (count * shape.length))
        capacity = max(tokens, int(options.pool_mib * MIB) // (count * shape.row_bytes))
        self._copier = copier
        # 16-bit elements, as the KV cache has, so that torch's indexing is not handicapped.
        self._pools = torch.randint(
            1, 1 << 15, (count, capacity, shape.row_bytes // 2), dtype=torch.int16, device=device
        )
        self._wanted = [pool[:, -(shape.length // 2) :] for pool in self._pools]
        self._slot = self._pools.new_zeros((count, tokens, shape.length // 2))
        self._spare = torch.empty_like(self._slot)
        self._rows = np.random.default_rng(0).permutation(capacity)[:tokens]
        self._index = torch.from_numpy(self._rows).to(device)
        addresses = np.array([part.data_ptr() for part in self._wanted])
        self._pieces = Pieces(addresses, np.full(count, shape.row_bytes), shape.length, 16)
        self._peer = torch.zeros_like(self._pools)
        theirs = self._pieces._replace(
            address=addresses - self._pools.data_ptr() + self._peer.data_ptr()
        )
        self._their_rows = np.random.default_rng(1).permutation(capacity)[:tokens]
        self._push = [
            Copy(Selection(self._pieces, self._rows), Selection(theirs, self._their_rows))
        ]
        self.bytes = count * tokens * shape.length

    def contenders(self) -> dict[str, Callable[[], object]]:
        place = self._pieces, self._rows, self._slot.data_ptr()
        return {
            "copy": lambda: self._spare.copy_(self._slot),
            "pack": lambda: self._copier.gather(*place),
            "scatter": lambda: self._copier.scatter(*place),
            "push": lambda: self._copier.push(self._push),
            "torch pack": self._torch_pack,
            "torch scatter": self._torch_scatter,
        }

    def verify(self) -> None:
        """Our pack must give what torch's does, and our scatter what torch's pack then reads."""
        moves = self.contenders()
        for ours in ("pack", "scatter"):
            self._slot.random_(1, 1 << 15)
            self._copier.synchronize()
            moves[ours]()
            self._copier.synchronize()
            moves["copy"]()
            self._torch_pack()
            if not torch.equal(self._slot, self._spare):
                raise SystemExit(f"The {ours} kernel moved the wrong bytes.")

        moves["push"]()
        self._copier.synchronize()
        pushed = self._peer[:, torch.from_numpy(self._their_rows), -self._slot.shape[2] :]
        if not torch.equal(pushed, self._slot):
            raise SystemExit("The push moved the wrong bytes.")

    def _torch_pack(self) -> None:
        for part, packed in zip(self._wanted, self._slot, strict=True):
            torch.index_select(part, 0, self._index, out=packed)

    def _torch_scatter(self) -> None:
        for part, packed in zip(self._wanted, self._slot, strict=True):
            part.index_copy_(0, self._index, packed)


def seconds_taken_from_a_pass(copier: CudaCopier, move: Callable[[], Any], options: Any) -> float:
    """How much longer some matrix products take when one `move` runs beside them."""
    on_gpu = options.device != "cpu"
    side, dtype = (8192, torch.bfloat16) if on_gpu else (8, torch.float32)
    matrix = torch.ones((side, side), dtype=dtype, device=options.device)

    def timed(beside: Callable[[], Any]) -> float:
        copier.synchronize()
        began = time.perf_counter()
        for _ in range(options.launches):
            for _ in range(_PRODUCTS):
                torch.mm(matrix, matrix)
            beside()
        copier.synchronize()
        return (time.perf_counter() - began) / options.launches

    _, *extra = (timed(move) - timed(lambda: None) for _ in range(1 + options.rounds))
    return statistics.median(extra)


def measure(copier: CudaCopier, shape: Shape, slot_mib: float, options: Any) -> dict[str, Any]:
    contest = Contest(copier, shape, int(slot_mib * MIB), options)
    contest.verify()
    contenders = contest.contenders()
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + options.rounds):
        for name, move in contenders.items():
            copier.synchronize()
            began = time.perf_counter()
            for _ in range(options.launches):
                move()
            copier.synchronize()
            samples[name].append((time.perf_counter() - began) / options.launches)
    seconds = {
        name: {"median": statistics.median(warm), "min": min(warm), "max": max(warm)}
        for name, (_, *warm) in samples.items()
    }
    of_copy = {name: seconds["copy"]["median"] / s["median"] for name, s in seconds.items()}
    return {
        "shape": shape.name,
        "bytes": contest.bytes,
        "seconds": seconds,
        "of_copy": of_copy,
        "seconds_taken_from_a_pass": {
            name: seconds_taken_from_a_pass(copier, contenders[name], options)
            for name in ("push", "pack")
        },
        "meets_target": min(of_copy["pack"], of_copy["scatter"]) >= TARGET,
    }


def table(report: dict[str, Any]) -> str:
    rows = [
        ["shape", "MiB", *report["cells"][0]["seconds"], f"target {TARGET}", "push µs of a pass"]
    ]
    for cell in report["cells"]:
        rates = [
            f"{cell['bytes'] / taken['median'] / 1e9:.1f} ({cell['of_copy'][name]:.2f})"
            for name, taken in cell["seconds"].items()
        ]
        cost = cell["seconds_taken_from_a_pass"]["push"]
        verdict = "met" if cell["meets_target"] else "missed"
        rows.append(
            [cell["shape"], f"{cell['bytes'] / MIB:.3g}", *rates, verdict, f"{cost * 1e6:.0f}"]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    title = (
        f"{report['device']}: GB/s and (fraction of the copy), "
        f"medians of {report['rounds']} interleaved rounds"
    )
    return "\n".join([title, *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)])


def positive(kind: type) -> Callable[[str], Any]:
    def positive_number(text: str) -> Any:
        if not 0 < (value := kind(text)) < float("inf"):
            raise ValueError(text)
        return value

    return positive_number


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.cuda_pack", description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda:0", help="a GPU, or cpu with TRITON_INTERPRET=1")
    add("--slot-mib", type=positive(float), nargs="+", default=[8, 256], help="moved by a launch")
    add("--pool-mib", type=positive(float), default=2048, help="the KV pool's size")
    add("--layers", type=positive(int), default=32)
    add("--rounds", type=positive(int), default=9)
    add("--launches", type=positive(int), default=20, help="in each timed sample")
    add("--json", action="store_true", help="print JSON instead of a table")
    options = parser.parse_args()
    if (options.device == "cpu") != (os.environ.get("TRITON_INTERPRET") == "1"):
        parser.error("--device cpu and TRITON_INTERPRET=1 go together")
    if options.device == "cuda":
        options.device = "cuda:0"
    return options


def main() -> None:
    options = parse_options()
    on_gpu = options.device != "cpu"
    if on_gpu and not torch.cuda.is_available():
        reason = "There is no CUDA GPU here, so nothing was measured."
        print(json.dumps({"skipped": reason, "cells": []}) if options.json else reason)
        return
    copier = CudaCopier(options.device)
    report = {
        "device": torch.cuda.get_device_name(options.device) if on_gpu else "Triton's interpreter",
        "rounds": options.rounds,
        "target": TARGET,
        "cells": [
            measure(copier, shape, size, options) for size in options.slot_mib for shape in SHAPES
        ],
    }
    print(json.dumps(report, indent=2) if options.json else table(report))


if __name__ == "__main__":
    main()
