"""Work done for backward before it starts."""

from __future__ import annotations

import asyncio
import concurrent.futures
from collections.abc import Generator
from typing import Any

from recomputed._step.listeners import Listeners
from recomputed._step.step import Step
from recomputed._step.worker import Worker


class Prefetch:
    """What `RecomputeScheduler.prefetch` has started. Await it, call `wait`, or just go on."""

    def __init__(self, step: Step | None, worker: Worker, listeners: Listeners, scope: str | None) -> None:
        self._listeners = listeners
        is_ours = step is not None and step.is_valid and not step.engine.is_inherited
        self._work = _Work(step, worker, scope) if step and is_ours else None
        self._job = self._work.start_in_background() if self._work else None

    def wait(self) -> None:
        """Do the remaining replays on this thread, and return when all that fits is back."""
        work, self._work = self._work, None
        if work is not None:
            if self._job is not None:
                # The worker would need a thread pool and a malloc arena of its own, and this thread is free.
                work.stop()
                self._job.result()
            self._listeners.raise_failure()
            while work.replay_next():
                pass
            work.finish()
        self._listeners.wait()

    def __await__(self) -> Generator[Any, None, None]:
        return self._wait_async().__await__()

    async def _wait_async(self) -> None:
        work, self._work = self._work, None
        self._listeners.use_running_loop()
        if work is not None:
            job = self._job
            try:
                while True:
                    await (asyncio.sleep(0) if job is None else asyncio.wrap_future(job))
                    self._listeners.raise_failure()
                    await work.arrivals()
                    if not work.replay_next():
                        break
                    job = work.start_in_background()
                await work.arrivals()
            except asyncio.CancelledError:
                work.stop()
                raise
            work.finish()
        await self._listeners.wait_async()


class _Work:
    def __init__(self, step: Step, worker: Worker, scope: str | None) -> None:
        self._step, self._engine, self._worker, self._scope = step, step.engine, worker, scope
        # A scope's prefetch is waited for at once, and the profiler would not see a worker's replays.
        self._may_use_worker = scope is None and not step.runtime.device.is_accelerator
        self.stop()
        self._queue = step.native.begin_prefetch(scope)

    def stop(self) -> None:
        self._engine.activity += 1

    def start_in_background(self) -> concurrent.futures.Future[None] | None:
        if not (self._may_use_worker and self._step.log.has_evicted):
            return None
        activity = self._engine.activity
        return self._worker.submit(lambda: self._replay_while_idle(activity))

    def _replay_while_idle(self, activity: int) -> None:
        try:
            while self._engine.activity == activity and not self._worker.stopping:
                if not self._step.native.replay_next(self._queue, True):
                    return
        except Exception as error:
            self._step.runtime.listeners.fail(error)

    def replay_next(self) -> bool:
        return bool(self._step.native.replay_next(self._queue, False))

    async def arrivals(self) -> None:
        """Wait, without blocking the loop, for the transfers that the next call might block on."""
        for transfer in self._engine.transfers():
            while not self._engine.run(transfer.done):
                await asyncio.sleep(0.0005)

    def finish(self) -> None:
        self._step.native.finish_prefetch(self._queue, self._scope)
