"""Lets one of SGLang's modules see another version of something that it has imported."""

from typing import Any


class Pretending:
    """An object with some of its members replaced."""

    def __init__(self, real: Any, **members: Any) -> None:
        vars(self).update(members, _real=real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)
