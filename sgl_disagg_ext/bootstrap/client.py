"""Talks to bootstrap services. Every call blocks."""

import re
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeVar

import msgspec
import requests
from requests.adapters import HTTPAdapter
from urllib3.util import parse_url

from sgl_disagg_ext import BACKEND_NAME
from sgl_disagg_ext.addresses import bare_host, without_password
from sgl_disagg_ext.bootstrap import schema
from sgl_disagg_ext.errors import BootstrapError, Unavailable
from sgl_disagg_ext.layout.geometry import Rank
from sgl_disagg_ext.protocol.doors import DoorReport, Question, Verdicts
from sgl_disagg_ext.protocol.frames import PROTOCOL_VERSION
from sgl_disagg_ext.protocol.topology import Identity, Registration, Topology
from sgl_disagg_ext.settings import Settings

T = TypeVar("T")

_MAX_REPLY_BYTES = 32 << 20
# A host's kernel accepts a connection, so a busy server is no reason to wait longer for one.
_CONNECT_SECONDS = 5.0
_CHALLENGE = re.compile(r"[0-9a-f]{64} (?P<address>([\d.]+|\[[\w:.%]+\]):\d{1,5})")
_MOST_CHALLENGES = 4096
# Only these calls come often enough to keep a connection. Any other's would lie idle until the
# service closed it, and its socket would stay open here for good.
_FREQUENT = ("/renewals", "/register_dp_rank", "/query_dp_ranks")


class _Reply(NamedTuple):
    status: int
    content: bytes
    challenge: str | None


class NotFound(Unavailable):
    pass


def direct_session() -> requests.Session:
    """Keeps connections alive and ignores HTTP_PROXY, which is not meant for peers in a cluster."""
    session = requests.Session()
    session.trust_env = False
    session.mount("http://", HTTPAdapter(pool_connections=256))
    return session


