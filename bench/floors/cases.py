"""What is measured on a fast wire."""

from bench.rig.shapes import DENSE, HYBRID, MLA
from bench.transfer.cells import DEPLOYED, Series

SHORT, MEDIUM, LONG = 128, 2048, 16384

CASES = (
    *(Series(shape, 1, 1, 64, True, (SHORT, MEDIUM, LONG)) for shape in (DENSE, MLA, HYBRID)),
    Series(DENSE, 1, 1, 1, True, (MEDIUM, LONG)),
    Series(DENSE, 1, 4, 1, True, (MEDIUM, LONG)),
    Series(DENSE, 4, 1, 64, True, (MEDIUM, LONG)),
    Series(HYBRID, 1, 4, 64, True, (MEDIUM, LONG)),
    Series(HYBRID, 4, 1, 64, True, (MEDIUM, LONG)),
    Series(HYBRID, 2, 4, 64, True, (MEDIUM, LONG)),
    *DEPLOYED,
)
