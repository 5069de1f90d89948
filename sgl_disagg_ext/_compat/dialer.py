"""`transfer.dialer` as it was released. Its decisions are now in `protocol/_connector.py`."""

import logging
from collections.abc import Callable

from sgl_disagg_ext.bootstrap.client import BootstrapClient
from sgl_disagg_ext.protocol._connector import Connector
from sgl_disagg_ext.protocol.incoming import PrefillLink
from sgl_disagg_ext.protocol.messages import Message
from sgl_disagg_ext.protocol.receiver import Receiver
from sgl_disagg_ext.protocol.states import Failure
from sgl_disagg_ext.transfer._decode_io import DecodeIO
from sgl_disagg_ext.transfer.node import Node
from sgl_disagg_ext.transfer.reactor import Reactor

logger = logging.getLogger(Connector.__module__)


class Dialer(Connector):
    flush = Connector.send_unsent

    def __init__(
        self,
        reactor: Reactor,
        node: Node,
        receiver: Receiver,
        on_message: Callable[[PrefillLink, Message], None],
        on_lost: Callable[[PrefillLink, Failure], None],
    ) -> None:
        client = BootstrapClient(node.settings, node.limits.peer_timeout / 3)
        super().__init__(receiver, DecodeIO(reactor, node, client))
        vars(self).update(_hear=on_message, _lost=on_lost)
