"""How an attention backend reaches the KV pool, which changed in SGLang 1.0."""

from dataclasses import dataclass
from typing import Any

from sglang.srt.mem_cache import memory_pool
from torch import Tensor


@dataclass
class ThroughLayers:
    backend: Any

    def store(self, layer: Any, slots: Tensor, k: Tensor, v: Tensor) -> None:
        backend = self.backend
        window = memory_pool.window_write_locs(backend.runner_ids, backend.swa_out_cache_loc)
        where = memory_pool.KVWriteLoc(slots, window_locs=window)
        backend.kv_layers.layer(layer.layer_id).store(layer, where, k, v)

    def window_slots(self, slots: Tensor) -> Any:
        from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind

        return self.backend.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, slots)

    def buffers(self, layer_id: int) -> tuple[Tensor, Tensor]:
        cache = self.backend.kv_layers.read(layer_id)
        return cache.key(), cache.value()


@dataclass
class ThroughPool:
    backend: Any

    def store(self, layer: Any, slots: Tensor, k: Tensor, v: Tensor) -> None:
        where = memory_pool.KVWriteLoc(slots, self.backend.swa_out_cache_loc)
        self.backend.token_to_kv_pool.set_kv_buffer(layer, where, k, v)

    def window_slots(self, slots: Tensor) -> Any:
        return self.backend.token_to_kv_pool.translate_loc_from_full_to_swa(slots)

    def buffers(self, layer_id: int) -> tuple[Tensor, Tensor]:
        pool = self.backend.token_to_kv_pool
        return pool.get_key_buffer(layer_id), pool.get_value_buffer(layer_id)


def pool_access(backend: Any) -> ThroughLayers | ThroughPool:
    return (ThroughLayers if hasattr(memory_pool, "window_write_locs") else ThroughPool)(backend)
