"""Greedy requests to a server, a pair or a router."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import requests

from sgl_disagg_ext.tools.launch.service import loopback_session


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    text: str | None = None
    meta: dict = field(default_factory=dict)
    status: int | None = None
    """The HTTP status, or None when no response came."""
    error: str | None = None
    prefill: "Answer | None" = None
    """From a pair, the prefill server's own response. The rest is the decode server's."""


def post_generate(url, body, timeout, headers=None):
    try:
        with loopback_session() as session:
            response = session.post(f"{url}/generate", json=body, timeout=timeout, headers=headers)
    except requests.RequestException as error:
        return Answer(error=repr(error))
    if not response.ok:
        return Answer(status=response.status_code, error=response.text)
    result = response.json()
    meta = result["meta_info"]
    finish = meta.get("finish_reason") or {}
    return Answer(
        tokens=result.get("output_ids", []),
        logprobs=[entry[0] for entry in meta.get("output_token_logprobs", [])],
        text=result.get("text"),
        meta=meta,
        status=response.status_code,
        error=str(finish.get("message")) if finish.get("type") == "abort" else None,
    )


class Endpoint:
    def targets(self):
        """The URLs that one request goes to, the answering one first, and its extra fields."""
        raise NotImplementedError

    def generate(self, prompt, new_tokens=8, *, timeout=120, headers=None, prefill=(), **fields):
        """`prompt` is token ids or text. A failure is returned in `Answer.error`, not raised.

        `prefill` holds fields for a pair's prefill server alone.
        """
        urls, routing = self.targets()
        body = {
            "text" if isinstance(prompt, str) else "input_ids": prompt,
            "sampling_params": {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True},
            "return_logprob": True,
            **routing,
            **fields,
        }
        with ThreadPoolExecutor(len(urls)) as pool:
            send = partial(post_generate, timeout=timeout, headers=headers)
            answer, *others = pool.map(send, urls, [body, body | dict(prefill)])
        answer.prefill = others[0] if others else None
        return answer

    def send(self, path, body, timeout=120):
        """Sends any request. Returns the response of each URL, the answering one first."""
        urls, routing = self.targets()

        def post(url):
            with loopback_session() as session:
                return session.post(url + path, json=body | routing, timeout=timeout)

        with ThreadPoolExecutor(len(urls)) as pool:
            return list(pool.map(post, urls))

    def generate_many(self, prompts, new_tokens=8, *, concurrency=None, **options):
        """Sends them all at once, or `concurrency` at a time. Answers are in the prompts' order."""
        with ThreadPoolExecutor(concurrency or len(prompts)) as pool:
            return list(pool.map(lambda p: self.generate(p, new_tokens, **options), prompts))
