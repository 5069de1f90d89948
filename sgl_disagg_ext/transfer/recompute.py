"""Hands a linked decode's recomputes to this prefill's own server. Decode sends it no API key."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from sgl_disagg_ext.bootstrap.client import BootstrapClient
from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.proofs import are_equal, new_nonce, prove
from sgl_disagg_ext.protocol.failures import failure
from sgl_disagg_ext.protocol.messages import Recompute
from sgl_disagg_ext.protocol.outgoing import Upload
from sgl_disagg_ext.protocol.sender import Sender
from sgl_disagg_ext.protocol.states import Stage
from sgl_disagg_ext.protocol.topology import RankRecord
from sgl_disagg_ext.transfer.workers import Workers

# Of the recomputes that wait on one rank to be handed over.
_MOST_WAITING_BYTES = 256 << 20


def key_proof(api_key: str | None, rank: RankRecord, link: str) -> str:
    """It names the rank's address, so a false prefill cannot use it on a real one."""
    return prove(api_key, "recompute", rank.host, str(rank.port), rank.epoch, link)


@dataclass(frozen=True)
class OwnServer:
    """The server that this rank belongs to. `address` is that of its bootstrap service."""

    client: BootstrapClient
    address: str
    api_key: str | None = field(default=None, repr=False)


class Recomputes:
    def __init__(self, sender: Sender, rank: RankRecord, post: Callable[..., None]) -> None:
        self.server: OwnServer | None = None
        self._sender, self._rank = sender, rank
        # One thread makes all the calls, so that no withdrawal overtakes its recompute.
        self._caller = Workers("sgl-disagg-recomputes", lambda: None, post, kept=0, most=1)
        # The names of those that this rank's scheduler does not have yet.
        self._names: dict[Upload, str] = {}
        self._waiting_bytes = 0

    def start(self, upload: Upload, asked: Recompute) -> None:
        if upload in self._names or upload.state is not Stage.REQUESTED:
            return
        link = upload.link.hello.link
        if self.server is None:
            self._fail(upload, "this rank belongs to no server")
        elif (key := self.server.api_key) and not are_equal(
            asked.proof, key_proof(key, self._rank, link)
        ):
            self._fail(upload, "decode lacks its API key; give both servers the same --api-key")
        elif self._waiting_bytes + len(asked.body) > _MOST_WAITING_BYTES:
            self._fail(upload, f"{_MOST_WAITING_BYTES} bytes of recomputes are already waiting")
        else:
            name = self._names[upload] = new_nonce()
            self._waiting_bytes += len(asked.body)
            work = partial(self.server.client.recompute, self.server.address, name, asked.body)
            self._caller.run(work, partial(self._handed_over, upload, len(asked.body)))

    def tick(self) -> None:
        """Withdraws those that decode has given up. Once matched, they end like any request."""
        for upload in [each for each in self._names if each.state is not Stage.REQUESTED]:
            name = self._names.pop(upload)
            if upload.state is Stage.ENDED and self.server is not None:
                work = partial(self.server.client.withdraw_recompute, self.server.address, name)
                self._caller.run(work, lambda _: None)

    def close(self) -> None:
        self._caller.close()

    def _handed_over(self, upload: Upload, size: int, error: DisaggError | None) -> None:
        self._waiting_bytes -= size
        if error is not None and upload.state is not Stage.ENDED:
            self._fail(upload, str(error))

    def _fail(self, upload: Upload, reason: str) -> None:
        detail = f"prefill did not recompute the request: {reason}"
        self._sender.end(upload.meeting, failure("recompute", detail))
