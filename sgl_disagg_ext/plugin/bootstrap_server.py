"""The bootstrap service inside a prefill server's HTTP process."""

from sglang.srt.disaggregation.base.conn import BaseKVBootstrapServer

from sgl_disagg_ext.bootstrap.server import BootstrapServer
from sgl_disagg_ext.plugin import server_key
from sgl_disagg_ext.proofs import new_instance_id
from sgl_disagg_ext.protocol.doors import DoorLog
from sgl_disagg_ext.protocol.frames import PROTOCOL_VERSION
from sgl_disagg_ext.protocol.topology import Identity
from sgl_disagg_ext.settings import Settings


class ExtKVBootstrapServer(BaseKVBootstrapServer):
    def __init__(self, host: str, port: int) -> None:
        settings = Settings.from_env()
        instance = new_instance_id(server_key.read())
        identity = Identity(PROTOCOL_VERSION, instance, bool(settings.bootstrap_url))
        doors = DoorLog(settings.one_sided_timeout)
        self.server = BootstrapServer(host, port, settings.token, identity, doors).start()
