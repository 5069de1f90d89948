"""Sends one chat request through a deployment, and measures its KV transfer."""

import time
from dataclasses import dataclass

import requests

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.launch.metrics import Metrics
from sgl_disagg_ext.tools.launch.service import loopback_session

_MAX_TOKENS = 96
_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class Reply:
    answer: str
    prompt_tokens: int
    completion_tokens: int
    seconds: float
    transfer_bytes: int | None
    """Summed over the prefill ranks. None when the backend does not report its transfers."""
    transfer_seconds: float | None
    """The mean over the prefill ranks, which send at the same time."""


def ask(
    question: str, *, model: str, router_url: str, prefill_url: str, api_key: str | None = None
) -> Reply:
    body = {
        "model": model,
        "messages": [{"role": "user", "content": question}],
        "temperature": 0,
        "max_tokens": _MAX_TOKENS,
    }
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    try:
        before = Metrics.scrape(prefill_url)
        started = time.monotonic()
        with loopback_session() as session:
            url = f"{router_url}/v1/chat/completions"
            response = session.post(url, json=body, headers=headers, timeout=_TIMEOUT_SECONDS)
        seconds = time.monotonic() - started
        if not response.ok:
            raise DisaggError(f"The request failed with {response.status_code}: {response.text}")
        result = response.json()
        after = Metrics.scrape(prefill_url)
    except requests.RequestException as error:
        raise DisaggError(f"The request failed: {error}") from error

    def growth(name: str) -> float:
        return after.total(name) - before.total(name)

    transfers = growth("sgl_disagg_transfer_seconds_count")
    return Reply(
        answer=result["choices"][0]["message"]["content"] or "",
        prompt_tokens=result["usage"]["prompt_tokens"],
        completion_tokens=result["usage"]["completion_tokens"],
        seconds=seconds,
        transfer_bytes=round(growth("sgl_disagg_bytes_total")) if transfers else None,
        transfer_seconds=(
            growth("sgl_disagg_transfer_seconds_sum") / transfers if transfers else None
        ),
    )
