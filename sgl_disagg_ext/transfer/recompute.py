"""Runs a request on this prefill's own server for a linked decode, which sends it no API key."""

from dataclasses import dataclass, field

import requests

from sgl_disagg_ext.bootstrap.client import direct_session, root_cause
from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.proofs import are_equal, prove
from sgl_disagg_ext.protocol.messages import Recompute
from sgl_disagg_ext.protocol.topology import RankRecord


def key_proof(api_key: str | None, rank: RankRecord, link: str) -> str:
    """It names the rank's address, so a false prefill cannot use it on a real one."""
    return prove(api_key, "recompute", rank.host, str(rank.port), rank.epoch, link)


@dataclass(frozen=True)
class OwnServer:
    """The HTTP server that this rank belongs to."""

    url: str
    # For a connection, and for the answer.
    timeouts: tuple[float, float]
    api_key: str | None = field(repr=False)

    def recompute(self, asked: Recompute, rank: RankRecord, link: str) -> None:
        """Blocks until the request has ended."""
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            if not are_equal(asked.proof, key_proof(self.api_key, rank, link)):
                raise DisaggError("decode lacks its API key; give both servers the same --api-key")
            headers["Authorization"] = f"Bearer {self.api_key}"
        try:
            with direct_session() as session:
                # Its certificate is for the name that clients use, and not for this address.
                response = session.post(
                    f"{self.url}/generate",
                    asked.body,
                    headers=headers,
                    timeout=self.timeouts,
                    verify=False,
                )
        except requests.RequestException as error:
            raise DisaggError(f"{self.url}: {root_cause(error)}") from None
        if not response.ok:
            raise DisaggError(f"{response.status_code} {response.text[:300]}")
