"""`python -m tests.protocol.simulation FIRST STOP` runs those seeds, and prints each that fails.

With `--layerwise` after them, prefill sends layer by layer. Every third fleet has reuse.
"""

import gc
import logging
import sys

import msgspec

from sgl_disagg_ext.layout import pairing, plan
from sgl_disagg_ext.protocol import links
from tests.protocol.simulation.checks import Violation
from tests.protocol.simulation.schedule import run_schedule

_REPORT_EVERY = 10_000


def remember_plans():
    """A plan follows from its two shards alone, and making them anew takes a tenth of the time."""
    plans = {}

    def remembered(*shards):
        if (key := msgspec.msgpack.encode(shards)) not in plans:
            plans[key] = plan.make_plan(*shards)
        return plans[key]

    pairing.make_plan = links.make_plan = remembered


def main(first, stop, layerwise):
    logging.disable(logging.WARNING)
    remember_plans()
    gc.set_threshold(50_000, 50, 100)
    failures = 0
    for seed in range(first, stop):
        try:
            run_schedule(seed, layerwise)
        except Violation as violation:
            failures += 1
            print(f"seed {seed}: {violation}", flush=True)
        if (seed + 1) % _REPORT_EVERY == 0 or seed + 1 == stop:
            print(f"seeds {first} to {seed}: {failures} failed", flush=True)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:3]), sys.argv[3:] == ["--layerwise"]))
