"""SGLang's real pools and allocators for one rank, built as its configurator builds them."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.configs.model_config import AttentionArch, ModelConfig
from sglang.srt.mem_cache import memory_pool as pools
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from torch.overrides import TorchFunctionMode

from bench.rig.shapes import Shape

STATE_SLOTS = 2
_ALIGNMENT = 4096


class Arena(TorchFunctionMode):
    """Lays the pools side by side, so that one engine write can cover the same memory.

    Without a size it only measures, and hands out memory that is never touched.
    """

    def __init__(self, device: str, size: int = 0, allocate: Any = torch.zeros) -> None:
        super().__init__()
        self.memory = allocate(size + _ALIGNMENT, dtype=torch.uint8, device=device)
        self.used = -self.memory.data_ptr() % _ALIGNMENT
        self._measuring = not size

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Index tables stay outside, where a plain write leaves them alone.
        if function is not torch.zeros or kwargs.get("dtype") in (torch.int32, torch.int64):
            return function(*args, **kwargs)
        like = function(*args, **kwargs | {"device": "meta"})
        start = self.used
        self.used += -(-like.nbytes // _ALIGNMENT) * _ALIGNMENT
        if self._measuring:
            return torch.empty_like(like, device=self.memory.device)
        return self.memory[start : start + like.nbytes].view(like.dtype).view(like.shape)


def model_config(config: dict[str, Any]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return ModelConfig(folder, trust_remote_code=False, dtype="bfloat16")


class Pools:
    allocate = staticmethod(torch.zeros)

    def __init__(
        self, shape: Shape, tp_size: int, page_size: int, tokens: int, device: str
    ) -> None:
        self.model = model_config(shape.config)
        self.draft_model = shape.draft_config and model_config(shape.draft_config)
        self.page_size, self.device = page_size, device
        self.size = -(-tokens // page_size) * page_size
        self._shape, self._tp_size = shape, tp_size
        with Arena(device) as measured:
            self._build()
        with Arena(device, measured.used, self.allocate) as self.arena:
            self._build()
        sizes = {"size": self.size, "page_size": page_size, "dtype": self.kv.dtype}
        common = sizes | {"device": device, "kvcache": self.kv, "need_sort": False}
        if self.model.is_hybrid_swa:
            self.allocator = SWATokenToKVPoolAllocator(size_swa=self.size, **common)
        else:
            self.allocator = PagedTokenToKVPoolAllocator(**common)
        if self.state is not None:
            self.allocator.state = self.requests.state
        window = self.model.sliding_window_size if self.model.is_hybrid_swa else None
        kv_storage_of(self.requests, self.allocator).bind_window_retention(window, None)

    @property
    def latent(self) -> bool:
        return bool(self.model.attention_arch == AttentionArch.MLA)

    def _build(self) -> None:
        model, recurrent = self.model, mambaish_config(self.model)
        rows = {"size": STATE_SLOTS, "row_width": self.size, "device": self.device}
        rows["enable_memory_saver"] = False
        self.state = None
        if recurrent is None:
            self.requests = pools.ReqToTokenPool(**rows)
        else:
            self.requests = pools.HybridReqToTokenPool(
                mamba_size=STATE_SLOTS,
                mamba_spec_state_size=0,
                cache_params=recurrent.mamba2_cache_params,
                mamba_layer_ids=recurrent.mamba2_cache_params.layers,
                enable_mamba_extra_buffer=False,
                **rows,
            )
            self.state = self.requests.mamba_pool
        if recurrent is not None:
            self.kv = pools.HybridLinearKVPool(
                full_attention_layer_ids=recurrent.full_attention_layer_ids,
                mamba_pool=self.state,
                use_mla=self.latent,
                **self._common() | self._heads(model) | (self._ranks(model) if self.latent else {}),
            )
        elif model.is_hybrid_swa:
            self.kv = SWAKVPool(
                size_swa=self.size,
                swa_attention_layer_ids=model.swa_attention_layer_ids,
                full_attention_layer_ids=model.full_attention_layer_ids,
                token_to_kv_pool_class=self._attention_class(),
                swa_head_num=model.get_swa_num_kv_heads(self._tp_size),
                **self._common() | self._heads(model),
            )
        else:
            self.kv = self._plain_pool(model)
        self.draft = self.draft_model and self._plain_pool(self.draft_model)

    def _plain_pool(self, model: Any) -> Any:
        common = self._common() | {"layer_num": model.num_hidden_layers}
        if model.attention_arch != AttentionArch.MLA:
            widths = self._heads(model) | {"v_head_dim": model.v_head_dim}
            return self._attention_class()(**common | widths)
        index_width = getattr(model.hf_config, "index_head_dim", None)
        if index_width is None:
            return pools.MLATokenToKVPool(**common | self._ranks(model))
        width = model.kv_lora_rank + model.qk_rope_head_dim
        return pools.DSATokenToKVPool(
            index_head_dim=index_width, kv_cache_dim=width, **common | self._ranks(model)
        )

    def _attention_class(self) -> Any:
        scaled = self._shape.kv_dtype == "mxfp8"
        return pools.MHATokenToKVPoolMXFP8 if scaled else pools.MHATokenToKVPool

    def _common(self) -> dict[str, Any]:
        return {
            "size": self.size,
            "page_size": self.page_size,
            "dtype": getattr(torch, self._shape.kv_dtype.replace("mxfp8", "float8_e4m3fn")),
            "device": self.device,
            "enable_memory_saver": False,
        }

    def _heads(self, model: Any) -> dict[str, int]:
        return {"head_num": model.get_num_kv_heads(self._tp_size), "head_dim": model.head_dim}

    @staticmethod
    def _ranks(model: Any) -> dict[str, int]:
        return {"kv_lora_rank": model.kv_lora_rank, "qk_rope_head_dim": model.qk_rope_head_dim}
