"""GSM8K-style scoring: an answer is right if its final number is."""

import re
from decimal import Decimal

# A minus straight after a digit is a subtraction or a range, not a sign.
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|(?<![\w.])\.\d+)")


def final_number(text: str) -> Decimal | None:
    """The number after the first `####`, or else the last number in the text."""
    _, _, marked = text.partition("####")
    found = _NUMBER.findall(marked)[:1] or _NUMBER.findall(text)[-1:]
    return Decimal(found[0].replace(",", "").replace("$", "")) if found else None
