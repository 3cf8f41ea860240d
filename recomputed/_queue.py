"""The queue as the user sees it: what is pending, and work that has been asked for."""

from __future__ import annotations

import asyncio
import dataclasses
import weakref
from collections.abc import Generator, Hashable
from typing import Any, Literal

from torch.utils.checkpoint import CheckpointError

from recomputed._checkpoint.plain import PlainRegion
from recomputed._checkpoint.scheduled import ScheduledRegion
from recomputed._checkpoint.sessions import RecomputeHandle, session_for_replay
from recomputed._step.jobs import Job
from recomputed._step.listeners import Listeners
from recomputed._step.service import Service
from recomputed._step.step import Step
from recomputed._step.steps import Steps


@dataclasses.dataclass(frozen=True)
class PendingTensor:
    """A saved tensor that backward will need, and the device lacks. It keeps no memory alive.

    Attributes:
        module: The module that saved it, as `named_modules` names it. It is empty if there was none.
        kind: `"replay"` or `"reload"`: how it will come back.
        nbytes: Its size.
        priority: How many saved tensors backward is expected to need before it.
    """

    module: str
    kind: Literal["replay", "reload"]
    nbytes: int
    priority: int
    _step: weakref.ref[Step] = dataclasses.field(repr=False, compare=False)
    _value: Any = dataclasses.field(repr=False)


class Prefetch:
    """What `prefetch` or `submit` has started. Await it, call `wait`, cancel it, or just go on.

    Its result says whether all that it was for is now on the device. Backward brings back the rest.
    """

    def __init__(self, listeners: Listeners, job: Job | None = None, service: Service | None = None) -> None:
        """With no `job`, there is nothing that it could do."""
        self._listeners, self._job, self._service = listeners, job, service

    def done(self) -> bool:
        """Whether the work has ended, or has stopped because the program went on."""
        return self._job is None or self._service is None or self._service.has_stopped(self._job)

    def cancel(self) -> bool:
        """Return whether that was in time. What has come back stays, and waiting raises `CancelledError`."""
        return self._job is not None and self._job.future.cancel()

    def cancelled(self) -> bool:
        return self._job is not None and self._job.future.cancelled()

    def wait(self) -> bool:
        """Do the work that is left on this thread, and first any that is more urgent."""
        if self._job and self._service and not self._job.future.done():
            self._service.wait(self._job)
        result = self._result()
        self._listeners.wait()
        return result

    def __await__(self) -> Generator[Any, None, bool]:
        return self._wait_async().__await__()

    async def _wait_async(self) -> bool:
        self._listeners.use_running_loop()
        if self._job and self._service and not self._job.future.done():
            await self._service.wait_async(self._job)
        if self.cancelled():
            raise asyncio.CancelledError
        result = self._result()
        await self._listeners.wait_async()
        return result

    def _result(self) -> bool:
        if self._job is None:
            return False
        self._listeners.withdraw(self._job.future.exception())
        return self._job.take_result()


def _is_alive(step: Step | None) -> bool:
    return step is not None and step.is_valid and not step.engine.is_inherited


def pending(step: Step | None) -> list[PendingTensor]:
    if step is None or not _is_alive(step):
        return []
    return [
        PendingTensor(
            each.module, "reload" if each.is_in_tier else "replay", each.nbytes, i, weakref.ref(step), each
        )
        for i, each in enumerate(step.native.by_priority())
        if each.is_lacking
    ]


def prefetch(steps: Steps, scope: str | None) -> Prefetch:
    """A scope's is waited for at once, and the profiler would not see a worker's replays."""
    step = steps.last
    if step is None or not _is_alive(step):
        return Prefetch(steps.listeners)
    step.engine.activity += 1
    job = Job(step, step.native.prefetch(scope))
    if scope is None and step.log.has_evicted:
        step.runtime.service.add(job)
    return Prefetch(steps.listeners, job, step.runtime.service)


def submit(steps: Steps, handle: object, priority: int | None, session_id: Hashable) -> Prefetch:
    if priority is not None and (isinstance(priority, bool) or not hasattr(priority, "__index__")):
        raise TypeError(f"priority must be a whole number, with the most urgent lowest, not {priority!r}.")
    session = None if session_id is None else session_for_replay(session_id, "submit")
    step, region = _find(steps, handle)
    if step.engine.in_forward:
        step.native.end_forward()
    if isinstance(handle, PendingTensor):
        values, own_priority = [handle._value], handle.priority
    else:
        assert region is not None
        if session is not None:
            session.join(region)
        if (saved := region.saved_values()) is None:
            return Prefetch(steps.listeners)
        values = [value for value in saved if value.is_lacking]
        own_priority = step.native.priority_of(values) if priority is None else 0
    number = own_priority if priority is None else max(-(2**62), min(int(priority), 2**62))
    job = Job(step, step.native.submit(values, number), values)
    step.note_submitted(job)
    if session is not None:
        session.join(job)
    step.runtime.service.add(job)
    return Prefetch(steps.listeners, job, step.runtime.service)


def _find(steps: Steps, handle: object) -> tuple[Step, PlainRegion | ScheduledRegion | None]:
    region: Any = None
    if isinstance(handle, PendingTensor):
        step = handle._step() if handle._value.is_saved else None
    elif isinstance(handle, RecomputeHandle):
        region = handle._region()
        if region is not None and not isinstance(region, PlainRegion | ScheduledRegion):
            raise ValueError(
                "This handle's region ran outside any scheduler's block, so no budget covers it. Run its "
                "forward inside `with scheduler:`, or replay it with recompute_handle()."
            )
        step = None if region is None else region.step
    else:
        advice = "Submit them one by one." if isinstance(handle, list | tuple) else "Get one from there."
        raise TypeError(
            "submit() takes a handle from pending() or from recompute_handle_collector_ctx(), not a "
            f"{type(handle).__name__}. {advice}"
        )
    if step is not None and step.runtime not in steps.runtimes:
        raise ValueError(
            "This handle belongs to another scheduler. Submit it to the one that ran its forward."
        )
    if step is None or not _is_alive(step):
        raise CheckpointError(
            "This handle is stale: backward has used its tensors, or their graph is gone. Get new handles "
            "after each forward."
        )
    return step, region
