"""`transfer.fences` as it was released. The rule is now in `protocol/_fences.py`."""

from functools import partial

from sgl_disagg_ext.protocol import _fences
from sgl_disagg_ext.protocol._fences import Fence as Fence
from sgl_disagg_ext.protocol.withheld import Hold
from sgl_disagg_ext.wire.sockets import sockets_on


class Fences(_fences.Fences):
    def __init__(self, data_port: int) -> None:
        super().__init__(partial(sockets_on, data_port))

    def start(self, hold: Hold) -> None:
        hold.state = "fencing"
        super().start(hold)
