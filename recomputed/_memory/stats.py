"""The running figures of one step."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import Literal

import torch

from offload import Device
from offload.device import Stopwatch
from recomputed import _compat
from recomputed._graph.log import ValueInfo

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


class Stats:
    def __init__(self, device: Device) -> None:
        self._device = device
        self.started_at = time.perf_counter()
        #: Ticks at every pack and every unpack.
        self.clock = 0
        self.peak_bytes = 0
        #: The most that autocast's weight copies took, and the most that was held beyond the limit's aim.
        self.reserved_bytes = self.excess_bytes = 0
        #: The size of the input of the last large cross-entropy.
        self.logit_bytes = 0
        #: Why some opaque code has last gone without a recipe.
        self.obstacle: str | None = None
        self.evicted = False
        #: Whether the limit, rather than a policy, has made the ledger evict.
        self.was_limited = False
        #: How many reloads and replays have finished, by kind and by whether they were ahead of need.
        self.restored: collections.Counter[tuple[str, bool]] = collections.Counter()
        #: How many recipes Python has run, and what they made. One that runs twice counts twice.
        self.replayed_ops = self.replayed_bytes = 0
        #: Finished work, while anyone listens.
        self.events: list[PrefetchEvent] | None = None
        self.levels: list[tuple[float, int]] = []
        self._level_bytes = -1
        self.spans: list[tuple[SpanKind, float, float]] = []
        self._seconds = {"replay": 0.0, "stall": 0.0}
        self._depths = {"replay": 0, "stall": 0}
        self._running: list[tuple[str, Stopwatch]] = []

    def count_restored(self, kind: Literal["reload", "replay"], nbytes: int, *, ahead: bool) -> None:
        self.restored[kind, ahead] += 1
        if self.events is not None:
            self.events.append(PrefetchEvent(kind, nbytes, ahead))

    def add_replay(self, start: float, stop: float, *, ahead: bool) -> None:
        """One that ran on the host."""
        self.restored["replay", ahead] += 1
        self._seconds["replay"] += stop - start
        self.add_span("replay", start, stop)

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
        self._depths[kind] += 1
        try:
            yield
        finally:
            stopwatch.stop()
            self.add_span(kind, start, None)
            self._depths[kind] -= 1
            if not self._depths[kind]:  # One replay may have to start another.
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


def profiler_label(work: str, info: ValueInfo) -> contextlib.AbstractContextManager[object]:
    if not _compat.profiler_enabled():
        return _NO_LABEL
    scope = info.scope
    return torch.profiler.record_function(f"recomputed::{work}" + (f" ({scope})" if scope else ""))
