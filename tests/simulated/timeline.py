"""Streams and events as vector clocks, and the copies that have been issued but have not run.

A clock maps each stream to the last of its ticks that is known to come first. Work inherits its stream's
clock and the host's; the host learns only from events that it has seen complete. A copy runs as late as
those clocks allow, unless the seed picks it sooner.
"""

from __future__ import annotations

import random
import threading
from collections.abc import Callable
from dataclasses import dataclass

from offload.service import on_service_thread

Clock = dict["SimulatedStream", int]


def join(clock: Clock, other: Clock) -> None:
    for stream, tick in other.items():
        if tick > clock.get(stream, 0):
            clock[stream] = tick


@dataclass(eq=False)
class _Queued:
    stream: SimulatedStream
    clock: Clock
    run: Callable[[], None]


class Timeline:
    def __init__(self, seed: int, progress: float) -> None:
        # Reentrant, because finalizers call into the device.
        self.lock = threading.RLock()
        self.host: Clock = {}
        self.host_syncs = 0
        self.progress = progress
        self.streams: list[SimulatedStream] = []
        self._random = random.Random(seed)
        self._queued: list[_Queued] = []

    def new_stream(self) -> SimulatedStream:
        with self.lock:
            self.streams.append(SimulatedStream(self, len(self.streams)))
            return self.streams[-1]

    def defer(self, stream: SimulatedStream, run: Callable[[], None]) -> None:
        self._queued.append(_Queued(stream, dict(stream.clock), run))

    def run_before(self, clock: Clock) -> None:
        """Run the copies that `clock` follows. Order of issue agrees with every order that events impose."""
        while work := next((w for w in self._queued if w.clock[w.stream] <= clock.get(w.stream, 0)), None):
            self._queued.remove(work)
            work.run()

    def maybe_run_early(self) -> None:
        if self._queued and self._random.random() < self.progress / 4:
            self.run_before(self._random.choice(self._queued).clock)

    def is_over(self, clock: Clock) -> bool:
        with self.lock:
            if all(tick <= self.host.get(stream, 0) for stream, tick in clock.items()):
                return True
            if self._random.random() >= self.progress:
                return False
            self.reach(clock)
            return True

    def reach(self, clock: Clock) -> None:
        with self.lock:
            self.run_before(clock)
            join(self.host, clock)

    def block_until(self, clock: Clock) -> None:
        with self.lock:
            self.host_syncs += not on_service_thread()
            self.reach(clock)


class SimulatedEvent:
    def __init__(self, timeline: Timeline, clock: Clock) -> None:
        self.clock = clock
        self._timeline = timeline

    def query(self) -> bool:
        return self._timeline.is_over(self.clock)

    def synchronize(self) -> None:
        self._timeline.block_until(self.clock)


class SimulatedStream:
    def __init__(self, timeline: Timeline, index: int) -> None:
        self.clock: Clock = {}
        self.busy_seconds = 0.0
        self._timeline = timeline
        self._index = index

    def tick(self) -> None:
        """Begin a new piece of work."""
        join(self.clock, self._timeline.host)
        self.clock[self] = self.clock.get(self, 0) + 1

    def record(self) -> SimulatedEvent:
        with self._timeline.lock:
            return SimulatedEvent(self._timeline, dict(self.clock))

    def wait_on(self, event: SimulatedEvent) -> None:
        with self._timeline.lock:
            join(self.clock, event.clock)

    def __repr__(self) -> str:
        return f"stream {self._index}"


class SimulatedStopwatch:
    """Reads modelled time, so that a seed gives the same measurements on every machine."""

    def __init__(self, stream: SimulatedStream) -> None:
        self._stream = stream
        self._started = stream.busy_seconds
        self._stopped: tuple[SimulatedEvent, float] | None = None

    def stop(self) -> None:
        self._stopped = self._stream.record(), self._stream.busy_seconds - self._started

    def seconds(self) -> float | None:
        return self._stopped[1] if self._stopped is not None and self._stopped[0].query() else None
