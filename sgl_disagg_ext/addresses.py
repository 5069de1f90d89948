"""Host and port spellings, IPv6 included."""

import ipaddress
import re


def bare_host(host: str) -> str:
    return host.strip("[]")


def plain_host(host: str) -> str:
    """A socket that serves both families reports an IPv4 address with a prefix."""
    return host.removeprefix("::ffff:")


def without_password(url: str) -> str:
    """For a log or an error. It works on any text, since a malformed URL is shown too."""
    return re.sub(r"^(\w+://)?.*@", r"\1", url, count=1, flags=re.DOTALL)


def is_ipv6(host: str) -> bool:
    return ":" in host


def join_address(host: str, port: int | str) -> str:
    host = bare_host(host)
    return f"[{host}]:{port}" if is_ipv6(host) else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return bare_host(host), int(port)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(bare_host(host)).is_loopback
    except ValueError:
        return host == "localhost"


def connectable(host: str) -> str:
    """The address at which this machine reaches its own listener on `host`."""
    host = bare_host(host)
    return {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
