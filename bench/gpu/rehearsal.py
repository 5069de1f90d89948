"""A rank on which the built-in backend's staging buffer, written for GPUs, works on host memory.

Only streams and device checks are replaced. Its messages, allocator and torch copies are its own.
"""

import contextlib
from types import SimpleNamespace as Namespace
from typing import Any

import torch
from sglang.srt.disaggregation.common import staging_buffer, staging_handler

from bench.rig.rank import Rank


class _HostStream(torch.cpu.Stream):
    def synchronize(self) -> None:
        pass


class _HostHandler(staging_handler.DecodeStagingHandler):
    def __init__(self, kv_buffer_info: dict[str, Any], **rest: Any) -> None:
        # It insists on a device with an index, which no host tensor has.
        indexed = {"k_buffers": [Namespace(device=torch.device("cpu", 0))]}
        super().__init__(kv_buffer_info=indexed, **rest)
        self.kv_buffer_info = kv_buffer_info


class RehearsalRank(Rank):
    def __init__(self) -> None:
        staging_buffer._STAGING_SUPPORTED_DEVICE_TYPES = ("cpu",)
        staging_buffer._USE_TRITON_STAGING = False
        staging_buffer._check_kv_on_staging_device = lambda *_: None
        staging_handler.DecodeStagingHandler = _HostHandler
        for module in (staging_buffer, staging_handler):
            module.create_device_stream = lambda device: _HostStream()
            module.device_stream_context = contextlib.nullcontext
