"""The buffers that SGLang lists in its `KVArgs`, stream by stream."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from sgl_disagg_ext.layout.geometry import KV


class Entry(NamedTuple):
    """One of the buffers that SGLang lists, with the bytes of a page or slot in it."""

    address: int
    size: int
    item_bytes: int


class Listed(NamedTuple):
    """`kind` is KV, or the value of a `StateType`."""

    name: str
    kind: str
    entries: list[Entry]


def listed_streams(kv_args: Any) -> Iterator[Listed]:
    columns = kv_args.kv_data_ptrs, kv_args.kv_data_lens, kv_args.kv_item_lens
    yield Listed(KV, KV, list(map(Entry, *columns)))
    columns = kv_args.state_data_ptrs, kv_args.state_data_lens, kv_args.state_item_lens
    for index, kind in enumerate(kv_args.state_types):
        name = f"{kind.value}{kv_args.state_types[:index].count(kind) or ''}"
        yield Listed(name, kind.value, list(map(Entry, *(column[index] for column in columns))))
