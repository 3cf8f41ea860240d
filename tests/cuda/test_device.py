"""CUDA behind `offload`'s device interface."""

import pathlib
import re
import sys

import pytest
import torch

from offload import OffloadError, device_for
from offload.devices import initialized_devices
from tests.cuda.card import has_side_stream
from tests.offload.payloads import MiB, as_tensor, payload
from tests.software_gpu import pinning_at_most


@pytest.fixture
def gpu(device):
    return device_for(device)


def test_overlapping_caps_never_loosen_each_other_or_the_users(gpu, request):
    request.addfinalizer(lambda: torch.cuda.set_per_process_memory_fraction(1.0))
    torch.cuda.set_per_process_memory_fraction(0.5)
    loose, tight, middle = (gpu.capped(int(torch.cuda.mem_get_info()[1] * share)) for share in (9, 0.2, 0.3))
    for cap, fraction in [(loose, 0.5), (tight, 0.2), (middle, 0.2)]:
        cap.__enter__()
        assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(fraction)
    for cap, fraction in [(tight, 0.3), (loose, 0.3), (middle, 0.5)]:
        cap.__exit__(None, None, None)
        assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(fraction)


def test_a_cap_binds_the_allocator(gpu):
    with gpu.capped(torch.cuda.memory_reserved() + 64 * MiB), pytest.raises(torch.OutOfMemoryError):
        gpu.allocate(256 * MiB)
    gpu.allocate(256 * MiB)
    assert gpu in initialized_devices()


@pytest.mark.parametrize("is_over", [False, True])
def test_a_cap_empties_a_cache_only_if_that_is_over_it(gpu, is_over):
    gpu.allocate(64 * MiB)
    reserved_bytes = torch.cuda.memory_reserved()
    with gpu.capped(reserved_bytes - is_over):
        assert (torch.cuda.memory_reserved() < reserved_bytes) == is_over


def test_the_current_stream_follows_the_programs_changes(gpu):
    first, own = gpu.current_stream(), torch.cuda.Stream()
    with torch.cuda.stream(own):
        assert gpu.current_stream() != first and gpu.current_stream().raw == own
    assert gpu.current_stream() == first


def test_a_slab_is_pinned_whole_and_copied_in_part(gpu):
    with torch.inference_mode():
        slab = gpu.pin(MiB)
    assert as_tensor(slab[:1]).is_pinned() and as_tensor(slab[MiB - 1 :]).is_pinned()
    assert slab.data_ptr() % 4096 == 0
    x = payload(100, device="cuda")
    gpu.start_copy(slab, 4096, x.untyped_storage(), 10, 50)
    torch.cuda.synchronize()
    assert as_tensor(slab)[4095:4147].tolist() == [0, *x[10:60].tolist(), 0]
    gpu.unpin(slab)
    assert not as_tensor(slab).is_pinned()


@pytest.mark.software_gpu
def test_a_refusal_to_pin_is_not_blamed_on_the_next_kernel(gpu):
    with pinning_at_most(0), pytest.raises(OffloadError, match="CUDA error 2"):
        gpu.pin(MiB)
    assert torch.ones(2, device="cuda").sum() == 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_forked_child_does_not_get_the_slabs(gpu):
    slab = gpu.pin(MiB)
    mappings = pathlib.Path("/proc/self/smaps").read_text()
    gpu.unpin(slab)
    flags = re.search(rf"^0*{slab.data_ptr():x}-.*?^VmFlags:(.*?)$", mappings, re.MULTILINE | re.DOTALL)[1]
    assert "dc" in flags.split()


def test_the_allocators_kind_is_known_on_an_empty_card(gpu):
    """It is read from the segments, and there may be none."""
    torch.cuda.empty_cache()
    assert gpu.keeps_freed_blocks() == has_side_stream()
