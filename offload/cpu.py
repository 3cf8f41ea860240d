"""The CPU as a compute device: its memory is the resident set, and work is done when its call returns."""

from __future__ import annotations

import contextlib
import ctypes
import sys
import time

import torch

from offload.device import Device, Event, Stopwatch, Stream
from offload.host_memory import available_host_bytes, peak_resident_bytes, resident_bytes

# glibc only. Other allocators offer no such call, and mostly return freed memory by themselves.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class _PastEvent:
    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


_PAST = _PastEvent()


class _ImmediateStream:
    def record(self) -> Event:
        return _PAST

    def wait_on(self, event: Event) -> None:
        pass


class _WallStopwatch:
    def __init__(self) -> None:
        self._seconds: float | None = None
        self._started_at = time.perf_counter()

    def stop(self) -> None:
        self._seconds = time.perf_counter() - self._started_at

    def seconds(self) -> float | None:
        return self._seconds


class CpuDevice(Device):
    torch_device = torch.device("cpu")
    is_accelerator = False
    flops_per_second = 1e11
    bytes_per_second = 1e10

    def __init__(self) -> None:
        self._stream = _ImmediateStream()

    def current_stream(self) -> Stream:
        return self._stream

    def new_stream(self) -> Stream:
        return _ImmediateStream()

    def use_stream(self, stream: Stream) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def allocate(self, nbytes: int) -> torch.UntypedStorage:
        return torch.UntypedStorage(nbytes)

    def start_stopwatch(self) -> Stopwatch:
        return _WallStopwatch()

    def default_generator(self) -> torch.Generator:
        return torch.default_generator

    def capacity_bytes(self) -> int:
        return resident_bytes() + available_host_bytes()

    def used_bytes(self) -> int:
        return resident_bytes()

    def high_water_bytes(self) -> int:
        return peak_resident_bytes()

    def trim(self) -> None:
        if _malloc_trim is not None:
            _malloc_trim(ctypes.c_size_t(0))

    def make_way(self, nbytes: int) -> None:
        """That much is about to become resident, and not through torch's allocator."""
