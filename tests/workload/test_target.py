import pytest

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.workload.target import base_url, make_target


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("localhost:8000", "http://localhost:8000"),
        ("http://[::1]:8000/v1/", "http://[::1]:8000"),
        ("https://localhost/llm/generate", "https://localhost/llm"),
    ],
)
def test_accepts_urls_as_they_are_pasted(typed, url):
    assert base_url(typed) == url


@pytest.mark.parametrize("typed", ["", "ftp://localhost", "localhost:port", "http://a:b@localhost"])
def test_refuses_other_text(typed):
    with pytest.raises(DisaggError):
        base_url(typed)


def test_a_pair_needs_both_sides():
    with pytest.raises(DisaggError, match="both --prefill"):
        make_target(None, prefill=["localhost:1"])
