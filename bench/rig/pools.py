"""SGLang's real pools and allocators for one rank, built as its configurator builds them."""

import json
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.configs.model_config import AttentionArch, ModelConfig
from sglang.srt.layers.quantization.fp4_kv_cache_quant_method import (
    get_kv_cache_quant_method,
    resolve_kv_cache_quant,
)
from sglang.srt.mem_cache import memory_pool as pools
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import get_exec, get_parallel, get_spec
from torch.overrides import TorchFunctionMode

from bench.rig.shapes import Shape
from bench.rig.spread import shard_ranks, spread_class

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
        self,
        shape: Shape,
        tp_size: int,
        page_size: int,
        tokens: int,
        device: str,
        around: Any = nullcontext,
    ) -> None:
        """The pools are allocated within the context `around()`."""
        self.model = model_config(shape.config)
        self.draft_model = shape.draft_config and model_config(shape.draft_config)
        self.page_size, self.device = page_size, device
        self.dcp_size = get_parallel().attn_dcp_size
        self.shard_size = shard_ranks(self.latent)[1]
        # Under DCP, a page of the allocator has a page on each rank of the group.
        self.allocator_page = page_size * self.dcp_size
        self.size = -(-tokens // self.allocator_page) * self.allocator_page
        self._shape, self._tp_size = shape, tp_size // get_parallel().attn_cp_size
        with Arena(device) as measured:
            self._build()
        with around(), Arena(device, measured.used, self.allocate) as self.arena:
            self._build()
        slots = self.size * self.dcp_size * self.shard_size
        sizes = {"size": slots, "page_size": self.allocator_page, "dtype": self.kv.dtype}
        common = sizes | {"device": device, "kvcache": self.kv, "need_sort": False}
        if self.model.is_hybrid_swa:
            self.allocator = SWATokenToKVPoolAllocator(size_swa=self.size, **common)
        else:
            self.allocator = PagedTokenToKVPoolAllocator(**common)
        if isinstance(self.draft, DeepSeekV4TokenToKVPool):
            self.draft.register_mapping(self.kv.full_to_swa_index_mapping)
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
                mamba_spec_state_size=STATE_SLOTS,
                cache_params=recurrent.mamba2_cache_params,
                mamba_layer_ids=recurrent.mamba2_cache_params.layers,
                enable_mamba_extra_buffer=False,
                speculative_num_draft_tokens=get_spec().speculative_num_draft_tokens,
                enable_linear_replayssm_spec=get_exec().mamba.enable_linear_replayssm_spec,
                **rows,
            )
            self.state = self.requests.mamba_pool
        if "compress_ratios" in self._shape.config:
            self.kv = self._compressed_pool(self._shape.config)
        elif "sparse_attention_config" in self._shape.config:
            self.kv = self._indexed_pool(self._shape.config["sparse_attention_config"])
        elif recurrent is not None and not model.is_hybrid_swa:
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
        if hasattr(model.hf_config, "compress_ratios"):
            return self._compressed_pool(self._shape.draft_config, draft=True)
        common = self._common() | {"layer_num": model.num_hidden_layers}
        draft, latent = model is self.draft_model, model.attention_arch == AttentionArch.MLA
        spread = partial(spread_class, latent=self.latent, draft=draft)
        if draft and self.dcp_size > 1:
            common |= {"size": self.size * self.dcp_size, "page_size": self.allocator_page}
            common |= {"dcp_replicated": True} if latent else {}
        fp4 = "fp4" in self._shape.kv_dtype
        if not latent:
            widths = self._heads(model) | {"v_head_dim": model.v_head_dim}
            if fp4:
                recipe = resolve_kv_cache_quant(self._shape.kv_dtype)
                sizes = {"num_layers": model.num_hidden_layers, "page_size": self.page_size}
                widths["quant_method"] = get_kv_cache_quant_method(
                    recipe, device=self.device, **sizes
                )
            return spread(self._attention_class())(**common | widths)
        if fp4:
            return pools.MLATokenToKVPoolFP4(**common | self._ranks(model))
        index_width = getattr(model.hf_config, "index_head_dim", None)
        if index_width is None:
            return spread(pools.MLATokenToKVPool)(**common | self._ranks(model))
        width = model.kv_lora_rank + model.qk_rope_head_dim
        return spread(pools.DSATokenToKVPool)(
            index_head_dim=index_width, kv_cache_dim=width, **common | self._ranks(model)
        )

    def _compressed_pool(self, config: Any, draft: bool = False) -> Any:
        """DeepSeek-V4's. The ring of ratio 4 has up to 16 rows for each page of the window."""
        common, ratios = self._common(), config["compress_ratios"]
        del common["size"]
        return DeepSeekV4TokenToKVPool(
            max_num_reqs=STATE_SLOTS,
            full_size=self.size,
            swa_size=self.size,
            c4_size=self.size // 4,
            c128_size=self.size // 128,
            c4_state_pool_size=self.size // self.page_size * 16,
            c128_state_pool_size=0,
            swa_page_size=self.page_size,
            c4_state_dtype=torch.float32,
            c128_state_dtype=torch.float32,
            qk_nope_head_dim=config["head_dim"] - config["qk_rope_head_dim"],
            qk_rope_head_dim=config["qk_rope_head_dim"],
            indexer_head_dim=config["index_head_dim"],
            layer_num=len(ratios),
            compression_ratios=ratios,
            is_draft_worker=draft,
            **common,
        )

    def _indexed_pool(self, sparse: dict[str, Any]) -> Any:
        """MiniMax-M3's."""
        kinds = sparse["sparse_attention_freq"]
        sparse_layers = [layer for layer, is_sparse in enumerate(kinds) if is_sparse]
        return pools.MiniMaxSparseKVPool(
            idx_head_dim=sparse["sparse_index_dim"],
            dense_layer_ids=[layer for layer, is_sparse in enumerate(kinds) if not is_sparse],
            sparse_layer_ids=sparse_layers,
            disable_value_sparse_layer_ids=sparse_layers,
            start_layer=0,
            end_layer=len(kinds),
            **self._common() | self._heads(self.model),
        )

    def _attention_class(self) -> Any:
        scaled = self._shape.kv_dtype == "mxfp8"
        return pools.MHATokenToKVPoolMXFP8 if scaled else pools.MHATokenToKVPool

    def _common(self) -> dict[str, Any]:
        name = self._shape.kv_dtype.replace("mxfp8", "float8_e4m3fn")
        return {
            "size": self.size,
            "page_size": self.page_size,
            "dtype": torch.float4_e2m1fn_x2 if "fp4" in name else getattr(torch, name),
            "device": self.device,
            "enable_memory_saver": False,
        }

    def _heads(self, model: Any) -> dict[str, int]:
        groups = self._tp_size if model is self.draft_model else self._tp_size // self.dcp_size
        return {"head_num": model.get_num_kv_heads(groups), "head_dim": model.head_dim}

    @staticmethod
    def _ranks(model: Any) -> dict[str, int]:
        return {"kv_lora_rank": model.kv_lora_rank, "qk_rope_head_dim": model.qk_rope_head_dim}
