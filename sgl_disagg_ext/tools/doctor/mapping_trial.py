"""Tries the mapped wire on this host: one process exports memory, and another writes into it."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.kernels.copier import Copier
from sgl_disagg_ext.layout.pieces import Copy
from sgl_disagg_ext.wire.mapped import host_memory
from sgl_disagg_ext.wire.mapped.wire import MappedWire

_WORDS = b"the mapped wire."


def try_mapping(cuda: bool) -> str:
    """Returns the transport's name. Raises ConfigError if the write does not arrive."""
    copier = _copier(cuda)
    wire, region = MappedWire("", copier, cuda), copier.allocate(2 * len(_WORDS))
    wire.register([region], writable=True)
    target = region.address + len(_WORDS)
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
            other.submit(_write, cuda, wire.metadata("trial"), target).result()
    except (ConnectionError, BrokenProcessPool) as error:
        raise ConfigError(f"Another process could not write to this one: {error}") from None
    if copier.read([(target, len(_WORDS))]) != _WORDS:
        raise ConfigError("Another process's write did not land where it was aimed")
    return wire.transport


def _write(cuda: bool, metadata: bytes, target: int) -> None:
    copier = _copier(cuda)
    source = copier.allocate(len(_WORDS)).address
    copier.write([(source, _WORDS)])
    peer = MappedWire("", copier, cuda).peer_of(metadata)
    try:
        peer.probe(Copy.of_bytes(source, target, len(_WORDS)))
    finally:
        peer.close()


def _copier(cuda: bool) -> Copier:
    if cuda:
        from sgl_disagg_ext.kernels.cuda_copier import CudaCopier

        return CudaCopier("cuda:0")
    from sgl_disagg_ext.kernels.host_copier import HostCopier

    return HostCopier(host_memory.allocate)
