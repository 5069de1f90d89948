import pytest

from sgl_disagg_ext.tools.verify.answers import Answer, Choice
from sgl_disagg_ext.tools.verify.compare import compare, default_tolerance

CLEAR = {1: -0.1, 2: -2.5, 3: -9.0}
TIED = {1: -0.70, 2: -0.72, 3: -5.0}
FLAT = {1: -5.00, 2: -5.01, 3: -5.02}


def answer(*positions):
    return Answer([Choice(*next(iter(top.items())), list(top.items())) for top in positions])


@pytest.mark.parametrize(
    ("expected", "actual", "verdict"),
    [
        pytest.param(CLEAR, {1: -0.12, 2: -2.45, 3: -9.0}, "match", id="rounding"),
        pytest.param(CLEAR, {1: -0.1, 2: -2.5, 4: -8.0}, "match", id="far tail moves"),
        pytest.param(TIED, {2: -0.70, 1: -0.71, 3: -5.0}, "noise", id="tie flips"),
        pytest.param(CLEAR, {2: -0.1, 1: -2.5, 3: -9.0}, "corrupt", id="clear winner loses"),
        pytest.param(TIED, {2: -0.01, 1: -6.0, 3: -7.0}, "corrupt", id="tie on one side only"),
        pytest.param(TIED, {2: -3.0, 1: -3.01, 3: -5.0}, "corrupt", id="tie at another level"),
        pytest.param(TIED, {9: -0.70, 8: -0.72, 7: -5.0}, "corrupt", id="unrelated tokens"),
        pytest.param(CLEAR, {1: -1.0, 2: -2.5, 3: -9.0}, "corrupt", id="same token, far off"),
        pytest.param(CLEAR, {1: -0.1, 7: -2.5, 3: -9.0}, "corrupt", id="runner-up replaced"),
        pytest.param(FLAT, {7: -5.0, 8: -5.01, 9: -5.02}, "untested", id="no sign of a tie"),
        pytest.param(CLEAR, {1: None}, "corrupt", id="NaN"),
    ],
)
def test_verdict(expected, actual, verdict):
    result = compare(answer(CLEAR, expected), answer(CLEAR, actual), tolerance=0.1)
    assert result.verdict == verdict
    assert (result.divergence and result.divergence.position) == (None if verdict == "match" else 1)


def test_nothing_after_a_tie_is_compared():
    flipped = {2: -0.70, 1: -0.71, 3: -5.0}
    result = compare(answer(CLEAR, TIED, CLEAR), answer(CLEAR, flipped, {9: -4.0}), tolerance=0.1)
    assert (result.verdict, result.tokens_compared) == ("noise", 2)


def test_the_first_token_alone_can_fail_but_not_pass():
    flipped = {2: -0.70, 1: -0.71, 3: -5.0}
    assert compare(answer(CLEAR), answer(CLEAR), 0.1).verdict == "untested"
    assert compare(answer(TIED, CLEAR), answer(flipped, CLEAR), 0.1).verdict == "untested"
    assert compare(answer(CLEAR), answer(flipped), 0.1).verdict == "corrupt"


def test_an_answer_that_stops_short_is_corrupt():
    result = compare(answer(CLEAR, CLEAR), answer(CLEAR), tolerance=0.1)
    assert (result.verdict, result.divergence.target_token) == ("corrupt", None)


def test_the_tolerance_is_tight_only_when_all_is_float32():
    assert default_tolerance(["float32", None]) < default_tolerance(["float32", "auto"])
    assert default_tolerance([None]) == default_tolerance(["bfloat16"])
