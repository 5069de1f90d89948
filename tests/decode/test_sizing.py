import itertools

import pytest

from sgl_disagg_ext.decode.sizing import size_mamba_pool
from sgl_disagg_ext.errors import ConfigError


def size(**given):
    defaults = {"cap": None, "affordable": None, "max_running": None, "extra_slots": 0}
    return size_mamba_pool(**defaults | {"per_request": 1, "radix_cache": False} | given)


def test_the_cap_is_kept_and_one_more_request_would_not_fit():
    grid = itertools.product(range(5, 60), (None, 1, 4, 32), (0, 2, 64), (1, 3, 4, 5))
    for cap, max_running, extra_slots, per_request in grid:
        sizes = size(
            cap=cap,
            max_running=max_running,
            extra_slots=extra_slots,
            per_request=per_request,
            radix_cache=per_request > 1,
        )

        admitted = sizes.running + sizes.in_transfer
        assert 1 <= sizes.running <= (max_running or cap)
        assert sizes.in_transfer <= extra_slots
        assert admitted * per_request <= sizes.slots <= cap
        all_fit = max_running is not None and admitted == max_running + extra_slots
        assert all_fit or (admitted + 1) * per_request > cap
        assert sizes.limited_by == (
            "--max-running-requests" if all_fit else "--max-mamba-cache-size"
        )


def test_without_a_cap_memory_sets_the_limit():
    sizes = size(affordable=20, extra_slots=4)

    assert (sizes.slots, sizes.running, sizes.in_transfer) == (20, 16, 4)
    assert sizes.limited_by == "--mamba-full-memory-ratio"


@pytest.mark.parametrize(
    ("given", "fix"),
    [({"cap": 2}, "Raise it to 3"), ({"affordable": 2}, "Raise --mem-fraction-static")],
)
def test_too_few_slots_for_one_request(given, fix):
    with pytest.raises(ConfigError, match=f"one request needs 3. {fix}.*radix cache off"):
        size(per_request=3, radix_cache=True, **given)
