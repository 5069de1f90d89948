import pytest

from sgl_disagg_ext.addresses import connectable, is_loopback, join_address, split_address


@pytest.mark.parametrize(
    ("host", "bare", "address"),
    [
        ("10.0.0.1", "10.0.0.1", "10.0.0.1:8998"),
        ("prefill-0.svc", "prefill-0.svc", "prefill-0.svc:8998"),
        ("fd00::1", "fd00::1", "[fd00::1]:8998"),
        ("[fd00::1]", "fd00::1", "[fd00::1]:8998"),
        ("fe80::1%eth0", "fe80::1%eth0", "[fe80::1%eth0]:8998"),
    ],
)
def test_a_host_with_or_without_brackets_joins_and_splits(host, bare, address):
    assert join_address(host, 8998) == address
    assert split_address(address) == split_address(f"{host}:8998") == (bare, 8998)


@pytest.mark.parametrize("host", ["127.0.0.1", "127.8.0.1", "::1", "[::1]", "localhost"])
def test_loopback_hosts(host):
    assert is_loopback(host)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "10.0.0.1", "localhost.example.com"])
def test_hosts_that_others_may_reach(host):
    assert not is_loopback(host)


@pytest.mark.parametrize(
    ("listening", "reached_at"),
    [("0.0.0.0", "127.0.0.1"), ("", "127.0.0.1"), ("[::]", "::1"), ("[fd00::1]", "fd00::1")],
)
def test_a_wildcard_listener_is_reached_on_loopback(listening, reached_at):
    assert connectable(listening) == reached_at
