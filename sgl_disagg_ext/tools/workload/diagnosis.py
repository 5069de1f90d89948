"""Works out which side is stuck from what the client and the servers see. No I/O."""

import msgspec

from sgl_disagg_ext.tools.workload.probe import ServerReport


class Tally(msgspec.Struct):
    """Where every request is at one moment. The four counts sum to the number planned."""

    finished: int
    streaming: int
    waiting: int
    unsent: int

    def __str__(self) -> str:
        return (
            f"{self.finished} finished, {self.streaming} streaming, "
            f"{self.waiting} waiting, {self.unsent} unsent"
        )


class Diagnosis(msgspec.Struct):
    side: str
    """prefill, decode, "prefill and decode", transfer, router, server or unknown."""
    reason: str
    requests: Tally
    servers: list[ServerReport]


def find_dead_side(requests: Tally, servers: list[ServerReport]) -> Diagnosis | None:
    # A scheduler may be stuck only because it waits for a silent peer, so silence comes first.
    for state, symptom in (
        ("no_answer", "no answer from"),
        ("scheduler_stuck", "a stuck scheduler at"),
    ):
        if dead := [server for server in servers if server.state == state]:
            side = " and ".join(dict.fromkeys(server.role for server in dead))
            urls = ", ".join(server.url for server in dead)
            return Diagnosis(side, f"{symptom} {urls}", requests, servers)
    return None


def diagnose_stall(requests: Tally, servers: list[ServerReport]) -> Diagnosis:
    return find_dead_side(requests, servers) or Diagnosis(
        *_read_queues(requests, servers), requests, servers
    )


def _read_queues(requests: Tally, servers: list[ServerReport]) -> tuple[str, str]:
    """Blames the last stage that holds requests: the ones before it are only backed up."""

    def held(role: str, *queues: str) -> int:
        own = [server for server in servers if server.role == role]
        return sum(server.queues.get(queue, 0) for server in own for queue in queues)

    reporting = {server.role for server in servers if server.state == "answers"}
    if count := held("server", "running", "waiting"):
        return "server", f"it holds {count} requests and produces no tokens"
    if count := held("decode", "running", "waiting"):
        return "decode", f"{count} requests have their KV cache and get no tokens"
    if count := held("prefill", "transfer"):
        return "transfer", f"prefill has computed {count} requests and cannot finish sending them"
    if count := held("prefill", "running", "waiting"):
        return "prefill", f"{count} requests are ready on prefill and are not computed"
    if count := held("decode", "retracted"):
        return "decode", f"{count} retracted requests do not fit back into its pool"
    if not reporting >= {"prefill", "decode"}:
        advice = "name the servers with --prefill and --decode to see their queues"
        if requests.streaming:
            return "decode", f"{requests.streaming} replies stopped part-way; {advice}"
        return "unknown", f"no request gets its first token; {advice}"
    if count := held("decode", "transfer"):
        if held("prefill", "bootstrap"):
            return "transfer", f"decode has room for {count} requests, and prefill has not heard"
        return "prefill", f"decode waits for {count} requests that prefill does not hold"
    if count := held("decode", "prealloc"):
        return "decode", (
            f"{count} requests are not admitted: its pool is full, "
            "or it cannot reach prefill's bootstrap port"
        )
    if count := held("prefill", "bootstrap"):
        return "decode", f"prefill waits with {count} requests that decode does not hold"
    return "router", "both sides are idle, so the requests are held in front of them, or were lost"
