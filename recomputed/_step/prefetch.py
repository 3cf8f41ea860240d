"""Work done for backward before it starts."""

from __future__ import annotations

import asyncio
import concurrent.futures
from collections.abc import Generator
from typing import Any

from recomputed._memory.queue import Queue
from recomputed._memory.restore import restore_ahead
from recomputed._memory.values import PARAMETER
from recomputed._step.backward import make_queue
from recomputed._step.listeners import Listeners
from recomputed._step.step import Phase, Step
from recomputed._step.worker import Worker

_OBSTACLE = "prefetch() was called"


class Prefetch:
    """What `RecomputeScheduler.prefetch` has started. Await it, call `wait`, or just go on."""

    def __init__(self, step: Step | None, worker: Worker, listeners: Listeners, scope: str | None) -> None:
        self._listeners = listeners
        self._work = _Work(step, worker, scope) if step is not None and step.is_valid else None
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
        self._step = step
        self._runtime = step.runtime
        self._worker = worker
        self._scope = scope
        # A scope's prefetch is waited for at once, and the profiler would not see a worker's replays.
        self._may_use_worker = scope is None and not step.runtime.device.is_accelerator
        self.stop()
        self._queue = step.run_unscripted(_OBSTACLE, self._begin, scope)

    def _begin(self, scope: str | None) -> Queue:
        self._step.storages.end_forward()
        self._step.ledger.look()
        queue = make_queue(self._step, scope)
        queue.start_reloads(None)
        return queue

    def stop(self) -> None:
        self._runtime.activity += 1

    def start_in_background(self) -> concurrent.futures.Future[None] | None:
        if not (self._may_use_worker and self._step.stats.evicted):
            return None
        activity = self._runtime.activity
        return self._worker.submit(lambda: self._replay_while_idle(activity))

    def _replay_while_idle(self, activity: int) -> None:
        runtime = self._runtime
        try:
            while runtime.activity == activity and not self._worker.stopping:
                if not runtime.run(self._replay_next, True):
                    return
        except Exception as error:
            runtime.listeners.fail(error)

    def replay_next(self) -> bool:
        return self._step.run_unscripted(_OBSTACLE, self._replay_next, False)

    def _replay_next(self, on_worker: bool) -> bool:
        step = self._step
        if not step.is_valid or (on_worker and (step.ledger.in_forward or step.phase is not Phase.PYTHON)):
            return False
        if step.ledger.in_forward:
            step.storages.end_forward()
        step.ledger.look()
        found = self._queue.next_replay()
        if found is None or (on_worker and not all(r.can_run_on_worker() for r, _ in found[1].steps)):
            self._queue.start_reloads(None)
            return False
        if on_worker:
            inputs = (value for recipe, _ in found[1].steps for value in recipe.inputs)
            step.read_in_background.update(value for value in inputs if value.state is PARAMETER)
        restore_ahead(step.ledger, found[0])
        return True

    async def arrivals(self) -> None:
        """Wait, without blocking the loop, for the transfers that the next call might block on."""
        table = self._step.table
        for transfer in [value.transfer for value in (*table.arriving.copy(), *table.leaving.copy())]:
            while transfer is not None and not self._runtime.run(transfer.done):
                await asyncio.sleep(0.0005)

    def finish(self) -> None:
        self._step.run_unscripted(_OBSTACLE, self._finish)

    def _finish(self) -> None:
        table = self._step.table
        if not self._step.is_valid:
            return
        self._step.check_background_reads()
        for value in list(table.leaving):
            if self._scope in (None, value.info.scope):
                # Left to itself it would be freed, and backward would have to read it.
                table.expect([value], 1)
                try:
                    table.finish_offload(value)
                finally:
                    table.expect([value], -1)
        self._queue.rewind()
        self._queue.start_reloads(None)
        for value in list(table.arriving):
            table.finish_reload(value)
        table.stats.mark_level(table.used_bytes)
