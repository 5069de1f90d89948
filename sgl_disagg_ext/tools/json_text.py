"""Writes JSON that a strict parser reads, whatever the locale made of a user's text."""

import json
import re

import msgspec

# Halves of surrogate pairs, but for those that stand for bytes.
_BROKEN_CHARACTER = re.compile("[\ud800-\udc7f\udd00-\udfff]")


def as_unicode(text: str) -> str:
    """An argument or a file's name holds bytes in place of the letters that the locale lacks."""
    return (
        _BROKEN_CHARACTER.sub("?", text).encode(errors="surrogateescape").decode(errors="replace")
    )


def encode_json(value: object) -> bytes:
    """NaN and the infinities become null."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        text = json.dumps(msgspec.to_builtins(value), ensure_ascii=False)
        return msgspec.json.encode(json.loads(as_unicode(text)))
