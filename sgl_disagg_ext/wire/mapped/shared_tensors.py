"""Makes torch allocate host pools where the mapped wire can export them."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from sgl_disagg_ext.wire.mapped.host_memory import own_arena


class SharedTensors(TorchFunctionMode):
    """In this context, `torch.zeros` and `torch.empty` take host memory from the shared arena."""

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function not in (torch.zeros, torch.empty):
            return function(*args, **kwargs)
        like = function(*args, **kwargs | {"device": "meta", "pin_memory": False})
        device = torch.device(kwargs.get("device") or torch.get_default_device())
        if device.type != "cpu" or not like.nbytes:
            return function(*args, **kwargs)
        return torch.from_numpy(own_arena().take(like.nbytes)).view(like.dtype).view(like.shape)
