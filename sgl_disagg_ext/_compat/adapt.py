"""Ways to give today's classes and functions a released shape."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def alias(name: str) -> property:
    """An attribute that is now called `name`."""
    return property(lambda own: getattr(own, name), lambda own, value: setattr(own, name, value))


def flag(*states: str) -> property:
    """A boolean that is now true in `states`. Setting it moves to the first of them, or back."""

    def assign(own: Any, value: bool) -> None:
        if value != (own.state in states):
            own.state = states[0] if value else type(own).state

    return property(lambda own: own.state in states, assign)


def also_taking(live: Callable[..., Any], released: str, **renamed: str) -> Any:
    """`live`, taking the `released` parameters too. One that it lacks is set as an attribute."""
    names, today = released.split(), inspect.signature(live).parameters
    changed = set(names) - set(today)
    shared = next((i for i, n in enumerate(names) if renamed.get(n, n) not in today), len(names))

    @functools.wraps(live)
    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) <= shared and changed.isdisjoint(kwargs):
            return live(*args, **kwargs)
        given = dict(zip(names[: len(args)], args, strict=True), **kwargs)
        flags = {name: given.pop(name) for name in names if name in given.keys() & changed}
        given |= {renamed[name]: flags.pop(name) for name in renamed.keys() & flags.keys()}
        result = live(**given)
        for name, value in flags.items():
            setattr(given["self"], name, value)
        return result

    # A renamed parameter keeps its default, and one that the function lacks was a flag.
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    flagged = inspect.Parameter("flag", kind, default=False)
    shown = [today.get(renamed.get(n, n), flagged).replace(name=n, kind=kind) for n in names]
    newer = [each for name, each in today.items() if name not in {*names, *renamed.values()}]
    call.__signature__ = inspect.Signature(shown + newer)  # type: ignore[attr-defined]
    return call
