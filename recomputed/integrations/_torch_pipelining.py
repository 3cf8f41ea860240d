"""Every undocumented name of `torch.distributed.pipelining` that the library uses (torch 2.11 to 2.16).

A schedule has no hooks. What all of them share is the methods that they call on a stage, and one function
that posts their sends and receives. Those are wrapped for the length of a step, so that a stage can also
serve another schedule.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch.distributed.pipelining import schedules

from recomputed._compat import patches

Schedule = schedules.PipelineScheduleSingle | schedules.PipelineScheduleMulti
_Scope = contextlib.AbstractContextManager[None]


class StageListener(Protocol):
    def forward(self, microbatch: int) -> _Scope: ...

    def call_module(self, module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any: ...

    def await_gradient(self, microbatch: int) -> None:
        """The receives, and the sends that go with them, are posted, and the stage is about to block."""

    def backward(self, microbatch: int, *, weights_follow: bool) -> _Scope: ...

    def backward_for_weights(self, microbatch: int) -> _Scope: ...


def stages_of(schedule: Any) -> list[Any]:
    is_single = isinstance(schedule, schedules.PipelineScheduleSingle)
    return [schedule._stage] if is_single else list(schedule._stages)


def microbatch_count(schedule: Any) -> int:
    return int(schedule._n_microbatches)


def runs_backward(schedule: Any) -> bool:
    return bool(schedule._has_backward)


def original_error(error: Exception) -> BaseException:
    """A stage replaces any exception with a `RuntimeError` that lists its tensors."""
    is_wrapper = type(error) is RuntimeError and "failed to run" in str(error).lower()
    return error.__cause__ if is_wrapper and error.__cause__ is not None else error


@contextlib.contextmanager
def listening(stage: Any, listener: StageListener) -> Iterator[None]:
    def forward(inner: Callable[..., Any], fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        with listener.forward(fwd_chunk_id):
            return inner(fwd_chunk_id, *args, **kwargs)

    def backward(
        inner: Callable[..., Any],
        bwd_chunk_id: int,
        loss: torch.Tensor | None = None,
        full_backward: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        with listener.backward(bwd_chunk_id, weights_follow=not full_backward):
            return inner(bwd_chunk_id, loss, full_backward, *args, **kwargs)

    def backward_for_weights(inner: Callable[..., Any], bwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        with listener.backward_for_weights(bwd_chunk_id):
            return inner(bwd_chunk_id, *args, **kwargs)

    def gradient_receives(inner: Callable[..., Any], bwd_chunk_id: int) -> Any:
        ops = inner(bwd_chunk_id)
        for op in ops[:1]:
            setattr(op, _BEFORE_WAIT, functools.partial(listener.await_gradient, bwd_chunk_id))
        return ops

    wrappers: dict[str, Callable[..., Any]] = {
        "forward_one_chunk": forward,
        "forward_maybe_with_nosync": listener.call_module,
        "backward_one_chunk": backward,
        "backward_weight_one_chunk": backward_for_weights,
        "get_bwd_recv_ops": gradient_receives,
    }
    own = vars(stage)
    with contextlib.ExitStack() as undo:
        undo.enter_context(_posting.applied())
        for name, wrapper in wrappers.items():
            inner = getattr(stage, name)
            if name in own:
                undo.callback(own.__setitem__, name, inner)
            else:
                undo.callback(own.pop, name, None)
            own[name] = functools.partial(wrapper, inner)
        yield


# A receive is posted in one place and waited for in another, so its callback travels on the op, then on the
# op's work.
_BEFORE_WAIT = "_recomputed_before_wait"


class _WorkWithCallback:
    def __init__(self, work: Any, before_wait: Callable[[], None]) -> None:
        self._work = work
        self._before_wait = before_wait

    def wait(self, *args: Any, **kwargs: Any) -> Any:
        self._before_wait()
        return self._work.wait(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)


def _post(inner: Callable[..., Any], ops: list[Any], *args: Any, **kwargs: Any) -> list[Any]:
    works = list(inner(ops, *args, **kwargs))
    for op in ops:
        # On the first work, as a send in the same batch may block for as long as the receive does.
        if works and hasattr(op, _BEFORE_WAIT):
            works[0] = _WorkWithCallback(works[0], getattr(op, _BEFORE_WAIT))
    return works


# Other schedules see no change.
_posting = patches.around_function(schedules, "_batch_p2p", _post)
