"""What is measured, and with which settings."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from bench.rig import deployed, layouts
from bench.rig.driver import PER_LAYER, Contender
from bench.rig.shapes import DENSE, HYBRID, MLA, Shape
from sgl_disagg_ext.errors import DisaggError

OURS = Contender("ours")
CHECKSUM = Contender("ours with checksums", checksum=True)
MAPPED = Contender("ours, mapped", env={"SGL_DISAGG_TRANSPORT": "mapped"})

GRID_TOKENS = (128, 512, 2048, 8192, 32768)
# The built-in backend needs a descriptor for each token of each layer in these two cases.
SLICING_TOKENS = 512
SCATTERED_TOKENS = 2048


@dataclass(frozen=True)
class Series:
    """Request sizes that take turns within each round, on the same processes."""

    shape: Shape
    prefill_tp: int
    decode_tp: int
    page_size: int
    shuffled: bool
    tokens: tuple[int, ...]
    busy_loop: bool = False

    @property
    def name(self) -> str:
        order = "shuffled" if self.shuffled else "in order"
        pairing = f"P{self.prefill_tp}→D{self.decode_tp}"
        return f"{self.shape.name} {pairing} page {self.page_size} {order}"

    @property
    def built_in_cap(self) -> int | None:
        # Prefill's CP ranks hold whole rows, so nothing is sliced for them.
        if self.prefill_tp != self.decode_tp and not self.shape.prefill_flags:
            return SLICING_TOKENS
        return SCATTERED_TOKENS if self.shuffled and self.page_size == 1 else None

    def built_in_tokens(self, tokens: int) -> int:
        return min(tokens, self.built_in_cap or tokens)

    def built_in_settings(self) -> list[Contender]:
        """The fastest of these is the contender. Its defaults overflow Mooncake's TCP queue."""
        env = {
            "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
            "MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER": "65535",
            "MC_TCP_ADMISSION_TIMEOUT_MS": "600000",
        }
        if self.built_in_cap:
            env["SGLANG_MOONCAKE_MAX_TRANSFER_BATCH_INDICES"] = "256"
        lanes = {f"{n} lanes": {"MC_TCP_LANES_PER_PEER": str(n)} for n in (1, 4, 16)}
        tunings = lanes | {"per layer": PER_LAYER}
        return [Contender(f"built-in, {name}", "mooncake", env | x) for name, x in tunings.items()]


def matching(cases: Sequence[Series], only: str) -> list[Series]:
    """Those with all the words of `only` in their name, where a dash may stand for the arrow."""
    words = set(only.replace("-", "→").split())
    if chosen := [case for case in cases if words <= set(case.name.split())]:
        return chosen
    raise DisaggError(f"No case matches {only!r}. One is named {cases[0].name!r}.")


DEFAULT = (
    Series(DENSE, 1, 4, 1, True, (512, 2048, 20480)),
    Series(DENSE, 4, 1, 64, True, (2048,)),
    Series(HYBRID, 4, 1, 64, True, (2048,)),
    Series(HYBRID, 2, 4, 64, True, (2048,)),
    Series(DENSE, 1, 1, 1, True, (2048,)),
    Series(DENSE, 1, 1, 64, False, (128, 2048), busy_loop=True),
    Series(DENSE, 1, 1, 64, True, (128, 2048), busy_loop=True),
    Series(MLA, 1, 1, 64, False, (128, 2048)),
    Series(MLA, 1, 1, 64, True, (128, 2048)),
)

DEPLOYED = tuple(
    Series(shape, 1, 1, page_size, shuffled, (deployed.SHORT_PROMPT, deployed.LONG_PROMPT))
    for shape, page_size in deployed.PAGED
    for shuffled in (False, True)
)

# P and D count all of a server's ranks.
RARER_LAYOUTS = (
    Series(layouts.DEEPSEEK_V4, 1, 1, 256, True, (2048,)),
    Series(layouts.MINIMAX_M3, 1, 1, 128, True, (2048,)),
    Series(layouts.INKLING, 1, 1, 64, True, (2048,)),
    Series(layouts.NVFP4, 1, 1, 64, True, (2048,)),
    Series(layouts.REPLAY_SSM, 1, 1, 64, True, (2048,)),
    Series(layouts.PREFILL_CP, 2, 1, 64, True, (2048,)),
    Series(layouts.LAYER_SPLIT, 2, 1, 64, True, (2048,)),
    Series(layouts.SHARDED, 2, 2, 64, True, (2048,)),
    Series(layouts.DCP, 1, 2, 64, True, (2048,)),
)

_PAIRINGS = (
    (DENSE, 1, 1),
    (MLA, 1, 1),
    (DENSE, 1, 4),
    (DENSE, 4, 1),
    (HYBRID, 4, 1),
    (HYBRID, 2, 4),
)
GRID = tuple(
    Series(*pairing, page_size, shuffled, GRID_TOKENS)
    for pairing, page_size, shuffled in itertools.product(_PAIRINGS, (1, 64), (False, True))
)
