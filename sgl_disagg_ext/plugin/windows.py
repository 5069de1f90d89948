"""Keeps rows of a sliding window that nobody has written out of decode's prefix cache.

Decode gives a prompt more rows of the window than prefill sends: all of them at page size 1, and
otherwise up to two pages more. SGLang would cache those as valid, and a later request that shares
a part of the prompt would attend to them, or lend them. So such a request enters the cache only
when it has finished. It then needs none of its rows, and first gives up the unwritten ones.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from sgl_disagg_ext.layout.rows import ceil_div
from sgl_disagg_ext.plugin.release import release

Original = Callable[..., Any]


class WrittenWindows:
    def __init__(self, scheduler: Any, queue: Any) -> None:
        self._cache, self._requests = scheduler.tree_cache, scheduler.req_to_token_pool
        queue._pre_alloc = partial(self._note_first_written, queue._pre_alloc)
        for name in release().insertions(self._cache):
            setattr(self._cache, name, partial(self._insert_written, getattr(self._cache, name)))

    def _note_first_written(self, original: Original, req: Any, *args: Any, **named: Any) -> Any:
        """Each side's list of the window's rows begins at a page of its own."""
        result, receiver = original(req, *args, **named), getattr(req, "mooncake_ext_handle", None)
        start = max(0, req.kv.kv_committed_len - self._cache.sliding_window_size)
        if receiver is not None and (prefill := receiver.first_prefill()) is not None:
            sizes = prefill.layouts[0].page_size, self._cache.page_size
            start = max(start - start % size for size in sizes)
        page_size = self._cache.page_size
        req.mooncake_ext_window_from = ceil_div(start, page_size) * page_size
        return result

    def _insert_written(self, original: Original, req: Any, *args: Any, **named: Any) -> Any:
        kv, window = req.kv, release().window_name(self._cache)
        start = max(kv.get_evicted_seqlen(window), kv.cache_protected_len)
        if start < (stop := getattr(req, "mooncake_ext_window_from", 0)):
            if not req.finished():
                return None
            slots = self._requests.req_to_token[kv.req_pool_idx, start:stop]
            self._cache.token_to_kv_pool_allocator.free_swa_segment(slots, start_pos=start)
            kv.set_evicted_seqlen(window, stop)
        return original(req, *args, **named)
