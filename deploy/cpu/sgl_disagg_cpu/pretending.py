"""Lets one of SGLang's modules see another version of something that it has imported."""

from typing import Any


class Pretending:
    """An object with some of its members replaced."""

    def __init__(self, real: Any, **members: Any) -> None:
        vars(self).update(members, _real=real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def unpinned(make: Any) -> Any:
    """One of torch's functions that make a tensor, with `pin_memory` ignored."""
    return lambda *args, pin_memory=False, **named: make(*args, **named)
