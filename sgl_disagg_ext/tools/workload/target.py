"""Where requests go, and which servers are watched."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from sgl_disagg_ext.addresses import without_password
from sgl_disagg_ext.errors import DisaggError


@dataclass(frozen=True)
class Target:
    """With a `url`, requests go there and the sides are only watched. Without, to the sides."""

    url: str | None
    prefill: tuple[str, ...] = ()
    decode: tuple[str, ...] = ()
    api_key: str | None = field(default=None, repr=False)
    bootstrap_host: str | None = None

    @property
    def sides(self) -> list[tuple[str, str]]:
        """The role and URL of every prefill and decode server."""
        return [("prefill", url) for url in self.prefill] + [("decode", url) for url in self.decode]

    def __str__(self) -> str:
        return self.url or f"{', '.join(self.prefill)} → {', '.join(self.decode)}"


def make_target(
    url: str | None,
    prefill: Sequence[str] | None = None,
    decode: Sequence[str] | None = None,
    api_key: str | None = None,
    bootstrap_host: str | None = None,
) -> Target:
    if url is None and not (prefill and decode):
        raise DisaggError("give the router's URL, or both --prefill URL and --decode URL")
    check_key(api_key)
    return Target(
        None if url is None else base_url(url),
        tuple(dict.fromkeys(map(base_url, prefill or ()))),
        tuple(dict.fromkeys(map(base_url, decode or ()))),
        api_key,
        bootstrap_host,
    )


def check_key(key: str | None) -> None:
    if key and not (key.isascii() and key.isprintable()):
        raise DisaggError("the API key holds a line break or another character that HTTP forbids")


def base_url(text: str) -> str:
    """Accepts a bare `host:port`, and a URL pasted with the path of an API."""
    text = text.strip()
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or " " in text:
        raise DisaggError(f"{without_password(text)!r} is not a URL such as http://127.0.0.1:8000")
    if parts.username is not None:
        raise DisaggError("a URL cannot hold a password, since results record it; use --api-key")
    path = parts.path.rstrip("/").removesuffix("/generate").removesuffix("/v1")
    return f"{parts.scheme}://{parts.netloc}{path}"
