"""The first token's metadata. It travels in a control message, whatever the transport."""

from collections.abc import Mapping
from typing import Any

import numpy as np

# SGLang takes a row to be complete once this buffer's part of it is not zero.
FLAG = "bootstrap_room"


class AuxRows:
    """Each buffer is a 2-D array of bytes: a NumPy array, or a torch tensor if it is on a GPU."""

    def __init__(self, buffers: Mapping[str, Any]) -> None:
        self._buffers = buffers
        # Whether reading and writing wait for a device.
        self.blocks = not all(isinstance(buffer, np.ndarray) for buffer in buffers.values())

    def read(self, index: int) -> dict[str, bytes]:
        rows = {name: buffer[index] for name, buffer in self._buffers.items()}
        return {
            name: (row if isinstance(row, np.ndarray) else row.cpu().numpy()).tobytes()
            for name, row in rows.items()
        }

    def write(self, index: int, rows: Mapping[str, bytes]) -> None:
        for name in _flag_last(rows):
            buffer = self._buffers[name]
            if isinstance(buffer, np.ndarray):
                # Unlike NumPy's own assignment, this keeps the GIL.
                buffer[index].data[:] = rows[name]
            else:
                buffer[index] = buffer.new_tensor(np.frombuffer(rows[name], dtype=np.uint8))


class DeviceAuxRows(AuxRows):
    """Moves all of a row's buffers with one wait, on the stream of `copier`, a CudaCopier."""

    def __init__(self, buffers: Mapping[str, Any], copier: Any) -> None:
        super().__init__(buffers)
        self._copier = copier

    def read(self, index: int) -> dict[str, bytes]:
        places = {name: self._place(name, index) for name in self._buffers}
        joined, rows = self._copier.read(list(places.values())), {}
        for name, (_, size) in places.items():
            rows[name], joined = joined[:size], joined[size:]
        return rows

    def write(self, index: int, rows: Mapping[str, bytes]) -> None:
        self._copier.write([(self._place(name, index)[0], rows[name]) for name in _flag_last(rows)])

    def _place(self, name: str, index: int) -> tuple[int, int]:
        buffer = self._buffers[name]
        if not 0 <= index < len(buffer):
            raise IndexError(f"row {index} is outside the {len(buffer)} rows of {name}")
        return buffer.data_ptr() + index * buffer.stride(0), buffer.shape[1]


def _flag_last(rows: Mapping[str, bytes]) -> list[str]:
    return sorted(rows, key=lambda name: name == FLAG)
