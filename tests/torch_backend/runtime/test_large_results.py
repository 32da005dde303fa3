"""Large CPU outputs reuse cached memory blocks, but only unreferenced ones."""

import threading

import pytest
import torch

from tests.support import DEVICE
from uopc.runtime import cpu_blocks

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="a GPU has torch's caching allocator")
LENGTH = cpu_blocks.LARGE_BYTES // 4


@pytest.fixture
def fill():
    torch.compiler.reset()
    cpu_blocks.release_blocks()
    compiled = torch.compile(lambda x: x + 1, backend="uopc", fullgraph=True)
    compiled(torch.zeros(LENGTH))
    assert count_cached_bytes() == 0  # A single call does not populate the cache.
    return lambda value: compiled(torch.full((LENGTH,), value - 1.0))


def count_cached_bytes():
    return sum(block.size for block in cpu_blocks._blocks)


@pytest.mark.quick
def test_a_released_output_is_reused_as_a_normal_tensor(fill):
    first = fill(1)
    first.mul_(2)
    address = first.data_ptr()
    del first
    with torch.inference_mode():
        assert fill(2).is_inference()
    second = fill(3)
    assert (second.data_ptr(), second._version, second._base, second.is_inference()) == (address, 0, None, False)
    assert second.untyped_storage().nbytes() == second.nbytes
    assert second.resize_(2 * LENGTH)[:LENGTH].eq(3).all()


REFERENCE_KINDS = {
    "itself": (lambda t: t, lambda t: t),
    "view": (lambda t: t[5:].detach(), lambda t: t),
    "storage": (torch.Tensor.untyped_storage, lambda storage: torch.empty(0).set_(storage)),
    "numpy": (torch.Tensor.numpy, torch.from_numpy),
    "dlpack": (torch.utils.dlpack.to_dlpack, torch.from_dlpack),
    "autograd": (lambda t: (t * torch.ones((), requires_grad=True)).grad_fn, lambda node: node._saved_self),
    "lazy clone": (torch._lazy_clone, lambda t: t),
}


@pytest.mark.parametrize("holder", REFERENCE_KINDS)
def test_referenced_memory_is_not_reused(fill, holder):
    make_reference, read = REFERENCE_KINDS[holder]
    reference = make_reference(fill(1))
    assert fill(2).eq(2).all()
    assert read(reference).eq(1).all()


@pytest.mark.parametrize("change", [lambda s: s.resize_(0), lambda s: s.share_memory_()], ids=["freed", "shared"])
def test_a_resized_or_shared_storage_is_not_reused(fill, change):
    change(fill(1).untyped_storage())
    result = fill(2)
    assert result.eq(2).all()
    assert not result.is_shared()


def test_threads_never_share_a_block(fill):
    corrupted_values = []

    def check_fills(value):
        corrupted_values.extend(value for _ in range(100) if not fill(value).eq(value).all())

    fill(0)
    threads = [threading.Thread(target=check_fills, args=(value,)) for value in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not corrupted_values


def test_the_block_cache_is_bounded_and_a_reset_clears_it(fill, monkeypatch):
    monkeypatch.setattr(cpu_blocks, "MAX_CACHED_BYTES", 5 * cpu_blocks.LARGE_BYTES)
    results = [fill(value) for value in range(9)]
    assert [result[0].item() for result in results] == list(range(9))
    assert count_cached_bytes() == cpu_blocks.MAX_CACHED_BYTES
    torch.compiler.reset()
    assert count_cached_bytes() == 0


def test_blocks_of_non_repeating_sizes_are_not_cached(fill):
    compiled = torch.compile(lambda x: x * 2, backend="uopc", dynamic=True)
    for extra in range(4):
        compiled(torch.zeros(LENGTH + extra))
    assert count_cached_bytes() == 0


def test_the_profiler_records_the_allocation(fill):
    fill(1)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        fill(2)
    sizes = [event.nbytes() for event in profile.kineto_results.events() if event.name() == "[memory]"]
    assert sizes.count(cpu_blocks.LARGE_BYTES) == sizes.count(-cpu_blocks.LARGE_BYTES) == 2  # With the input's.
