import ctypes

import numpy as np
import pytest

from sgl_disagg_ext.kernels.host_copier import HostCopier
from tests.kernels.oracle import CHECKS, check_gather


class HostMemory:
    def __init__(self, size):
        self._bytes = np.empty(size, dtype=np.uint8)
        self.address = self._bytes.ctypes.data

    def put(self, at, data):
        self._bytes[at : at + len(data)] = data

    def get(self, at, size):
        return self._bytes[at : at + size].copy()


@pytest.mark.parametrize("check", CHECKS)
def test_the_host_kernels_agree_with_numpy(check):
    check(HostCopier(), HostMemory)


def test_the_oracle_notices_rows_in_the_wrong_order():
    class Sorting(HostCopier):
        def gather(self, pieces, rows, slot, digest=False):
            return super().gather(pieces, np.sort(rows), slot, digest)

    with pytest.raises(AssertionError):
        check_gather(Sorting(), HostMemory)


def test_allocations_are_usable_and_apart():
    copier = HostCopier()
    regions = [copier.allocate(8192), copier.allocate_host(8192)]
    for fill, region in enumerate(regions, 1):
        ctypes.memset(region.address, fill, region.size)
    assert [ctypes.string_at(r.address, r.size) for r in regions] == [b"\1" * 8192, b"\2" * 8192]
