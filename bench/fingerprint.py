"""Times the fingerprint of a 100 GB checkpoint, and what it adds to a request.

The checkpoint is sparse files with the shapes of a real model. SGLang's iterator opens them, each
time from a cold page cache, and the time inside the fingerprint is added up. No model takes the
tensors, so the fingerprint pays for every page that it touches.
"""

import json
import os
import struct
import tempfile
import time
import timeit
from collections.abc import Iterator
from math import prod
from pathlib import Path

import torch
from sglang.srt.model_loader.weight_utils import safetensors_weights_iterator

from sgl_disagg_ext.plugin.fingerprint import Fingerprint

CHECKPOINT_BYTES, FILE_BYTES = 100 * 10**9, 5 * 10**9
# The matrices of Llama-3-70B's MLP, and those of one of Qwen3-235B's experts.
SHAPES = {"dense": (28672, 8192), "experts": (1536, 4096)}
ROUNDS = 3


def write_checkpoint(folder: Path, shape: tuple[int, int]) -> Iterator[str]:
    size = 2 * prod(shape)
    count = FILE_BYTES // size
    for number in range(-(-CHECKPOINT_BYTES // (count * size))):
        spans = {f"w.{number}.{n}": [n * size, (n + 1) * size] for n in range(count)}
        header = json.dumps(
            {
                name: {"dtype": "BF16", "shape": shape, "data_offsets": x}
                for name, x in spans.items()
            }
        ).encode()
        header += b" " * (-len(header) % 8)
        (path := folder / f"{number}.safetensors").write_bytes(
            struct.pack("<Q", len(header)) + header
        )
        os.truncate(path, 8 + len(header) + count * size)
        yield str(path)


def seconds_to_sample(files: list[str], fingerprint: Fingerprint) -> float:
    for name in files:
        with open(name) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    spent = 0.0
    for name, tensor in safetensors_weights_iterator(files):
        began = time.perf_counter()
        fingerprint.note(name, tensor)
        spent += time.perf_counter() - began
    return spent


def main() -> None:
    torch.set_num_threads(1)
    for kind, shape in SHAPES.items():
        fingerprint = Fingerprint(torch.bfloat16)
        with tempfile.TemporaryDirectory() as folder:
            files = list(write_checkpoint(Path(folder), shape))
            added = [seconds_to_sample(files, fingerprint) for _ in range(ROUNDS)]
        request = timeit.timeit(fingerprint.__str__, number=10_000) / 10_000
        print(
            f"{kind} ({fingerprint}): start-up +{min(added):.2f} to {max(added):.2f} s, "
            f"a request +{request * 1e6:.1f} µs"
        )


if __name__ == "__main__":
    main()
