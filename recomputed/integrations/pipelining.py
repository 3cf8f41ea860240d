"""Runs a `torch.distributed.pipelining` schedule under a scheduler.

A stage that waits for its gradient has nothing else to do, so that is when its activations come back:

    stage 0   forward 0   forward 1   post receive, rebuild 0 ......   backward 0   post, rebuild 1 ...
    stage 1               forward 0   forward 1   backward 0   send ^  backward 1
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal, get_args

import torch

import recomputed
from recomputed import CheckpointPolicy, RecomputeScheduler
from recomputed._step.hooks import current_block
from recomputed.integrations import _torch_pipelining as seams
from recomputed.integrations._adapting import check_scheduler, wrap_method

__all__ = ["attach"]

_Checkpoint = Literal["never", "except_last", "always"]


def attach(
    schedule: seams.Schedule, scheduler: RecomputeScheduler, *, checkpoint: _Checkpoint = "never"
) -> None:
    """Make each `schedule.step()` one step of `scheduler`. Attaching again replaces the earlier choice.

    Args:
        schedule: This rank's schedule, such as a `ScheduleGPipe`.
        scheduler: This rank's scheduler. Its budget covers all of the rank's stages and micro-batches.
        checkpoint: For which micro-batches a whole stage is a checkpoint region whose activations are dropped
            even when there is room. With `"never"`, the scheduler evicts only what the budget needs.
    """
    if not isinstance(schedule, seams.Schedule):
        raise TypeError(
            f"schedule must be a torch.distributed.pipelining schedule, not {type(schedule).__name__}. "
            "Pass one such as ScheduleGPipe(stage, n_microbatches, loss_fn)."
        )
    check_scheduler(scheduler)
    if checkpoint not in get_args(_Checkpoint):
        raise ValueError(f"checkpoint must be 'never', 'except_last' or 'always', not {checkpoint!r}.")
    wrap_method(schedule, "step", functools.partial(_step, schedule, scheduler, checkpoint))


def _step(
    schedule: seams.Schedule,
    scheduler: RecomputeScheduler,
    checkpoint: _Checkpoint,
    step: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    count = seams.microbatch_count(schedule) if seams.runs_backward(schedule) else 0
    checkpointed = range({"never": 0, "except_last": count - 1, "always": count}[checkpoint])
    with scheduler, contextlib.ExitStack() as stack:
        stack.callback(_set_scope, None)
        for stage in seams.stages_of(schedule):
            listener = _Stage(stage.stage_index, scheduler, checkpointed)
            stack.callback(listener.clear_sessions)
            stack.enter_context(seams.listening(stage, listener))
        try:
            return step(*args, **kwargs)
        except Exception as error:
            first = seams.original_error(error)
            if first is error:
                raise
            for note in getattr(error, "__notes__", ()):
                first.add_note(note)
        try:
            raise first  # Out here, so that torch's wrapper does not become its context.
        finally:
            del first  # Its traceback holds this frame.


class _Stage:
    """One stage, for one step."""

    def __init__(self, index: int, scheduler: RecomputeScheduler, checkpointed: range) -> None:
        self._index = index
        self._scheduler = scheduler
        self._checkpointed = checkpointed
        self._is_region = False
        self._sessions: dict[int, str] = {}

    def _name(self, microbatch: int) -> str:
        return f"stage {self._index}, micro-batch {microbatch}"

    @contextlib.contextmanager
    def forward(self, microbatch: int) -> Iterator[None]:
        self._is_region = microbatch in self._checkpointed
        _set_scope(self._name(microbatch), CheckpointPolicy.PREFER_RECOMPUTE if self._is_region else None)
        try:
            with self._naming_errors("forward", microbatch):
                yield
        finally:
            self._is_region = False
            # The loss comes next. It belongs to this micro-batch, but not to the region.
            _set_scope(self._name(microbatch))

    def call_module(self, module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return (recomputed.checkpoint()(module) if self._is_region else module)(*args, **kwargs)

    def await_gradient(self, microbatch: int) -> None:
        name = self._name(microbatch)
        label = torch.profiler.record_function(f"recomputed::prefetch ({name})")
        with self._naming_errors("prefetch", microbatch), label:
            self._scheduler._prefetch(name).wait()

    def backward(self, microbatch: int, *, weights_follow: bool) -> contextlib.AbstractContextManager[None]:
        return self._in_session(microbatch, retains=weights_follow, is_last=not weights_follow)

    def backward_for_weights(self, microbatch: int) -> contextlib.AbstractContextManager[None]:
        # One backward call for each group of parameters, and two of them may need the same tensor.
        return self._in_session(microbatch, retains=True, is_last=True)

    @contextlib.contextmanager
    def _in_session(self, microbatch: int, *, retains: bool, is_last: bool) -> Iterator[None]:
        name = self._name(microbatch)
        session = self._sessions.setdefault(microbatch, f"{name} of step {id(self):#x}")
        _set_scope(name)
        with self._naming_errors("backward", microbatch), recomputed.recompute_session_ctx(session, retains):
            yield
        if is_last:
            recomputed.clear_recompute_session(self._sessions.pop(microbatch))

    def clear_sessions(self) -> None:
        while self._sessions:
            recomputed.clear_recompute_session(self._sessions.popitem()[1])

    @contextlib.contextmanager
    def _naming_errors(self, work: str, microbatch: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            error.add_note(f"In the {work} of {self._name(microbatch)}.")
            raise


def _set_scope(name: str | None, policy: CheckpointPolicy | None = None) -> None:
    block = current_block()
    assert block is not None
    block.is_pipeline = True
    block.set_scope(name, policy)
