"""Peak memory as the operating system or the device's allocator sees it. The library is never asked."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

MiB = 1 << 20

_CLEAR_REFS = Path("/proc/self/clear_refs")
_STATUS = Path("/proc/self/status")
_SAMPLE_SECONDS = 0.001


@dataclass
class Peak:
    idle_bytes: int
    #: Filled in when the watched block ends.
    highest_bytes: int
    source: str

    @property
    def above_idle_bytes(self) -> int:
        return self.highest_bytes - self.idle_bytes


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def watch_peak(device: torch.device) -> contextlib.AbstractContextManager[Peak]:
    """Watch the memory of `device` during a block, by the best means that this system has."""
    if device.type != "cpu":
        return _watch_allocator(device)
    try:
        _CLEAR_REFS.write_text("5")  # Lowers the kernel's high-water mark to the present resident set.
        idle_bytes = _high_water_bytes()
    except OSError:
        return _watch_samples()
    return _watch_kernel(idle_bytes)


def _high_water_bytes() -> int:
    match = re.search(rb"^VmHWM:\s*(\d+) kB", _STATUS.read_bytes(), re.MULTILINE)
    if match is None:
        raise OSError(f"{_STATUS} has no VmHWM")
    return int(match[1]) * 1024


@contextlib.contextmanager
def _watch_kernel(idle_bytes: int) -> Iterator[Peak]:
    peak = Peak(idle_bytes, idle_bytes, "the kernel's high-water mark of the resident set")
    yield peak
    peak.highest_bytes = max(idle_bytes, _high_water_bytes())


@contextlib.contextmanager
def _watch_allocator(device: torch.device) -> Iterator[Peak]:
    torch.accelerator.empty_cache()
    torch.accelerator.reset_peak_memory_stats(device)
    idle_bytes = torch.accelerator.memory_allocated(device)
    peak = Peak(idle_bytes, idle_bytes, "the allocator's count of bytes in use")
    yield peak
    peak.highest_bytes = torch.accelerator.max_memory_allocated(device)


@contextlib.contextmanager
def _watch_samples() -> Iterator[Peak]:
    idle_bytes = resident_bytes()
    peak = Peak(idle_bytes, idle_bytes, "samples of the resident set, with any freed memory that malloc kept")
    finished = threading.Event()

    def sample() -> None:
        while not finished.wait(_SAMPLE_SECONDS):
            peak.highest_bytes = max(peak.highest_bytes, resident_bytes())

    sampler = threading.Thread(target=sample, name="peak sampler", daemon=True)
    sampler.start()
    try:
        yield peak
    finally:
        finished.set()
        sampler.join()
    peak.highest_bytes = max(peak.highest_bytes, resident_bytes())
