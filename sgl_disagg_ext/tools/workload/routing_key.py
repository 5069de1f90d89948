"""The header by which a router keeps all the turns of a chat on one server."""

import re

from sgl_disagg_ext.errors import DisaggError

DEFAULT_HEADER = "X-SMG-Routing-Key"

_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]{1,100}", re.ASCII)
_TAKEN = (
    *("authorization", "connection", "content-encoding", "content-length", "content-type"),
    *("expect", "host", "transfer-encoding", "upgrade", "x-request-id"),
)


def check_header(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise DisaggError(
            f"--routing-header {name[:60]!r} is not the name of an HTTP header; give only the "
            f"name, such as {DEFAULT_HEADER}"
        )
    if name.lower() in _TAKEN:
        raise DisaggError(f"--routing-header cannot be {name}, which has another use in a request")
