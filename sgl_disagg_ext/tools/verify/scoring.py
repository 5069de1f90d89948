"""GSM8K-style scoring: an answer is right if its final number is."""

import re
from decimal import Decimal

# Other ways to write a minus, a decimal point, the mark between thousands, and a fraction.
_RESPELLINGS = (
    (re.compile("[\u2010-\u2013\u2212\ufe63\uff0d]"), "-"),
    (re.compile("\uff0e"), "."),
    (re.compile(r"(?<=\d)(?:[\u00a0\u2009\u202f]|\{,\}|,\\!|\\,)(?=\d{3})"), ","),
    (re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}"), r"\1/\2"),
)
_NUMBER = re.compile(
    r"""
    (?P<minus> (?<![\w)]) - \\?[$€£¥]? )?  # Straight after a digit, it is a subtraction or a range.
    (?P<digits> \d+ (?:,\d{3}(?!\d))* (?:\.\d+)? | (?<![\w.])\.\d+ )
    (?: (?: [eE] | [ ]?(?:[×x*]|\\times|\\cdot)[ ]?10\^\{? ) (?P<exponent> [-+]?\d+ )
      | / (?P<divisor> \d+ (?:,\d{3}(?!\d))* (?:\.\d+)? )
    )?
    """,
    re.VERBOSE,
)


def final_number(text: str) -> Decimal | None:
    """The number after the first `####`, or else the last number in the text."""
    for spelling, plain in _RESPELLINGS:
        text = spelling.sub(plain, text)
    _, _, marked = text.partition("####")
    found = _NUMBER.findall(marked)[:1] or _NUMBER.findall(text)[-1:]
    if not found:
        return None
    minus, digits, exponent, divisor = (part.replace(",", "") for part in found[0])
    try:
        number = Decimal(f"{minus[:1]}{digits}e{exponent or 0}")
        return number / Decimal(divisor) if divisor else number
    except ArithmeticError:
        return None
