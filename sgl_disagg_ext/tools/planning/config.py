"""A model's config.json, read field by field so that every complaint names its field."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.layout.geometry import MAX_LAYERS

MAX_CONFIG_BYTES = 16 << 20
MAX_HEADS = 4096
MAX_HEAD_DIM = 2048
_MAX_NUMBER = 1 << 30
# A list of real modules' names reaches the limit of bytes first.
_MAX_NAMES = 400_000
_PLURALS: dict[type, str] = {str: "strings", dict: "objects"}


class ModelError(DisaggError):
    """A model that cannot be found, read or planned."""


@dataclass(frozen=True)
class Config:
    origin: str
    values: Mapping[str, Any]

    @classmethod
    def parse(cls, origin: str, text: str) -> "Config":
        try:
            # Not msgspec: Mamba configs hold a bare Infinity. DOS tools end a file with Ctrl-Z.
            values = json.loads(text.rstrip().rstrip("\x1a"))
        except json.JSONDecodeError as error:
            raise ModelError(f"{origin}:{error.lineno}: not valid JSON: {error.msg}") from None
        except (RecursionError, ValueError):
            raise ModelError(f"{origin}: nested too deeply, or a number is too long") from None
        if not isinstance(values, dict):
            raise ModelError(f"{origin}: not a model's config, which is one JSON object")
        return cls(origin, values)

    def error(self, problem: str) -> ModelError:
        return ModelError(f"{self.origin}: {problem}")

    def has(self, name: str) -> bool:
        return self.values.get(name) is not None

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        return replace(self, values={**defaults, **self.values})

    def section(self, name: str) -> "Config":
        """A nested object; an empty one if it is absent."""
        values = self.values.get(name) or {}
        if not isinstance(values, dict):
            raise self._invalid(name, "an object")
        return Config(f"{self.origin}, in {name}", values)

    def number(self, *names: str, default: int | None = None, most: int = _MAX_NUMBER) -> int:
        """The first of `names` that is set. Zero is allowed only if it is the default."""
        name = next(filter(self.has, names), None)
        if name is None:
            if default is None:
                raise self.error(f"{names[0]} is missing")
            return default
        value, least = self.values[name], 0 if default == 0 else 1
        if type(value) not in (int, float) or not least <= value <= most or value % 1:
            raise self._invalid(name, f"a whole number from {least} to {most:,}")
        return int(value)

    def word(self, *names: str) -> str | None:
        name = next(filter(self.has, names), None)
        if name is not None and not isinstance(self.values[name], str):
            raise self._invalid(name, "a string")
        return None if name is None else str(self.values[name])

    def items(self, name: str, kind: type) -> list[Any]:
        """A list of `kind`; an empty one if it is absent."""
        values = self.values.get(name) or []
        if not isinstance(values, list) or any(type(value) is not kind for value in values):
            raise self._invalid(name, f"a list of {_PLURALS.get(kind, 'whole numbers')}")
        if len(values) > MAX_LAYERS:
            raise self.error(f"{name} has more than the limit of {MAX_LAYERS} entries")
        return values

    def names(self, name: str) -> list[str]:
        """A long list of strings, such as a checkpoint's modules."""
        values = self.values.get(name) or []
        if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
            raise self._invalid(name, "a list of strings")
        if len(values) > _MAX_NAMES:
            raise self.error(f"{name} has more than the limit of {_MAX_NAMES:,} entries")
        return values

    def _invalid(self, name: str, expected: str) -> ModelError:
        return self.error(f"{name} must be {expected}, not {self.values[name]!r:.60}")
