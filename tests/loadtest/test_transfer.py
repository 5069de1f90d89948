from sgl_disagg_ext.tools.loadtest.transfer import transfer_between

FIRST, SECOND = ("prefill", "first"), ("prefill", "second")


def totals(count):
    return {
        "sgl_disagg_transfer_seconds_count": count,
        "sgl_disagg_transfer_seconds_sum": count / 4,
        "sgl_disagg_transfer_bytes_total": count * 100,
    }


def test_sums_over_servers_including_one_with_no_samples_yet():
    found = transfer_between({FIRST: totals(5), SECOND: {}}, {FIRST: totals(8), SECOND: totals(1)})
    assert (found.count, found.seconds, found.bytes) == (4, 1.0, 400)


def test_a_sample_that_is_no_finite_number_reports_nothing():
    for count in (float("inf"), float("nan"), 1e308):
        assert transfer_between({FIRST: totals(5)}, {FIRST: totals(count)}) is None


def test_a_restart_or_a_silent_server_reports_nothing_rather_than_a_part():
    before = {FIRST: totals(5), SECOND: totals(5)}
    assert transfer_between(before, {FIRST: totals(50), SECOND: totals(1)}) is None
    assert transfer_between(before, {FIRST: totals(50)}) is None
