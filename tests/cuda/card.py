"""Looks at the card, and prepares it, as a program would."""

import contextlib
import gc
from unittest import mock

import pytest
import torch

from offload.cuda import CudaDevice
from tests import software_gpu
from tests.support import MiB


def start_afresh():
    """Leave nothing of earlier work on the card, so that no outcome depends on the order of the tests."""
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.set_stream(torch.cuda.default_stream())
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def registered_bytes():
    """What is pinned, apart from torch's own cache, which even `item()` adds to."""
    return software_gpu.pinned_bytes() - torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)


def has_side_stream():
    """The scheduler goes without it under expandable segments."""
    torch.empty(1, device="cuda")
    return not any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


def skip_without_side_stream():
    if not has_side_stream():
        pytest.skip("this allocator has no side stream")


def other_card():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs, or SOFTWARE_GPU_COUNT=2")
    return torch.device("cuda", 1 - min(torch.cuda.current_device(), 1))


def move_to(stream):
    """Change streams as a careful program does."""
    stream.wait_stream(torch.cuda.current_stream())
    torch.cuda.set_stream(stream)


def reuse_freed_blocks():
    """Write every small block that is free in the current stream's pool, as later ops might."""
    stream = torch.cuda.current_stream().cuda_stream
    sizes = [
        min(block["size"] - start, MiB)  # A larger request would go to the pool of large blocks.
        for segment in torch.cuda.memory_snapshot()
        if (segment["stream"], segment["segment_type"]) == (stream, "small")
        for block in segment["blocks"]
        if block["state"] == "inactive"
        for start in range(0, block["size"], MiB)
    ]
    # All are held until the last is made, or the allocator would hand out one block again and again.
    held = [torch.zeros(nbytes, dtype=torch.uint8, device="cuda") for nbytes in sorted(sizes, reverse=True)]
    del held


@contextlib.contextmanager
def room_for(nbytes):
    """Inside, the allocator can reserve only so much more than the live tensors take now."""
    torch.cuda.empty_cache()
    most_bytes = torch.cuda.memory_reserved() + nbytes
    with contextlib.ExitStack() as stack:
        if software_gpu.IS_PRESENT:
            stack.enter_context(software_gpu.card_of(most_bytes))
        else:
            stack.callback(torch.cuda.set_per_process_memory_fraction, 1.0)
            torch.cuda.set_per_process_memory_fraction(most_bytes / torch.cuda.mem_get_info()[1])
        yield


@contextlib.contextmanager
def streams_made():
    """The streams that the library makes inside, as torch's own objects."""
    made, new_stream = [], CudaDevice.new_stream

    def note_and_return(device):
        stream = new_stream(device)
        made.append(stream.raw)
        return stream

    with mock.patch.object(CudaDevice, "new_stream", note_and_return):
        yield made
