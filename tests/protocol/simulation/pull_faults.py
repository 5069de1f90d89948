"""The faults of a fleet with reuse, and those of them that are aimed at a pull under way."""

from tests.protocol.simulation.world import of_pulls


def _named(chances):
    return {of_pulls(name): chance for name, chance in chances.items()}


HARMLESS_TO_PULLS = _named({"hasty scheduler": 0.15})
# With only these, every request must still succeed.
ONLY_PULLS = _named(
    {
        "failed approach": 0.1,
        "slow write": 0.15,
        "failed write": 0.2,
        "failed probe": 0.15,
        "misplaced probe": 0.1,
        "failed disconnect": 0.3,
        "corruption": 0.15,
        "lie": 0.05,
        "cut": 0.6,
        "recall": 0.6,
        "other weights": 0.3,
        "another salt": 0.3,
        "misstated loan": 0.3,
    }
)
# These fail requests too.
IN_MID_PULL = _named(
    {
        "forward cut": 0.4,
        "prefill abort": 0.5,
        "decode abort": 0.5,
        "prefill restart": 0.3,
        "decode restart": 0.4,
        "prefill shutdown": 0.3,
        "decode shutdown": 0.3,
        "freeze and resume": 0.6,
        "freeze and die": 0.4,
    }
)


def aim_at(pulling, prefill, decode, decode_job):
    """A fault strikes, and is counted, only if the pull is still under way when its time comes."""
    world = prefill.world

    def cut(role):
        dialed = (x for x in world.connections if x.ends[0].rank.server.role == role)
        if own := [x for x in dialed if any(end.rank in pulling.pulls for end in x.ends)]:
            world.rng.choice(own).cut()

    def strike(fault, action):
        if pulling.is_under_way and world.strikes(fault):
            action()

    actions = {
        "cut": lambda: cut("prefill"),
        "recall": decode_job.loan.recall,
        "forward cut": lambda: cut("decode"),
        "prefill abort": lambda: prefill.abort(pulling.job),
        "decode abort": lambda: decode.abort(decode_job),
        "prefill restart": prefill.restart,
        "decode restart": decode.restart,
        "prefill shutdown": prefill.shut_down,
        "decode shutdown": decode.shut_down,
        "freeze and resume": lambda: decode.freeze(dies=False),
        "freeze and die": lambda: decode.freeze(dies=True),
    }
    for fault, action in _named(actions).items():
        if fault in world.faults:
            world.at(world.now + world.rng.random() * 0.06, strike, fault, action)
