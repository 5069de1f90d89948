"""What `sgl-disagg drain` and a server say to each other."""

from typing import Literal

from msgspec import Struct

DRAIN_PATH = "/sgl_disagg/drain"
# It answers at once, so a router can ask every second. SGLang asks no key under `/health`.
ROUTING_HEALTH_PATH = "/health/routing"
# A Dynamo worker has our routes under this path of its system port.
DYNAMO_PREFIX = "/engine"

# A server that is leaving fails its health checks, but still takes requests. A closed one refuses
# them too.
State = Literal["serving", "leaving", "closed"]


class DrainOrder(Struct, forbid_unknown_fields=True):
    state: State | None = None


class DrainStatus(Struct):
    state: State
    # With several tokenizer workers, only those of the one that answers.
    requests: int