class BootstrapClient:
    """An `address` is the `host:port` of a prefill server's own bootstrap port.

    Decode's addresses come from requests, so it sets `guarded`. It then applies
    SGL_DISAGG_PREFILL_HOSTS, and sends a proof of the token only to the address that the proof is
    for. A prefill's ranks give their server's `key`.
    """

    def __init__(
        self, settings: Settings, timeout: float, guarded: bool = False, key: str = ""
    ) -> None:
        self._settings, self._guarded = settings, guarded
        self._daemon = settings.bootstrap_url and settings.bootstrap_url.rstrip("/")
        self._timeout = timeout
        self._session = direct_session()
        self._headers = {schema.KEY_HEADER: key} if key else {}
        # The last challenge of each service, by the host and port that it is known by.
        self._challenges: dict[str | None, str] = {}

    def identity(self, address: str) -> Identity:
        # The name may have passed to another server.
        self._challenges.pop(address, None)
        try:
            identity = self._call("GET", f"http://{address}/v1/identity", Identity)
        except NotFound as error:
            if "this is a bootstrap daemon" in str(error):
                raise BootstrapError(str(error)) from None
            raise BootstrapError(
                f"the transfer backend differs: decode has {BACKEND_NAME}, and {address} is a "
                f"built-in backend's bootstrap port or another service. "
                f"Pass --disaggregation-transfer-backend {BACKEND_NAME} to both servers"
            ) from None
        if identity.protocol != PROTOCOL_VERSION:
            raise _other_version(identity.protocol)
        return identity

    def instance_url(self, address: str) -> str:
        """Where the ranks of the prefill server at `address` are registered."""
        identity = self.identity(address)
        if identity.uses_daemon and not self._daemon:
            unset = "prefill registers with a daemon, but SGL_DISAGG_BOOTSTRAP_URL is unset here"
            raise BootstrapError(unset, cause="daemon")
        service = self._daemon if identity.uses_daemon else f"http://{address}"
        return f"{service}/v1/instances/{identity.instance}"

    def topology(self, address: str) -> Topology:
        return self._call("GET", self.instance_url(address), Topology)

    def register(self, instance_url: str, registration: Registration) -> None:
        self._call("PUT", f"{instance_url}/ranks", schema.Lease, registration)

    def renew(self, instance_url: str, registration: Registration) -> None:
        renewal = schema.Renewal(registration.rank.position, registration.rank.epoch)
        try:
            self._call("POST", f"{instance_url}/renewals", schema.Lease, renewal)
        except NotFound:
            self.register(instance_url, registration)

    def register_dp_rank(self, address: str, room: int, dp_rank: int) -> None:
        self._request(
            "POST", f"http://{address}/register_dp_rank", schema.DpRankClaim(room, dp_rank)
        )

    def query_dp_ranks(self, address: str, rooms: list[int]) -> dict[int, int]:
        query = schema.DpRankQuery(rooms[: schema.MAX_ROOMS_PER_QUERY])
        return self._call("POST", f"http://{address}/query_dp_ranks", dict[int, Rank], query)

    def report_door(self, address: str, report: DoorReport) -> None:
        self._request("POST", f"http://{address}/v1/doors/reports", report)

    def ask_doors(self, address: str, question: Question) -> Verdicts:
        return self._call("POST", f"http://{address}/v1/doors/questions", Verdicts, question)

    def recompute(self, address: str, name: str, job: bytes) -> None:
        self._request("PUT", f"http://{address}/v1/recomputes/{name}", msgspec.Raw(job))

    def withdraw_recompute(self, address: str, name: str) -> None:
        self._request("DELETE", f"http://{address}/v1/recomputes/{name}")

    def status(self, service_url: str) -> list[schema.InstanceStatus]:
        return self._call("GET", f"{service_url}/v1/instances", list[schema.InstanceStatus])

    def _call(self, method: str, url: str, reply: type[T], body: Any = None) -> T:
        try:
            return msgspec.json.decode(self._request(method, url, body), type=reply)
        except (msgspec.MsgspecError, UnicodeError) as error:
            raise BootstrapError(
                f"{without_password(url)} is not a {BACKEND_NAME} bootstrap service: {error}"
            ) from None

    def _request(self, method: str, url: str, body: Any = None) -> bytes:
        data, shown = None if body is None else msgspec.json.encode(body), without_password(url)
        service = shown.split("/")[2]
        challenge = self._challenges.get(service)
        try:
            reply = self._send(method, url, data, challenge)
            if reply.challenge and self._settings.token:
                challenge = reply.challenge
                reply = self._send(method, url, data, challenge)
        except BootstrapError:
            self._challenges.pop(service, None)
            raise
        if challenge:
            if len(self._challenges) >= _MOST_CHALLENGES:
                self._challenges.clear()
            self._challenges[service] = challenge
        status, detail = reply.status, _detail(reply)
        if status == 200:
            return reply.content
        if status == 401 and schema.TOKEN_REFUSAL in detail and not reply.challenge:
            raise _other_version(1)
        # A look-up gets 409 while the topology is not whole yet.
        passing = status >= 500 or (method, status) == ("GET", 409)
        kind = NotFound if status == 404 else Unavailable if passing else BootstrapError
        raise kind(f"{shown} answered {status}{detail}", cause=status)

    def _send(self, method: str, url: str, data: bytes | None, challenge: str | None) -> _Reply:
        content, timeouts = bytearray(), (min(self._timeout, _CONNECT_SECONDS), self._timeout)
        at_daemon = bool(self._daemon and url.startswith(f"{self._daemon}/"))
        shown, headers = without_password(url), dict(self._headers)
        try:
            if challenge:
                headers[schema.PROOF_HEADER] = schema.answer_to(challenge, self._settings.token)
            if self._guarded and not at_daemon:
                self._require_allowed(url)
                if challenge and (own := _at_own_address(url, challenge)) != url:
                    url, shown = own, f"{shown}, which gives its own address as {own},"
            with (
                nullcontext(self._session) if url.endswith(_FREQUENT) else direct_session() as http,
                http.request(
                    method,
                    url,
                    data=data,
                    headers=headers,
                    timeout=timeouts,
                    allow_redirects=False,
                    stream=True,
                ) as response,
            ):
                for block in response.iter_content(1 << 16):
                    content += block
                    if len(content) > _MAX_REPLY_BYTES:
                        raise BootstrapError(f"{shown} sent more than {_MAX_REPLY_BYTES} bytes")
        except requests.Timeout as error:
            waited = timeouts[0 if isinstance(error, requests.ConnectTimeout) else 1]
            raise Unavailable(f"{shown} did not answer within {waited:.1f} s") from None
        except ValueError:
            raise BootstrapError(f"{shown!r} is not a valid address") from None
        except requests.RequestException as error:
            closed = isinstance(_innermost(error), ConnectionRefusedError) and not at_daemon
            text = f"cannot reach {shown.rstrip(',')}: {root_cause(error)}"
            raise Unavailable(text, cause="closed" if closed else "") from None
        offered = response.headers.get(schema.CHALLENGE_HEADER)
        return _Reply(response.status_code, bytes(content), offered)

    def _require_allowed(self, url: str) -> None:
        """It parses the URL as `requests` will, so that no spelling can hide another host."""
        host = bare_host(parse_url(url).host or "")
        if not self._settings.allows_prefill(host):
            raise BootstrapError(f"{host!r} is not in SGL_DISAGG_PREFILL_HOSTS", cause="forbidden")


def _at_own_address(url: str, challenge: str) -> str:
    """A host that passes on a real service's challenge is bypassed, and never sees the proof."""
    if not (parts := _CHALLENGE.fullmatch(challenge)):
        raise BootstrapError(
            f"{url} is not a {BACKEND_NAME} bootstrap service: its challenge is malformed"
        )
    return f"http://{parts['address']}{parse_url(url).path}"


def _other_version(theirs: int) -> BootstrapError:
    return BootstrapError(
        f"the protocol version differs: prefill has {theirs}, decode has {PROTOCOL_VERSION}",
        cause="version",
    )


def _innermost(error: BaseException) -> BaseException:
    while (inner := error.__cause__ or error.__context__) is not None:
        error = inner
    return error


def root_cause(error: BaseException) -> str:
    error = _innermost(error)
    return getattr(error, "strerror", None) or str(error)


def _detail(reply: _Reply) -> str:
    if reply.status == 200:
        return ""
    try:
        return f": {msgspec.json.decode(reply.content, type=schema.Problem).detail[:500]}"
    except (msgspec.MsgspecError, UnicodeError):
        return ""
