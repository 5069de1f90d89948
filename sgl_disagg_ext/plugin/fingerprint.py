"""A digest of named tensors, from samples. Neither their order nor their files change it."""

import ctypes
import mmap
from functools import lru_cache
from typing import Any

import torch
import xxhash

# A tensor up to this size, such as a norm's weights, is read whole.
_WHOLE_ELEMENTS = 4096
# A larger one is read in runs, spread from its first element to its last.
_RUN_ELEMENTS = 256
_FEWEST_RUNS, _MOST_RUNS, _ELEMENTS_PER_RUN = 4, 32, 2 << 20
# A stack of matrices, such as fused experts, gets a run in each of them.
_MOST_MATRICES = 2048

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Fingerprint:
    """Values are compared as the model holds them, in `dtype`, whatever they were saved as."""

    def __init__(self, dtype: Any = None) -> None:
        self._dtype = dtype
        self._digests: dict[str, int] = {}
        self._sum = 0
        self.changes = 0

    def __bool__(self) -> bool:
        return bool(self._digests)

    def __str__(self) -> str:
        return f"{self._sum >> 64:016x} of {len(self._digests)} tensors"

    def note(self, name: str, tensor: Any) -> None:
        """It takes the place of an earlier tensor of that name."""
        sample = _sample(tensor)
        if self._dtype and sample.is_floating_point():
            sample = sample.to(self._dtype)
        self.note_bytes(name, bytes_of(sample))

    def note_bytes(self, name: str, content: bytes) -> None:
        digest = xxhash.xxh3_128_intdigest(name.encode() + b"\0" + content)
        self._sum ^= self._digests.get(name, 0) ^ digest
        self._digests[name] = digest
        self.changes += 1


def bytes_of(tensor: Any) -> bytes:
    return bytes(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())


def _sample(tensor: Any) -> Any:
    """Not every operation knows the 8-bit floats, so those are taken as bytes."""
    tensor = tensor.detach()
    if tensor.element_size() == 1:
        tensor = tensor.view(torch.uint8)
    if tensor.numel() <= _WHOLE_ELEMENTS:
        return tensor
    positions = _positions(tensor.shape).to(tensor.device)
    if not tensor.is_contiguous():
        return tensor[torch.unravel_index(positions, tensor.shape)]
    if tensor.is_cpu:
        _fetch_runs(tensor, positions[::_RUN_ELEMENTS].tolist())
    return tensor.view(-1).index_select(0, positions)


def _fetch_runs(tensor: Any, starts: list[int]) -> None:
    """A checkpoint is a mapped file, of which a page fault would read far more than one run."""
    base, size = tensor.data_ptr(), tensor.element_size()
    for address in (base + start * size for start in starts):
        into_page = address % mmap.PAGESIZE
        _madvise(address - into_page, into_page + _RUN_ELEMENTS * size, mmap.MADV_WILLNEED)


@lru_cache(maxsize=1024)
def _positions(shape: Any) -> Any:
    size, matrices = shape.numel(), min(shape[:-2].numel(), _MOST_MATRICES)
    runs = max(min(size // _ELEMENTS_PER_RUN, _MOST_RUNS), _FEWEST_RUNS, matrices)
    # The loader may have made a GPU the default device.
    starts = torch.arange(runs, device="cpu") * (size - _RUN_ELEMENTS) // (runs - 1)
    return (starts[:, None] + torch.arange(_RUN_ELEMENTS, device="cpu")).reshape(-1)
