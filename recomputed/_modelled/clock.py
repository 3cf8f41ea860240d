"""Modelled time, for the host and for streams.

The host's clock follows the real one while the program and the scheduler run, so their cost for each op is
measured. It stands still while the model does its own sums, and jumps when the host has to wait. A shared
machine's speed can halve from one second to the next, so real time is scaled by how long a fixed loop takes
now.
"""

from __future__ import annotations

import collections
import statistics
import time
from dataclasses import dataclass
from typing import Any

EVENT_SECONDS = 1.5e-6


def _loop_seconds() -> float:
    start = time.perf_counter()
    for number in range(60):
        sorted({"key": [number, 1]}.items())
    return time.perf_counter() - start


class HostClock:
    def __init__(self) -> None:
        self._best_loop_seconds = min(_loop_seconds() for _ in range(20_000))
        self._loops = collections.deque([self._best_loop_seconds], maxlen=9)
        self._speed, self._looped_at = 1.0, 0.0
        self.seconds = 0.0
        #: The part of that which it has not spent waiting.
        self.busy_seconds = 0.0
        self._depth = 0
        self._left_at = time.perf_counter()

    def __enter__(self) -> None:
        if not self._depth:
            now = time.perf_counter()
            if now - self._looped_at > 1e-3:
                _loop_seconds()
                self._loops.append(_loop_seconds())
                self._speed, self._looped_at = self._best_loop_seconds / statistics.median(self._loops), now
            self.spend((now - self._left_at) * self._speed)
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._left_at = time.perf_counter()

    def spend(self, seconds: float) -> None:
        self.seconds += seconds
        self.busy_seconds += seconds

    def wait_until(self, seconds: float) -> None:
        self.seconds = max(self.seconds, seconds)


@dataclass
class TimedEvent:
    host: HostClock
    at: float

    def query(self) -> bool:
        with self.host:
            self.host.spend(EVENT_SECONDS)
            return self.at <= self.host.seconds

    def synchronize(self) -> None:
        with self.host:
            self.host.wait_until(self.at)


class TimedStream:
    def __init__(self, host: HostClock) -> None:
        self._host = host
        #: When the work queued so far ends.
        self.ready_at = 0.0

    def run(self, seconds: float, not_before: float = 0.0) -> float:
        self.ready_at = max(self.ready_at, self._host.seconds, not_before) + seconds
        return self.ready_at

    def record(self) -> TimedEvent:
        with self._host:
            self._host.spend(EVENT_SECONDS)
            return TimedEvent(self._host, self.run(0))

    def wait_on(self, event: Any) -> None:
        with self._host:
            self._host.spend(EVENT_SECONDS)
            self.run(0, event.at)


class TimedStopwatch:
    def __init__(self, stream: TimedStream) -> None:
        self._stream, self._start = stream, stream.record()
        self._end: TimedEvent | None = None

    def stop(self) -> None:
        self._end = self._stream.record()

    def seconds(self) -> float | None:
        return self._end.at - self._start.at if self._end is not None and self._end.query() else None
