"""The bootstrap service's routes. The embedded service and the daemon are the same app."""

import logging
import time
from collections import Counter
from typing import Any, TypeVar, cast

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect

from sgl_disagg_ext import BACKEND_NAME, __version__
from sgl_disagg_ext.bootstrap import relay, schema
from sgl_disagg_ext.bootstrap.guard import TokenGuard, problem
from sgl_disagg_ext.bootstrap.metrics import render_metrics
from sgl_disagg_ext.bootstrap.openapi import Operations
from sgl_disagg_ext.bootstrap.registry import Refusal, Registry
from sgl_disagg_ext.proofs import owns
from sgl_disagg_ext.protocol.doors import DoorLog, DoorReport, Question, Verdicts
from sgl_disagg_ext.protocol.messages import MAX_RECOMPUTE_BYTES
from sgl_disagg_ext.protocol.topology import Identifier, Identity, Registration, Topology

logger = logging.getLogger(__name__)

T = TypeVar("T")


def create_app(
    registry: Registry,
    token: str | None = None,
    identity: Identity | None = None,
    doors: DoorLog | None = None,
) -> FastAPI:
    """With `identity` the service speaks for that prefill server; without, it is a daemon."""
    app = FastAPI(title="sgl-disagg bootstrap", version=__version__, docs_url=None, redoc_url=None)
    app.add_middleware(TokenGuard, token=token)
    route = Operations(app, secured=token is not None).route
    started = time.monotonic()
    served: Counter[str] = Counter()
    app.state.pending_bytes, door_log = 0, doors or DoorLog()

    def owned(request: Request, instance: str) -> str:
        """A prefill's own service has nothing to do with any other instance."""
        is_served = identity is None or identity.instance == instance
        if not (is_served and owns(request.headers.get(schema.KEY_HEADER, ""), instance)):
            raise Refusal(403, f"only the ranks of instance {instance} can do that, on its service")
        return instance

    def own_key(request: Request) -> str:
        if identity is None:
            raise Refusal(403, "a bootstrap daemon has no model")
        owned(request, identity.instance)
        return request.headers[schema.KEY_HEADER]

    @app.exception_handler(Refusal)
    async def refuse(_: Request, refusal: Refusal) -> Response:
        return problem(refusal.status, str(refusal))

    @route("GET", "/health")
    async def health(_: Request) -> Response:
        """The process is up."""
        return Response("OK", media_type="text/plain")

    @route("GET", "/health/ready", errors=(503,))
    async def ready(_: Request) -> Response:
        """A daemon has had time to hear from every live rank; a prefill's topology is whole."""
        if identity is None:
            is_ready = time.monotonic() - started > schema.RENEW_SECONDS
        else:
            is_ready = identity.uses_daemon or any(i.whole for i in registry.status())
        return Response("OK", media_type="text/plain") if is_ready else problem(503, "not ready")

    @route("GET", "/v1/identity", reply=Identity, errors=(404,))
    async def get_identity(_: Request) -> Response:
        """Which prefill instance this port belongs to."""
        if identity is None:
            raise Refusal(404, "this is a bootstrap daemon, not a prefill server's bootstrap port")
        return _json(identity)

    @route("GET", "/v1/instances", reply=list[schema.InstanceStatus])
    async def list_instances(_: Request) -> Response:
        """Every instance, with its live, stale and missing ranks."""
        return _json(registry.status())

    @route("GET", "/v1/instances/{instance}", reply=Topology, errors=(404, 409, 422))
    async def get_topology(request: Request) -> Response:
        """An instance's layouts, and each DP rank of which all the ranks hold a lease."""
        served["lookup"] += 1
        return Response(
            registry.encoded_topology(_identifier(request, "instance")),
            media_type="application/json",
        )

    @route(
        "PUT", "/v1/instances/{instance}/ranks", Registration, schema.Lease, (403, 404, 409, 429)
    )
    async def register(request: Request) -> Response:
        """Register a rank and start its lease."""
        served["register"] += 1
        instance = owned(request, _identifier(request, "instance"))
        registry.register(instance, await _body(request, Registration))
        return _json(schema.Lease(schema.LEASE_SECONDS))

    @route("POST", "/v1/instances/{instance}/renewals", schema.Renewal, schema.Lease, (403, 404))
    async def renew(request: Request) -> Response:
        """Renew a rank's lease. After a 404 the rank registers again."""
        served["renew"] += 1
        instance = owned(request, _identifier(request, "instance"))
        registry.renew(instance, await _body(request, schema.Renewal))
        return _json(schema.Lease(schema.LEASE_SECONDS))

    @route("POST", "/register_dp_rank", schema.DpRankClaim, errors=(403,))
    async def register_dp_rank(request: Request) -> Response:
        """Record which DP rank took a room."""
        served["register_dp_rank"] += 1
        if identity is not None:
            owned(request, identity.instance)
        claim = await _body(request, schema.DpRankClaim)
        registry.claim_room(claim.bootstrap_room, claim.dp_rank)
        return Response("OK", media_type="text/plain")

    @route("POST", "/query_dp_ranks", schema.DpRankQuery, dict[str, int])
    async def query_dp_ranks(request: Request) -> Response:
        """The DP ranks of those of the rooms that have been taken."""
        served["query_dp_ranks"] += 1
        return _json(registry.dp_ranks((await _body(request, schema.DpRankQuery)).bootstrap_rooms))

    @route("POST", "/v1/doors/reports", DoorReport, errors=(403,))
    async def report_door(request: Request) -> Response:
        """Record which requests are inside a server's door, and which it has turned down."""
        report = await _body(request, DoorReport)
        if report.role == "prefill" and identity is not None:
            owned(request, identity.instance)
        door_log.note(report, time.monotonic())
        return Response("OK", media_type="text/plain")

    @route("POST", "/v1/doors/questions", Question, Verdicts)
    async def ask_doors(request: Request) -> Response:
        """Which of these requests will never get their other half, and why."""
        question = await _body(request, cast(Any, Question))
        return _json(door_log.judge(question, time.monotonic()))

    @route("PUT", "/v1/recomputes/{name}", dict[str, Any], errors=(403, 429, 503))
    async def recompute(request: Request) -> Response:
        """Have this prefill run a request that a linked decode has retracted."""
        key, name = own_key(request), _identifier(request, "name")
        await relay.pass_on(key, name, await _bytes(request, MAX_RECOMPUTE_BYTES))
        return Response("OK", media_type="text/plain")

    @route("DELETE", "/v1/recomputes/{name}", errors=(403, 422, 503))
    async def withdraw_recompute(request: Request) -> Response:
        """Drop such a request, unless the scheduler has it already."""
        await relay.pass_on(own_key(request), _identifier(request, "name"), b"")
        return Response("OK", media_type="text/plain")

    @route("GET", "/metrics")
    async def metrics(_: Request) -> Response:
        """Prometheus metrics."""
        return Response(render_metrics(registry, served), media_type="text/plain; version=0.0.4")

    @app.get("/route", include_in_schema=False)
    async def built_in_route() -> Response:
        detail = (
            f"the transfer backend differs: prefill has {BACKEND_NAME}, decode has a built-in one. "
            f"Pass --disaggregation-transfer-backend {BACKEND_NAME} to both."
        )
        logger.warning("Refused a decode server: %s", detail)
        raise Refusal(409, detail)

    return app


def _json(value: Any) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")


def _identifier(request: Request, name: str) -> str:
    try:
        return str(msgspec.convert(request.path_params[name], Identifier))
    except msgspec.ValidationError:
        raise Refusal(422, f"the {name} must be 1 to 64 letters, digits, - and _") from None


async def _body(request: Request, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(await _bytes(request, schema.MAX_BODY_BYTES), type=kind)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise Refusal(422, str(error)) from None


async def _bytes(request: Request, limit: int) -> bytes:
    body, state = bytearray(), request.app.state
    try:
        async for block in request.stream():
            body += block
            state.pending_bytes += len(block)
            if len(body) > limit:
                raise Refusal(413, f"a body may have {limit} bytes")
            if state.pending_bytes > schema.MAX_PENDING_BYTES:
                raise Refusal(503, f"{schema.MAX_PENDING_BYTES} bytes are already being read")
        return bytes(body)
    except ClientDisconnect:
        raise Refusal(422, "the caller hung up") from None
    finally:
        state.pending_bytes -= len(body)
