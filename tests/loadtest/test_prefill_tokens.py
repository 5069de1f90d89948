import pytest

from sgl_disagg_ext.tools.loadtest.prefill_tokens import PrefillTokens, prefill_tokens_between

URLS = ("first", "second")
FIRST, SECOND = (("prefill", url) for url in URLS)


def built_in(requests):
    return {
        "sglang:prompt_tokens_histogram_sum": 100 * requests,
        "sglang:uncached_prompt_tokens_histogram_sum": 70 * requests,
    }


def ours(requests):
    name = "sgl_disagg_prompt_tokens_total"
    counts = {name: 100, f"{name}/computed": 10, f"{name}/cached": 30, f"{name}/pulled": 60}
    counts |= {"sgl_disagg_pull_seconds_count": 1, "sgl_disagg_pull_seconds_sum": 0.25}
    return built_in(requests) | {name: count * requests for name, count in counts.items()}


def test_each_server_counts_once_by_our_metric_or_else_by_sglangs():
    before, after = {FIRST: {}, SECOND: built_in(4)}, {FIRST: ours(2), SECOND: built_in(5)}
    assert prefill_tokens_between(URLS, before, after) == PrefillTokens(90, 90, 120, 2, 0.5)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({FIRST: {}, SECOND: {}}, {FIRST: {}, SECOND: {}}),
        ({FIRST: ours(1)}, {FIRST: ours(2), SECOND: ours(2)}),
        ({FIRST: ours(1), SECOND: ours(5)}, {FIRST: ours(9), SECOND: ours(2)}),
        ({FIRST: ours(1), SECOND: ours(5)}, {FIRST: ours(9), SECOND: {}}),
        ({FIRST: {}, SECOND: {}}, {FIRST: ours(1), SECOND: ours(float("inf"))}),
    ],
    ids=["no_metric", "silent", "restarted", "restarted_and_idle", "infinite"],
)
def test_a_part_of_the_count_is_not_known_rather_than_low(before, after):
    assert prefill_tokens_between(URLS, before, after) is None
