"""The one queue of work ahead of backward: what `prefetch` and `submit` have asked for.

Whoever is free takes the next turn of the most urgent job:

    a thread that calls `wait`    any job, until its own is done
    a task on the caller's loop   any job, a replay at a time, so that other tasks run in between
    the worker, on a CPU          only replays that touch no state which threads share

Work that no one waits for stops when the program comes back to its step, since it would only compete with it.
A submitted job goes on after the next backward, which is when room opens.
"""

from __future__ import annotations

import asyncio
import collections
import concurrent.futures
import contextlib
import enum
import heapq
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from recomputed._step.jobs import Job, Turn
from recomputed._step.listeners import Listeners
from recomputed._step.worker import Worker

_POLL_SECONDS = 0.0005
# Jobs tend to be submitted in a burst, and the first one need not be the most urgent.
_BURST_SECONDS = 0.002


class _Next(enum.Enum):
    TURN = enum.auto()
    POLL = enum.auto()
    STOP = enum.auto()


class Service:
    def __init__(self, engine: Any, listeners: Listeners, *, has_worker: bool) -> None:
        self._engine, self.listeners = engine, listeners
        self._worker = Worker("recomputed-replay") if has_worker else None
        self._heap: list[tuple[int, bool, int, Job]] = []
        self._numbers = itertools.count()
        self._arriving: collections.deque[Job] = collections.deque()
        self._short_of_room: list[Job] = []
        self._awaited: list[Job] = []
        self._turn = threading.RLock()
        self._pass: concurrent.futures.Future[None] | None = None
        self._driver: asyncio.Task[None] | None = None
        #: The engine's count of the program's activity, when the program last left the queue to itself.
        self._idle_at = -1

    def add(self, job: Job) -> None:
        self._note_idle()
        self._push(job)
        self._start(at_once=job.is_prefetch)

    def resume(self) -> None:
        if self._heap or self._short_of_room or self._arriving:
            self._note_idle()
            if self._heap or self._arriving:
                self._start(at_once=True)

    def wait(self, job: Job) -> None:
        # The worker would need a thread pool and a malloc arena of its own, and this thread is free.
        self._engine.activity += 1
        with self._awaiting(job):
            while not job.future.done() and self._take_turn(may_block=True) is not _Next.STOP:
                pass
        self.resume()

    async def wait_async(self, job: Job) -> None:
        with self._awaiting(job):
            self._note_idle()
            self._push(job)
            self._start(at_once=False)
            await asyncio.wait([done := asyncio.wrap_future(job.future)])
            if not done.cancelled():
                done.exception()

    @contextlib.contextmanager
    def _awaiting(self, job: Job) -> Iterator[None]:
        self._awaited.append(job)
        try:
            yield
        finally:
            self._awaited.remove(job)
            # Its waiter has been interrupted, or cancelled.
            job.future.cancel()
            job.log.note_busy()

    def end_step(self) -> None:
        """Settle the jobs whose graphs are gone."""
        if self._heap or self._short_of_room or self._arriving:
            self._sift(lambda job: not job.is_moot)

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
        for job in self._jobs():
            job.future.cancel()

    def has_stopped(self, job: Job) -> bool:
        """Whether nothing more will be done for it, unless it is waited for."""
        is_left = not job.is_queued or self._idle_at != self._engine.activity
        return job.is_moot or (job.is_prefetch and is_left and job not in self._awaited)

    # Turns

    def _jobs(self) -> list[Job]:
        return [*(entry[-1] for entry in sorted(self._heap)), *self._arriving, *self._short_of_room]

    def _push(self, job: Job) -> None:
        if not (job.is_queued or job.future.done()):
            job.is_queued = True
            heapq.heappush(self._heap, (job.priority, job.is_prefetch, next(self._numbers), job))

    def _sift(self, stays: Callable[[Job], bool]) -> None:
        with self._turn:
            jobs = self._jobs()
            self._heap, self._short_of_room = [], []
            self._arriving.clear()
            for job in jobs:
                job.is_queued = False
            for job in jobs:
                if job.is_moot:
                    job.finish()
                elif stays(job):
                    self._push(job)

    def _note_idle(self) -> None:
        if self._idle_at != self._engine.activity:
            self._sift(lambda job: not job.is_prefetch or job in self._awaited)
            self._idle_at = self._engine.activity

    def _take_turn(self, *, is_on_worker: bool = False, may_block: bool = False) -> _Next:
        with self._turn:
            for awaited in self._awaited.copy():
                self._push(awaited)
            entry = heapq.heappop(self._heap) if self._heap else None
            # Reloads start together. Anything else waits until the more urgent ones have arrived.
            if self._arriving and not (entry and entry[-1].is_reload):
                if entry is not None:
                    heapq.heappush(self._heap, entry)
                if not may_block and self._has_transfers():
                    return _Next.POLL
                with self._carrying_errors(job := self._arriving.popleft()):
                    job.finish()
                return _Next.TURN
            if entry is None:
                return _Next.STOP
            with self._carrying_errors(job := entry[-1]):
                if not (may_block or is_on_worker or job.is_reload) and self._has_transfers():
                    heapq.heappush(self._heap, entry)
                    return _Next.POLL
                return self._advance(entry, is_on_worker)
            return _Next.TURN

    def _advance(self, entry: tuple[int, bool, int, Job], is_on_worker: bool) -> _Next:
        job = entry[-1]
        turn = job.take_turn(is_on_worker=is_on_worker)
        if turn in (Turn.AGAIN, Turn.NOT_HERE):
            heapq.heappush(self._heap, (job.priority, *entry[1:]))
        elif turn is Turn.NO_ROOM and not (job.is_prefetch or job in self._awaited):
            job.is_queued = False
            self._short_of_room.append(job)
        else:
            self._arriving.append(job)
        return _Next.STOP if turn is Turn.NOT_HERE else _Next.TURN

    @contextlib.contextmanager
    def _carrying_errors(self, job: Job) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if job not in self._awaited:
                self.listeners.fail(error)
            job.fail(error)

    def _has_transfers(self) -> bool:
        return not all(self._engine.run(transfer.done) for transfer in self._engine.transfers())

    # In the background

    def _start(self, *, at_once: bool) -> None:
        loop = asyncio.events._get_running_loop()
        if loop is not None and (
            self._driver is None or self._driver.done() or self._driver.get_loop() is not loop
        ):
            self._driver = loop.create_task(self._drive(), name="recomputed-queue")
        is_due = self._pass is None or self._pass.done() or self._pass.running()
        if self._worker is not None and is_due and (at_once or loop is None):
            self._pass = self._worker.submit(lambda: self._work(0 if at_once else _BURST_SECONDS))

    def _work(self, delay_seconds: float = 0) -> None:
        assert self._worker is not None
        if delay_seconds:
            time.sleep(delay_seconds)
        while self._idle_at == self._engine.activity and not self._worker.stopping:
            if (then := self._take_turn(is_on_worker=True)) is _Next.STOP:
                return
            if then is _Next.POLL:
                time.sleep(_POLL_SECONDS)

    async def _drive(self) -> None:
        while True:
            if self._worker is not None and not self._worker.stopping:
                await asyncio.wrap_future(self._worker.submit(self._work))
            if not (self._awaited or self._idle_at == self._engine.activity):
                return
            if (then := self._take_turn()) is _Next.STOP:
                return
            await asyncio.sleep(_POLL_SECONDS if then is _Next.POLL else 0)
