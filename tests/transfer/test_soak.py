import pytest

from bench.soak import problems, soak


@pytest.mark.slow
@pytest.mark.parametrize("path", ["packed", "direct"])
def test_a_short_soak_is_clean(path):
    result = soak(500, 64, 0.2, path)

    assert problems(result, 500) == []
    assert all(counts["aborted"] and counts["done"] for counts in result["counts"].values())
    assert problems(result, 501)
