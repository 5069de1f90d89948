"""The bootstrap app in this process, on a clock that the test sets."""

import itertools

import msgspec
from starlette.testclient import TestClient

from sgl_disagg_ext.bootstrap.app import create_app
from sgl_disagg_ext.bootstrap.registry import Registry
from sgl_disagg_ext.bootstrap.schema import KEY_HEADER
from sgl_disagg_ext.layout.geometry import Layout, Part, Position, Section, Stream
from sgl_disagg_ext.proofs import new_instance_id
from sgl_disagg_ext.protocol.frames import PROTOCOL_VERSION
from sgl_disagg_ext.protocol.topology import RankRecord, Registration, Serving

KEY = "the key of every server here"
# Each instance id is this, and then a name.
OWNED = new_instance_id(KEY)


def ranks(dp=1, pp=1, tp=1, epoch="first", host="10.0.0.1", dtype="bfloat16"):
    """A registration for each rank of one prefill server."""
    found = []
    for port, (d, p, t) in enumerate(itertools.product(range(dp), range(pp), range(tp)), 20000):
        kv = Stream("kv", 1, (Part("k", (p,), dtype, (Section(1, 256),)),))
        position = Position(dp_rank=d, pp_rank=p, tp_rank=t, dp_size=dp, pp_size=pp)
        rank = RankRecord(position, epoch, host, port)
        layout = Layout({}, tp, 1, (kv,))
        found.append(Registration(PROTOCOL_VERSION, rank, layout, Serving(model="tiny")))
    return found


class Service:
    def __init__(self, token=None, identity=None):
        self.now = 0.0
        self.registry = Registry(lambda: self.now)
        self.app = create_app(self.registry, token, identity)
        self.http = TestClient(self.app, headers={KEY_HEADER: KEY})

    def register(self, registration, instance="a"):
        body = msgspec.json.encode(registration)
        return self.http.put(f"/v1/instances/{OWNED}{instance}/ranks", content=body)

    def register_all(self, registrations, instance="a"):
        for registration in registrations:
            assert self.register(registration, instance).status_code == 200

    def renew(self, registration, instance="a"):
        rank = registration.rank
        body = msgspec.json.encode({"position": rank.position, "epoch": rank.epoch})
        return self.http.post(f"/v1/instances/{OWNED}{instance}/renewals", content=body)

    def topology(self, instance="a"):
        return self.http.get(f"/v1/instances/{OWNED}{instance}")

    def states(self):
        listed = self.http.get("/v1/instances").json()
        return {
            one["instance"].removeprefix(OWNED): [rank["state"] for rank in one["ranks"]]
            for one in listed
        }
