"""The Mamba pool that SGLang really allocates on decode, against sizes worked out by hand."""

import re

import pytest

from sgl_disagg_ext.decode.sizing import size_mamba_pool
from sgl_disagg_ext.tools.launch.service import LaunchError
from sgl_disagg_ext.tools.planning.pools import slots_per_request
from tests.e2e.harness import drafts

CACHE = ["--disaggregation-decode-enable-radix-cache"]
MODES = {
    "no_cache": ([], {"radix_cache": False, "extra_buffer": False}),
    "mtp": (drafts.MTP_FLAGS, {"radix_cache": False, "extra_buffer": False}),
    "cache": (
        [*CACHE, "--mamba-radix-cache-strategy", "no_buffer", "--disable-overlap-schedule"],
        {"radix_cache": True, "extra_buffer": False},
    ),
    "extra_buffer": (
        [*CACHE, "--mamba-radix-cache-strategy", "extra_buffer"],
        {"radix_cache": True, "extra_buffer": True},
    ),
    "extra_buffer_no_overlap": (
        [*CACHE, "--mamba-radix-cache-strategy", "extra_buffer", "--disable-overlap-schedule"],
        {"radix_cache": True, "extra_buffer": True, "overlap": False},
    ),
}
EXTRA_SLOTS = 2


def case(*values, matrix=False):
    return pytest.param(*values, marks=[pytest.mark.matrix] if matrix else [])


@pytest.mark.parametrize(
    ("mode", "cap", "max_running", "per_request", "slots", "running", "in_transfer"),
    [
        case("no_cache", 5, 4, 1, 5, 4, 1),
        case("no_cache", 3, 16, 1, 3, 3, 0, matrix=True),
        case("no_cache", 100, 4, 1, 6, 4, 2, matrix=True),
        case("mtp", 5, 8, 1, 5, 5, 0),
        case("cache", 14, 8, 3, 14, 4, 0, matrix=True),
        case("cache", 40, 4, 3, 40, 4, 2, matrix=True),
        case("extra_buffer", 27, 4, 5, 27, 4, 1),
        case("extra_buffer", 5, 4, 5, 5, 1, 0, matrix=True),
        case("extra_buffer_no_overlap", 15, 4, 4, 15, 3, 0, matrix=True),
    ],
)
def test_the_cap_holds(
    cluster, models, mode, cap, max_running, per_request, slots, running, in_transfer
):
    flags, features = MODES[mode]
    limits = ["--max-mamba-cache-size", cap, "--max-running-requests", max_running]
    limits += ["--disaggregation-decode-extra-slots", EXTRA_SLOTS]
    decode = cluster.start(models("qwen3_5", mtp=True), "decode", flags=[*flags, *limits]).wait()

    sizes = size_mamba_pool(
        cap=cap,
        affordable=None,
        max_running=max_running,
        extra_slots=EXTRA_SLOTS,
        per_request=slots_per_request(**{"overlap": True} | features),
        radix_cache=features["radix_cache"],
    )

    assert (sizes.slots, sizes.running, sizes.in_transfer) == (slots, running, in_transfer)
    # SGLang's own line, written by the pool as it allocates.
    assert re.findall(r"Mamba Cache is allocated. max_mamba_cache_size: (\d+)", decode.log()) == [
        str(slots)
    ]
    line = f"{slots} slots at {per_request} a request, {running} running, {in_transfer} in transfer"
    assert line in decode.log()
    (scheduler,) = decode.get("/server_info").json()["internal_states"]
    assert scheduler["effective_max_running_requests_per_dp"] == running


def test_a_cap_too_small_for_one_request_stops_start_up(cluster, models):
    flags = [*MODES["extra_buffer"][0], "--max-mamba-cache-size", 4]
    decode = cluster.start(models("qwen3_5", mtp=True), "decode", flags=flags)

    with pytest.raises(LaunchError):
        decode.wait()

    assert "leaves 4 Mamba slots, and one request needs 5. Raise it to 5" in decode.log()
