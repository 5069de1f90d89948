"""Asks prefill to compute a retracted request again."""

import secrets
import threading
from typing import Any

import requests
from sglang.srt.runtime_context import get_serving

from sgl_disagg_ext.addresses import join_address, split_address
from sgl_disagg_ext.bootstrap.client import direct_session, root_cause
from sgl_disagg_ext.protocol.routing import Route
from sgl_disagg_ext.protocol.states import failure
from sgl_disagg_ext.transfer.decode import DecodeRank


class Recomputer:
    """Each request gets its own thread. Decode's limit on requests bounds their number."""

    def __init__(self, decode: DecodeRank) -> None:
        self._decode = decode
        self._session = direct_session()
        if api_key := get_serving().api_key:
            self._session.headers["Authorization"] = f"Bearer {api_key}"

    def submit(self, route: Route, payload: dict[str, Any]) -> None:
        threading.Thread(
            target=self._post, args=(route, payload), name="sgl-disagg-recompute", daemon=True
        ).start()

    def _post(self, route: Route, payload: dict[str, Any]) -> None:
        if route.topology is None:
            return
        serving, limits = route.topology.serving, self._decode.node.limits
        address = join_address(split_address(route.address)[0], serving.http_port)
        url = f"{'https' if serving.https else 'http'}://{address}/generate"
        # Prefill may still know the first attempt by the request's own id.
        payload = payload | {"rid": f"{payload['rid']}-recompute-{secrets.token_hex(4)}"}
        if route.topology.dp_size > 1:
            payload |= {"routed_dp_rank": route.dp_rank, "disagg_prefill_dp_rank": route.dp_rank}
        try:
            timeouts = limits.peer_timeout, limits.waiting_timeout
            response = self._session.post(url, json=payload, timeout=timeouts)
        except requests.RequestException as error:
            detail = root_cause(error)
        else:
            if response.ok:
                return
            hint = "; give both servers the same --api-key" if response.status_code == 401 else ""
            detail = f"{response.status_code} {response.text[:300]}{hint}"
        why = failure("recompute", f"prefill did not recompute the request: {detail}", url)
        self._decode.fail(route.incoming, why)
