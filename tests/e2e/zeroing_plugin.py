"""An SGLang plugin that zeroes the first piece of every chunk that arrives from prefill."""

import ctypes


def register():
    from sgl_disagg_ext.kernels.host_copier import HostCopier

    scatter = HostCopier.scatter

    def zero_then_scatter(copier, pieces, rows, slot, digest=False):
        ctypes.memset(slot, 0, pieces.length * len(rows))
        return scatter(copier, pieces, rows, slot, digest)

    HostCopier.scatter = zero_then_scatter
