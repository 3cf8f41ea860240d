"""The device interface: all that the rest of the code knows about streams, events and memory."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch


class Event(Protocol):
    """A point in one stream's queue of work."""

    def query(self) -> bool:
        """Whether the work before this point has finished. Never blocks."""

    def synchronize(self) -> None:
        """Block the calling thread until the work before this point has finished."""


class Stream(Protocol):
    """An ordered queue of device work. Two objects for one queue are equal and hash alike."""

    def record(self) -> Event:
        """Mark the end of the work queued so far."""

    def wait_on(self, event: Event) -> None:
        """Hold back the work queued from now on until `event`. Never blocks the calling thread."""


class Stopwatch(Protocol):
    """Device time on the stream that was current when it started."""

    def stop(self) -> None: ...

    def seconds(self) -> float | None:
        """The time between start and stop, or `None` while the device has not got there. Never blocks."""


class Segment(NamedTuple):
    """A stretch of memory that an allocator cuts into blocks."""

    nbytes: int
    used_bytes: int
    #: The addresses of those in use.
    blocks: list[int]


class Device(ABC):
    """One compute device."""

    torch_device: torch.device
    #: Whether work is queued on streams and runs later. Only then is host memory a tier of its own.
    is_accelerator: bool
    #: Whether an allocation that would pass `capped` raises, and leaves the memory untouched.
    enforces_cap = False
    #: Rough rates that rank ops by cost until they have been timed.
    flops_per_second: float
    bytes_per_second: float

    #: What the host adds to each op, and the least that an op takes.
    launch_seconds, least_op_seconds = 1e-4, 0.0

    def with_launch(self, kernel_seconds: float) -> float:
        """What one more op adds to a step, given its kernel's time."""
        return max(kernel_seconds + self.launch_seconds, self.least_op_seconds)

    @abstractmethod
    def current_stream(self) -> Stream:
        """The calling thread's stream on this device, as of now."""

    @abstractmethod
    def new_stream(self) -> Stream: ...

    @abstractmethod
    def use_stream(self, stream: Stream) -> contextlib.AbstractContextManager[object]:
        """Make `stream`, and this device, current on the calling thread."""

    @abstractmethod
    def allocate(self, nbytes: int) -> torch.UntypedStorage:
        """Uninitialised memory from the current stream's pool."""

    @abstractmethod
    def start_stopwatch(self) -> Stopwatch: ...

    @abstractmethod
    def default_generator(self) -> torch.Generator:
        """The generator that random ops on this device use when they are given none."""

    @abstractmethod
    def capacity_bytes(self) -> int:
        """The most that this process can have on the device, what it has already included."""

    @abstractmethod
    def used_bytes(self) -> int:
        """What the process holds on the device, less any cache that the allocator returns by itself."""

    def segment_bytes(self, nbytes: int) -> int:
        """What the allocator reserves for a tensor of that size, on a stream that has nothing cached."""
        return nbytes

    def stranded_bytes(self) -> int:
        """What is free, but in gaps of the allocator's segments that growing segments would close."""
        return 0

    def keeps_freed_blocks(self) -> bool:
        """Whether a freed block stays mapped, for its own stream alone, until the device is idle."""
        return True

    def high_water_bytes(self) -> int:
        """The system's own record of the process's peak on the device, or 0 if it keeps none."""
        return 0

    def take_sampled_peak(self) -> int:
        """The most that the process was seen to hold, caches included: now, or since the last call."""
        return self.used_bytes()

    @abstractmethod
    def trim(self) -> None:
        """Return freed memory that `used_bytes` still counts."""

    def capped(self, nbytes: int) -> contextlib.AbstractContextManager[object]:
        """Have the allocator itself stay under `nbytes` for a while, where it can."""
        return contextlib.nullcontext()


class Accelerator(Device):
    """A device with memory of its own, and copy engines that reach pinned host memory."""

    is_accelerator = True
    enforces_cap = True

    @abstractmethod
    def pin(self, nbytes: int) -> torch.UntypedStorage:
        """Page-locked, page-aligned host memory. Raises `OffloadError` when the system refuses."""

    @abstractmethod
    def unpin(self, slab: torch.UntypedStorage) -> None:
        """Undo `pin`. No copy may still be using the slab."""

    @abstractmethod
    def alias_of(self, slab: torch.UntypedStorage, offset: int, nbytes: int) -> torch.UntypedStorage:
        """A storage on this device whose memory is a part of a pinned slab. It keeps nothing alive."""

    @abstractmethod
    def empty_cache(self) -> None:
        """Give back the allocator's unused segments. That waits for all streams."""

    @abstractmethod
    def segments(self) -> list[Segment]:
        """Those of all streams, if the allocator tells."""

    @abstractmethod
    def allocate_anew(self, storages: Sequence[torch.UntypedStorage]) -> None:
        """Take all their bytes to the host, empty the cache, and bring them back in this order."""

    @abstractmethod
    def flush_count(self) -> int:
        """How often the cache has had to be given back so far, to stay under a cap or within the device."""

    @abstractmethod
    def synchronize(self) -> object:
        """Block the calling thread until all streams are idle."""

    @abstractmethod
    def start_copy(
        self,
        target: torch.UntypedStorage,
        target_offset: int,
        source: torch.UntypedStorage,
        source_offset: int,
        nbytes: int,
    ) -> None:
        """Queue a copy on the current stream, in device or pinned memory. It keeps neither side alive."""
