"""One direction of the link between an accelerator and pinned memory."""

from __future__ import annotations

import functools

import torch

from offload.device import Accelerator, Event, Stopwatch, Stream
from offload.rate import Rate

_PRIOR_BYTES_PER_SECOND = 1e10  # A little under PCIe 3.0 x16.
_LEAST_TIMED_BYTES = 1 << 20  # A smaller copy measures latency.


class Link:
    """A copy stream that times one copy at a time, and never waits for the result."""

    def __init__(self, device: Accelerator) -> None:
        #: Follows every copy so far.
        self.last_copy: Event | None = None
        self._device = device
        self._rate = Rate(1 / _PRIOR_BYTES_PER_SECOND)
        self._timing: tuple[Stopwatch, int] | None = None

    @functools.cached_property
    def stream(self) -> Stream:
        return self._device.new_stream()

    def seconds_per_byte(self) -> float:
        self._collect_timing()
        return self._rate.seconds_per_byte

    def start_copy(
        self,
        target: torch.UntypedStorage,
        target_offset: int,
        source: torch.UntypedStorage,
        source_offset: int,
        nbytes: int,
    ) -> Event:
        self._collect_timing()
        with self._device.use_stream(self.stream):
            timed = self._timing is None and nbytes >= _LEAST_TIMED_BYTES
            stopwatch = self._device.start_stopwatch() if timed else None
            self._device.start_copy(target, target_offset, source, source_offset, nbytes)
            if stopwatch is not None:
                stopwatch.stop()
                self._timing = stopwatch, nbytes
        self.last_copy = self.stream.record()
        return self.last_copy

    def _collect_timing(self) -> None:
        if self._timing is not None and (seconds := self._timing[0].seconds()) is not None:
            self._rate.add(self._timing[1], seconds)
            self._timing = None
