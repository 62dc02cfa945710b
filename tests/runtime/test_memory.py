"""The storage that is kept between calls: reused only if nothing else can reach it."""

import io
import weakref

import pytest
import torch

import nzpass
from nzpass.runtime import memory

LENGTH = memory.UNMAPPED_BYTES // 4


@pytest.fixture(autouse=True)
def no_blocks():
    nzpass.empty_cache()
    yield
    nzpass.empty_cache()


def alive(reference):
    """Pytest would take minutes to print a storage in a failed assert."""
    return reference() is not None


def floats(length=LENGTH):
    return memory.empty_strided_cpu((length,), (1,), torch.float32)


@pytest.mark.parametrize("release", [nzpass.empty_cache, torch.compiler.reset])
def test_a_compiled_call_reuses_what_was_dropped_and_nothing_else(release):
    fast, x = nzpass.compile(lambda x, m: x[m]), torch.arange(LENGTH + 9.0)
    first, second = fast(x, x > 0), fast(x, x > 1)
    kept, address = weakref.ref(first.untyped_storage()), first.data_ptr()
    del first
    third = fast(x, x > 2)
    assert alive(kept) and third.data_ptr() == address
    assert torch.equal(second, x[2:]) and torch.equal(third, x[3:])
    assert third._base is None and third._version == 0

    del third
    assert alive(kept)
    release()
    assert not alive(kept) and torch.equal(second, x[2:])

    kept = weakref.ref(fast(x, x > 0).untyped_storage())
    assert alive(kept)
    release()
    assert not alive(kept)


def test_a_graph_of_dynamic_shapes_keeps_memory_after_a_small_first_call():
    fast, x = nzpass.compile(lambda x, m: x[m], dynamic=True), torch.arange(LENGTH + 9.0)
    fast(torch.ones(100), torch.ones(100) > 0)
    kept = weakref.ref(fast(x, x > 0).untyped_storage())
    assert alive(kept)


def saved_for_backward(tensor):
    return (tensor * torch.ones((), requires_grad=True)).sum()


HOLDERS = {
    "tensor": lambda t: t,
    "view": lambda t: t[5:6],
    "detached": torch.Tensor.detach,
    "storage": torch.Tensor.untyped_storage,
    "capsule": torch.utils.dlpack.to_dlpack,
    "autograd": saved_for_backward,
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_block_waits_for_its_last_holder(name):
    tensor = floats()
    address, holder = tensor.data_ptr(), HOLDERS[name](tensor)
    del tensor
    other = floats()
    assert other.data_ptr() != address
    del holder
    assert floats().data_ptr() == address


CHANGES = {
    "shared": torch.Tensor.share_memory_,
    "shrunk": lambda t: t.untyped_storage().resize_(0),
    "grown": lambda t: t.resize_(2 * LENGTH),
    "exported": torch.Tensor.numpy,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_storage_that_was_changed_is_let_go(name):
    tensor = floats()
    changed = weakref.ref(tensor.untyped_storage())
    CHANGES[name](tensor)
    del tensor
    fresh = floats()
    assert not alive(changed)
    assert not fresh.is_shared() and fresh.untyped_storage().nbytes() == fresh.nbytes
    assert len(fresh.resize_(LENGTH + 1)) == LENGTH + 1


def test_earlier_values_are_not_saved_with_a_smaller_result():
    floats(LENGTH + 1000).fill_(7)
    torch.save(floats().fill_(1), file := io.BytesIO())
    whole = torch.empty(0).set_(torch.load(io.BytesIO(file.getvalue())).untyped_storage())
    assert len(whole) == LENGTH + 1000 and not whole[LENGTH:].any()


def test_the_bound_holds():
    sizes = [LENGTH * n // 2 for n in (2, 3, 5, 7, 2, 11, 17, 4)]
    kept = [weakref.ref(floats(size).untyped_storage()) for size in sizes]
    held = sum(storage().nbytes() for storage in kept if storage() is not None)
    assert 0 < held <= memory.MOST_BYTES


def test_a_smaller_block_is_kept_only_for_a_size_that_recurs():
    def is_kept(length):
        storage = weakref.ref(floats(length).untyped_storage())
        return storage() is not None and storage().nbytes() == 4 * length

    assert [is_kept(2**20 - less) for less in (0, 0, 1, 0, 1)] == [False, True, False, True, True]
