"""Serves the bootstrap app: on a thread inside a prefill server, or as the daemon."""

import socket
import threading
from typing import Any

import uvicorn

from sgl_disagg_ext.addresses import bare_host, is_ipv6, join_address
from sgl_disagg_ext.bootstrap.app import create_app
from sgl_disagg_ext.bootstrap.registry import Registry
from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.protocol.doors import DoorLog
from sgl_disagg_ext.protocol.topology import Identity

# A connection is closed if its first request takes longer, or if it then stays idle for longer.
REQUEST_SECONDS = 10
IDLE_SECONDS = 120


class BootstrapServer:
    """Listens from the moment it is built, so that a taken port is an error there and then."""

    def __init__(
        self,
        host: str,
        port: int,
        token: str | None = None,
        identity: Identity | None = None,
        doors: DoorLog | None = None,
    ) -> None:
        host = bare_host(host)
        self._listener = _listen(host, port)
        self.port: int = self._listener.getsockname()[1]
        config = uvicorn.Config(
            create_app(Registry(), token, identity, doors),
            log_config=None,
            lifespan="off",
            backlog=4096,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=5,
        )
        # With access_log=False, uvicorn would silence the logger that SGLang's server shares.
        config.load()
        config.http_protocol_class = _quiet_and_impatient(config.http_protocol_class)
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self.run, name="sgl-disagg-bootstrap", daemon=True)

    def run(self) -> None:
        """Serve until stopped or, on the main thread, until SIGINT or SIGTERM."""
        self._server.run(sockets=[self._listener])

    def start(self) -> "BootstrapServer":
        self._thread.start()
        return self

    def stop(self) -> None:
        self._server.should_exit = True
        self._thread.join()


def _quiet_and_impatient(protocol: Any) -> Any:
    """uvicorn has no limit on the time that a client takes to send its request."""

    class Connection(protocol):
        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self.access_log = False
            self._limit = self.loop.call_later(REQUEST_SECONDS, transport.abort)

        def on_response_complete(self) -> None:
            self._limit.cancel()
            self._limit = self.loop.call_later(IDLE_SECONDS + REQUEST_SECONDS, self.transport.abort)
            super().on_response_complete()

        def connection_lost(self, error: Exception | None) -> None:
            self._limit.cancel()
            super().connection_lost(error)

    return Connection


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if is_ipv6(host) else socket.AF_INET
    try:
        listener = socket.create_server(
            (host, port), family=family, backlog=4096, dualstack_ipv6=host == "::"
        )
    except (OSError, OverflowError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(
            f"The bootstrap service cannot listen on {join_address(host, port)}: {reason}"
        ) from None
    # Connections inherit this. Without it, a reply's body waits until its header is acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
