"""Defaults that let `--device cpu` serve with no further flags. What the user set is kept."""

import os
from typing import Any

# Unbounded, SGLang sizes the pools to nearly all of the host's memory, once for every rank.
MAX_TOTAL_TOKENS = 16384
MAX_RUNNING_REQUESTS = 64
_MAMBA_SLOTS_PER_REQUEST = 5


def apply_defaults(args: Any) -> None:
    if (args.speculative_eagle_topk or 1) > 1:
        raise ValueError("The CPU platform drafts chains only: use --speculative-eagle-topk 1.")
    args.sleep_on_idle = True
    if args.max_total_tokens is None:
        args.max_total_tokens = MAX_TOTAL_TOKENS
    if args.max_running_requests is None:
        args.max_running_requests = MAX_RUNNING_REQUESTS
    if args.max_mamba_cache_size is None:
        args.max_mamba_cache_size = args.max_running_requests * _MAMBA_SLOTS_PER_REQUEST

    if args.nnodes == 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # Otherwise SGLang finds its address by opening a socket towards a public one.
    if args.host in ("127.0.0.1", "::1"):
        os.environ.setdefault("SGLANG_HOST_IP", args.host)
    # The convolution state is bfloat16 by default, which would round a float32 model's inputs.
    if args.dtype in ("float32", "float"):
        os.environ.setdefault("SGLANG_MAMBA_CONV_DTYPE", "float32")
