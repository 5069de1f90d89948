"""Groups failures by cause."""

import re
from collections import Counter
from collections.abc import Iterable

# Request ids, rooms and addresses make each message of one fault unique.
_IDENTIFIER = re.compile(r"\b(0x[0-9a-f]+|[0-9a-f]{32}|\d{10,})\b")


def count_causes(causes: Iterable[str | None]) -> dict[str, int]:
    """The most frequent first."""
    return dict(Counter(_IDENTIFIER.sub("…", cause) for cause in causes if cause).most_common())
