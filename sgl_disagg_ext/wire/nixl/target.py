"""One link's use of one of decode's agents."""

from msgspec.structs import replace

from sgl_disagg_ext.addresses import is_loopback, join_address, plain_host, split_address
from sgl_disagg_ext.errors import ProtocolError
from sgl_disagg_ext.wire.guards.claims import Claim
from sgl_disagg_ext.wire.guards.gates import source_towards
from sgl_disagg_ext.wire.nixl.agent import Endpoint
from sgl_disagg_ext.wire.nixl.ports import Ports
from sgl_disagg_ext.wire.nixl.remotes import Remotes


class Target:
    """`origin` is the address from which decode's control connection came. Only `close` blocks."""

    def __init__(self, endpoint: Endpoint, origin: str, ports: Ports, remotes: Remotes) -> None:
        self.name, self._ports, self._remotes = endpoint.name, ports, remotes
        try:
            listeners = [split_address(each) for each in endpoint.listeners]
        except ValueError as error:
            raise ProtocolError(f"the peer's NIXL has no valid address: {error}") from None
        routes = _routes(listeners, plain_host(origin))
        self.listeners, self.own_hosts = set(routes), tuple(sorted(set(routes.values())))
        # The others may be this host's addresses too, where something else has the same port.
        endpoint = replace(endpoint, listeners=tuple(join_address(*each) for each in routes))
        # Either end of a UCX connection may be the one that dials.
        ports.admit(self, {origin, *(host for host, _ in routes)})
        self._claim = Claim(endpoint.listeners, endpoint.name) if ports.are_guarded else None
        self._is_claimed = self._claim is None
        self.remote = remotes.hold(endpoint)
        # Its peer counts here the calls that could still write.
        self.users = 0

    def claim(self) -> bool:
        """False while a write that was meant for an earlier owner of its ports could get in."""
        if self._claim is not None and not self._is_claimed:
            self._is_claimed = self._claim.take()
        return self._is_claimed

    def close(self) -> None:
        self._remotes.let_go(self.remote)
        self._ports.dismiss(self)
        if self._claim is not None:
            self._claim.close()


def _routes(listeners: list[tuple[str, int]], origin: str) -> dict[tuple[str, int], str]:
    """Each of decode's listeners that this host can call, and the address it would call from."""
    sources = {}
    for host, port in [(origin, 1), *listeners]:
        try:
            sources[host, port] = source_towards(host, port)
        except OSError:
            continue
    # Two hosts can have the same address, on loopback or on a bridge for their containers.
    own = {each for each, source in sources.items() if source == each[0] or is_loopback(each[0])}
    is_local = (origin, 1) in own
    return {x: sources[x] for x in listeners if x in sources and (is_local or x not in own)}
