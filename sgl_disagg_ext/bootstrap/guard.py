"""Requires the token, or a proof of it, on every route but the health probes.

A refusal carries a challenge: a nonce, and the address on which the request arrived. A proof
covers both, so it is of no use at any other address.
"""

import time

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from sgl_disagg_ext.addresses import join_address, plain_host
from sgl_disagg_ext.bootstrap.schema import CHALLENGE_HEADER, PROOF_HEADER, TOKEN_REFUSAL, answer_to
from sgl_disagg_ext.proofs import are_equal, new_nonce, prove

OPEN_PATHS = ("/health", "/health/ready")
# A challenge can be answered in the period in which it was given, and in the next.
CHALLENGE_SECONDS = 60


def problem(status: int, detail: str, headers: dict[str, str] | None = None) -> Response:
    return JSONResponse({"detail": detail.encode(errors="replace").decode()}, status, headers)


class TokenGuard:
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token, self._seed = app, token, new_nonce()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        is_guarded = self._token and scope["type"] == "http" and scope["path"] not in OPEN_PATHS
        if is_guarded and not self._admits(scope):
            headers = {"WWW-Authenticate": "Bearer", CHALLENGE_HEADER: self._challenge(scope, 0)}
            answer = problem(401, TOKEN_REFUSAL, headers)
        await answer(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        if are_equal(headers.get("Authorization", ""), f"Bearer {self._token}"):
            return True
        answers = (answer_to(self._challenge(scope, age), self._token) for age in (0, 1))
        return any(are_equal(headers.get(PROOF_HEADER, ""), answer) for answer in answers)

    def _challenge(self, scope: Scope, age: int) -> str:
        period, (host, port) = int(time.monotonic() // CHALLENGE_SECONDS) - age, scope["server"]
        return f"{prove(self._seed, 'nonce', str(period))} {join_address(plain_host(host), port)}"
