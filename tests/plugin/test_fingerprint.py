import pytest
import torch

from sgl_disagg_ext.plugin.fingerprint import Fingerprint


def fingerprint(*tensors, dtype=torch.bfloat16):
    found = Fingerprint(dtype)
    for name, tensor in tensors:
        found.note(name, tensor)
    return str(found)


def drawn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_neither_order_nor_strides_nor_the_saved_dtype_count():
    a, b = drawn(300, 200), drawn(7)
    transposed_in_memory = a.T.contiguous().T

    assert fingerprint(("a", a), ("b", b)) == fingerprint(
        ("b", b.bfloat16()), ("a", transposed_in_memory)
    )


def test_an_update_takes_the_place_of_what_it_overwrites():
    old, new = drawn(300, 200), drawn(300, 200) + 1

    assert fingerprint(("a", old), ("a", new)) == fingerprint(("a", new)) != fingerprint(("a", old))


def test_swapped_tensors_differ():
    a, b = drawn(8), drawn(8) + 1

    assert fingerprint(("a", a), ("b", b)) != fingerprint(("a", b), ("b", a))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int32])
@pytest.mark.parametrize("shape", [(1,), (64, 33, 100), (2, 5, 300, 7)])
def test_any_one_matrix_of_a_stack_is_noticed(shape, dtype):
    before = drawn(*shape) * 9
    for matrix in range(before.shape[:-2].numel()):
        after = before.clone()
        after.view(before.shape[:-2].numel(), -1)[matrix] += 8

        assert fingerprint(("a", after.to(dtype))) != fingerprint(("a", before.to(dtype)))
