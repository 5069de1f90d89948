"""A program that matches names against patterns, and is killed if that takes too much.

Nothing else bounds both the compiling and the matching of Python's expressions. It imports only
the standard library, so that it starts quickly.
"""

import contextlib
import fnmatch
import json
import re
import resource
import sys

CPU_SECONDS = 2
MEMORY_BYTES = 512 << 20


def matches(
    globs: list[str], expressions: list[str], names: list[str], roots: list[str]
) -> list[str]:
    """A glob must match a whole name between dots, and an expression its start after any root."""
    any_glob = re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)")
    compiled = [re.compile(expression) for expression in expressions]
    return [
        name
        for name in names
        if any_glob.match(f".{name}.")
        or any(each.match(root + name) for each in compiled for root in roots)
    ]


def main() -> None:
    limits = {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_CPU: CPU_SECONDS,
        resource.RLIMIT_AS: MEMORY_BYTES,
    }
    for kind, limit in limits.items():
        with contextlib.suppress(ValueError):  # A lower limit is already in force.
            resource.setrlimit(kind, (limit, limit))
    lists, names, roots = json.load(sys.stdin)
    try:
        json.dump([matches(globs, written, names, roots) for globs, written in lists], sys.stdout)
    except (re.error, RecursionError, OverflowError, ValueError) as error:
        json.dump(str(error), sys.stdout)


if __name__ == "__main__":
    main()
