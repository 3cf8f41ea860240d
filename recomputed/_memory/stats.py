"""What one step's transfers and waits have taken. The engine's log has its other figures."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import Literal

import torch

from offload import Device
from offload.device import Stopwatch
from recomputed import _compat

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
        module: The module that saved it, as `named_modules` names it. It is empty if there was none.
    """

    kind: Literal["reload", "replay"]
    nbytes: int
    ahead: bool
    module: str = dataclasses.field(default="", compare=False)


class Stats:
    def __init__(self, device: Device) -> None:
        self._device = device
        self.started_at = time.perf_counter()
        #: The size of the input of the last large cross-entropy.
        self.logit_bytes = 0
        self.spans: list[tuple[SpanKind, float, float]] = []
        self._seconds = {"replay": 0.0, "stall": 0.0}
        self._depths = {"replay": 0, "stall": 0}
        self._running: list[tuple[str, Stopwatch]] = []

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


def profiler_label(work: str, scope: str | None) -> contextlib.AbstractContextManager[object]:
    if not _compat.profiler_enabled():
        return _NO_LABEL
    return torch.profiler.record_function(f"recomputed::{work}" + (f" ({scope})" if scope else ""))
