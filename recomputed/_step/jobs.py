"""One piece of work in the queue. The engine does the work itself (`_native/engine/ahead.h`)."""

from __future__ import annotations

import concurrent.futures
import contextlib
import enum
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recomputed._step.step import Step


class Turn(enum.IntEnum):
    """What a job says after it has had a turn."""

    AGAIN = 0
    #: It has started its reloads, and has only those to wait for.
    ARRIVING = enum.auto()
    DONE = enum.auto()
    NO_ROOM = enum.auto()
    #: Its next replay is not for the worker.
    NOT_HERE = enum.auto()


class Job:
    def __init__(self, step: Step, native: Any, values: Sequence[Any] | None = None) -> None:
        """With no `values`, it is a prefetch of all that fits."""
        self._step, self._native, self.values = weakref.ref(step), native, values or ()
        self.is_prefetch = values is None
        self.is_reload = bool(values) and all(value.is_in_tier for value in self.values)
        self.log = step.log
        #: Whether all that it is for has come back.
        self.future: concurrent.futures.Future[bool] = concurrent.futures.Future()
        self.is_queued = False
        #: The sessions that it belongs to.
        self.sessions: set[Any] = set()

    @property
    def priority(self) -> int:
        return int(self._native.priority)

    @property
    def is_moot(self) -> bool:
        step = self._step()
        return self.future.done() or step is None or not (step.is_valid and step.native.has_saves)

    def take_turn(self, *, is_on_worker: bool) -> Turn:
        return Turn.DONE if self.is_moot else Turn(self._native.take_turn(is_on_worker, self._kept()))

    def _kept(self) -> Iterator[Any]:
        step = self._step()
        for job in list(step.submitted) if step else ():
            if job.priority <= self.priority:
                yield from job.values

    def finish(self) -> None:
        """It may block, for transfers."""
        is_back = not self.is_moot and self._native.finish()
        with contextlib.suppress(concurrent.futures.InvalidStateError):  # It has been cancelled.
            self.future.set_result(is_back)

    def take_result(self) -> bool:
        """From here on the program may write the weights that the worker has read."""
        is_back = self.future.result()
        if (step := self._step()) is not None and step.is_valid:
            step.native.check_background_reads()
        return is_back

    def fail(self, error: Exception) -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self.future.set_exception(error)

    def forget(self, session: object) -> None:
        """Its session has been cleared."""
        self.future.cancel()
        if (step := self._step()) is not None:
            step.evict(list(self.values))
