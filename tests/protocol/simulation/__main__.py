"""`python -m tests.protocol.simulation FIRST STOP` runs those seeds, and prints each that fails."""

import logging
import sys

from tests.protocol.simulation.checks import Violation
from tests.protocol.simulation.schedule import run_schedule

_REPORT_EVERY = 10_000


def main(first, stop):
    logging.disable(logging.WARNING)
    failures = 0
    for seed in range(first, stop):
        try:
            run_schedule(seed)
        except Violation as violation:
            failures += 1
            print(f"seed {seed}: {violation}", flush=True)
        if (seed + 1) % _REPORT_EVERY == 0 or seed + 1 == stop:
            print(f"seeds {first} to {seed}: {failures} failed", flush=True)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
