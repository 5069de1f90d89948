"""A failed request's fix follows from its cause, whatever words the message has."""

import asyncio
from types import SimpleNamespace

import pytest

from sgl_disagg_ext.protocol.failures import failure
from sgl_disagg_ext.tools.doctor.request import check_request
from sgl_disagg_ext.tools.workload.http import HttpError
from sgl_disagg_ext.tools.workload.reply import RequestFailed

MISLEADING = "cannot connect, HTTP 401, write differs"


def transfer_error(*causes):
    text = "; ".join(f"mooncake_ext {failure(cause, MISLEADING)}" for cause in causes)
    return HttpError(500, text.encode())


@pytest.mark.parametrize(
    ("error", "fix"),
    [
        (transfer_error("rejected", "mismatch"), "the same model"),
        (transfer_error("unreachable"), "Decode must reach"),
        (transfer_error("internal"), "Read both servers' logs"),
        (HttpError(401, b"no"), "--api-key"),
        (RequestFailed(MISLEADING), "Read both servers' logs"),
    ],
)
def test_the_fix_follows_the_cause(error, fix):
    async def generate(body, on_reply):
        raise error

    found = asyncio.run(check_request("Request", SimpleNamespace(generate=generate), 5))

    assert fix in found.fix
