"""The ranges of numbers in replies and results, within which no sum or product overflows."""

from typing import Annotated

from msgspec import Meta

MAX_COUNT = 2**62
# Wall-clock times fit too.
MAX_SECONDS = 1e12

Count = Annotated[int, Meta(ge=0, le=MAX_COUNT)]
Seconds = Annotated[float, Meta(ge=0, le=MAX_SECONDS)]
# The difference of two readings of a clock, which may have been set back between them.
Interval = Annotated[float, Meta(ge=-MAX_SECONDS, le=MAX_SECONDS)]
