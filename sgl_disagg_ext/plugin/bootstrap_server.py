"""The bootstrap service inside a prefill server's HTTP process."""

import secrets

from sglang.srt.disaggregation.base.conn import BaseKVBootstrapServer

from sgl_disagg_ext.bootstrap.server import BootstrapServer
from sgl_disagg_ext.protocol.channel import PROTOCOL_VERSION
from sgl_disagg_ext.protocol.topology import Identity
from sgl_disagg_ext.settings import Settings


class ExtKVBootstrapServer(BaseKVBootstrapServer):
    def __init__(self, host: str, port: int) -> None:
        settings = Settings.from_env()
        identity = Identity(PROTOCOL_VERSION, secrets.token_hex(8), bool(settings.bootstrap_url))
        self.server = BootstrapServer(host, port, settings.token, identity).start()
