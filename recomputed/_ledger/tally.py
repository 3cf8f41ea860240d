"""The ledger's running account of one step."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import Literal

import torch

from offload import Device
from offload.device import Stopwatch
from recomputed import _torch
from recomputed._ledger.values import Value

SpanKind = Literal["offload", "reload", "replay", "stall"]
# A block may hold a whole training loop. The picture then shows how it began.
_MOST_POINTS = 200_000


@dataclasses.dataclass(frozen=True)
class PrefetchEvent:
    """A finished reload or replay.

    Attributes:
        kind: `"reload"` or `"replay"`.
        nbytes: The size of what was brought back.
        ahead: Whether the work was started before backward asked for it.
    """

    kind: Literal["reload", "replay"]
    nbytes: int
    ahead: bool


class Tally:
    def __init__(self, device: Device) -> None:
        self._device = device
        self.started_at = time.perf_counter()
        #: Ticks at every pack and every unpack.
        self.clock = 0
        self.peak_bytes = 0
        self.evicted = False
        self.replays_ahead = 0
        self.replays_on_demand = 0
        self.reloads_ahead = 0
        self.reloads_on_demand = 0
        self.levels: list[tuple[float, int]] = []
        self._level_bytes = -1
        self.spans: list[tuple[SpanKind, float, float]] = []
        self._seconds = {"replay": 0.0, "stall": 0.0}
        self._running: list[tuple[str, Stopwatch]] = []

    def mark_level(self, used_bytes: int) -> None:
        if used_bytes != self._level_bytes and len(self.levels) < _MOST_POINTS:
            self._level_bytes = used_bytes
            self.levels.append((time.perf_counter(), used_bytes))

    def add_span(self, kind: SpanKind, start: float | None, stop: float | None) -> None:
        if start is not None and len(self.spans) < _MOST_POINTS:
            self.spans.append((kind, start, stop or time.perf_counter()))

    @contextlib.contextmanager
    def timing(self, kind: Literal["replay", "stall"]) -> Iterator[None]:
        start, stopwatch = time.perf_counter(), self._device.start_stopwatch()
        try:
            yield
        finally:
            stopwatch.stop()
            self.add_span(kind, start, None)
            self._running.append((kind, stopwatch))
            if len(self._running) > 4096:
                self.seconds(kind)

    def seconds(self, kind: Literal["replay", "stall"]) -> float:
        """Device time, as far as the device has got."""
        running, self._running = self._running, []
        for entry in running:
            seconds = entry[1].seconds()
            if seconds is None:
                self._running.append(entry)
            else:
                self._seconds[entry[0]] += seconds
        return self._seconds[kind]


_NO_LABEL = contextlib.nullcontext()


def profiler_label(work: str, value: Value) -> contextlib.AbstractContextManager[object]:
    if not _torch.profiler_enabled():
        return _NO_LABEL
    scope = value.note.scope
    return torch.profiler.record_function(f"recomputed::{work}" + (f" ({scope})" if scope else ""))
