"""A mock on loopback that a request names as its prefill. It records all that it is sent."""

import contextlib
import socket
import socketserver
import threading

from sgl_disagg_ext.addresses import join_address


class Relay(socketserver.ThreadingTCPServer):
    """Passes each connection on to `target`, after `rewrite` has seen what comes back."""

    daemon_threads = True

    def __init__(self, target, rewrite=lambda received: received):
        super().__init__(("127.0.0.1", 0), None)
        self.target, self.rewrite = target, rewrite
        self.port = self.server_address[1]
        self.address = join_address(*self.server_address)
        self.from_caller, self.from_target = bytearray(), bytearray()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def finish_request(self, caller, _):
        with socket.create_connection(self.target) as target:
            back = target, caller, self.from_target, self.rewrite
            threading.Thread(target=_pass_on, args=back, daemon=True).start()
            _pass_on(caller, target, self.from_caller, bytes)


def _pass_on(source, target, record, rewrite):
    with contextlib.suppress(OSError):
        while received := source.recv(1 << 16):
            record += received
            target.sendall(rewrite(received))
        target.shutdown(socket.SHUT_WR)
