"""The scheduler, as the user sees it."""

from __future__ import annotations

import collections
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from types import TracebackType
from typing import Self

import torch
from torch.utils.hooks import RemovableHandle

from recomputed._async_backward import run_backward
from recomputed._budget.budget import MemoryBudget
from recomputed._budget.workspaces import place_workspaces
from recomputed._checkpoint.automatic import AutomaticRegions
from recomputed._checkpoint.sessions import RecomputeHandle
from recomputed._compat.selftest import check_torch
from recomputed._memory.policies import Policy
from recomputed._memory.stats import PrefetchEvent
from recomputed._queue import PendingTensor, Prefetch, pending, prefetch, submit
from recomputed._report.report import Report
from recomputed._report.summary import summarize
from recomputed._step import hooks, ranks
from recomputed._step.block import Block
from recomputed._step.managing import checked_device
from recomputed._step.steps import Steps
from recomputed._step.suspicion import Suspicion
from recomputed._step.tasks import current_owner
from recomputed._step.worker import Worker


class RecomputeScheduler:
    """Keeps, recomputes or offloads each tensor that autograd saves, so that a step stays within a budget.

    One outermost `with scheduler:` is one step, with any number of forwards and backwards.

    Args:
        budget: A `MemoryBudget`, or a size such as `"20GiB"` for its `total`. By default, `"90%"`.
        policy: Called with each `SavedActivation`. It returns a `CheckpointPolicy` member, or `None` to leave
            the choice to the planner. `PREFER_*` is followed where that is safe and fits. `MUST_*` is
            followed, or raises.
        side_stream: Whether replays on an accelerator may run ahead on a stream of their own.
    """

    def __init__(
        self,
        budget: MemoryBudget | int | str | None = None,
        *,
        policy: Policy | None = None,
        side_stream: bool = True,
    ) -> None:
        if policy is not None and not callable(policy):
            raise TypeError(f"policy must be a function, not {policy!r}. Try `lambda saved: {policy}`.")
        if not isinstance(side_stream, bool):
            raise TypeError(f"side_stream must be True or False, not {side_stream!r}.")
        self._budget = budget if isinstance(budget, MemoryBudget) else MemoryBudget(total=budget)
        self._steps = Steps(self._budget, policy, side_stream=side_stream)
        self._suspicion = Suspicion(self._steps.runtimes)
        self._steps.before_step = self._suspicion.before_step
        self._policy, self._side_stream = policy, side_stream
        self._regions = AutomaticRegions()
        self._block: Block | None = None
        #: By task or thread, the entries that have joined an open block. A child's may outlast that block.
        self._joined: collections.Counter[object] = collections.Counter()
        self._entering = threading.Lock()
        self._backward_worker = Worker("recomputed-backward")
        self._closed = False

    @property
    def budget(self) -> MemoryBudget:
        return self._budget

    def __reduce__(self) -> tuple[Callable[..., Self], tuple[MemoryBudget]]:
        """A copy, or one sent to another process, has the same settings and no history."""
        return functools.partial(type(self), policy=self._policy, side_stream=self._side_stream), (
            self._budget,
        )

    def __enter__(self) -> Self:
        self._check_open()
        check_torch()
        outer = hooks.current_block()
        if outer is not None and outer is self._block:
            self._joined[current_owner()] += 1
            return self
        # A task or thread that was started inside a block may have a step of its own.
        if outer is not None and (outer.owner is current_owner() or hooks.is_on_whole_thread(outer)):
            raise RuntimeError(
                "A RecomputeScheduler was entered inside another one's block. One budget has to cover "
                "the whole step: use the outer scheduler, or leave its block first."
            )
        ranks.before_block(self._steps.listeners)
        if self._block is None and self._budget.total is not None:
            place_workspaces()
        block = Block(self._steps)
        try:
            with self._entering:
                if self._block is not None and self._block.is_open:
                    raise RuntimeError(
                        "This RecomputeScheduler is in use by another thread or task. Give each its own."
                    )
                self._block, self._steps.last, last = block, None, self._steps.last
            self._suspicion.before_block()
            hooks.open_block(block)
            self._regions.begin_block(block, last)
            if (device := self._steps.managed_device) is not None:
                # The first op to need a gradient would come too late: its weight has to be brought in before.
                block.guess_step(device)
        except BaseException:
            hooks.close_block(block)
            block.end(None)
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._joined and (owner := current_owner()) in self._joined:
            self._joined[owner] -= 1
            if not self._joined[owner]:
                del self._joined[owner]
            return
        block = self._block
        assert block is not None
        try:
            hooks.close_block(block)
            block.end(error)
            if error is None and not block.is_async:
                self._steps.listeners.wait()
        except BaseException as interruption:
            # Ctrl-C may have cut either call short, and both can be repeated.
            hooks.close_block(block)
            block.end(interruption)
            # A rehearsal fails only at its end, when all ranks have got there.
            if error is not None or not self._steps.is_rehearsal:
                ranks.after_failure(interruption, block)
            raise
        ranks.after_failure(error, block)

    async def __aenter__(self) -> Self:
        self._steps.listeners.use_running_loop()
        self.__enter__()
        if self._block is not None and current_owner() not in self._joined:
            self._block.is_async = True
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        block = None if current_owner() in self._joined else self._block
        self.__exit__(kind, error, traceback)
        if error is None and block is not None:
            try:
                await self._steps.listeners.wait_async()
            except Exception as failure:
                ranks.after_failure(failure, block)
                raise
            finally:
                self._steps.listeners.cancel()

    def manage(
        self,
        *modules_and_optimizers: torch.nn.Module | torch.optim.Optimizer,
        device: torch.device | str | int | None = None,
    ) -> None:
        """Have `total` cover the whole training loop, which needs no other change.

        From now on optimizer state, then gradients, then weights move to a tier as far as the budget needs.
        All of them can be read and written at any time. A later call adds to what is managed.

        Args:
            device: Move them there, as `module.to(device)` would, but without their ever having to fit.
                Optimizers keep their parameters.

        Raises:
            BudgetError: They cannot fit with the tiers that the budget has. Nothing has been changed.
        """
        self._check_open()
        check_torch()
        if self._budget.total is None:
            raise ValueError(
                "manage() needs a budget with a total, since activations= does not count weights, gradients "
                'or optimizer state. Try MemoryBudget(total="8GiB", disk="50GiB").'
            )
        if hooks.current_block() is not None:
            raise RuntimeError("manage() was called inside a scheduler's block. Call it before the loop.")
        self._steps.manage(modules_and_optimizers, None if device is None else checked_device(device))

    def prefetch(self) -> Prefetch:
        """Start, within the budget, the reloads and replays that backward needs first. Returns at once."""
        return self._prefetch(None)

    def _prefetch(self, scope: str | None) -> Prefetch:
        self._check_open()
        return prefetch(self._steps, scope)

    def pending(self) -> list[PendingTensor]:
        """What the last step's backward will need and the device lacks, most urgent first."""
        self._check_open()
        return pending(self._steps.last)

    def submit(
        self,
        handle: PendingTensor | RecomputeHandle,
        priority: int | None = None,
        *,
        session_id: Hashable = None,
    ) -> Prefetch:
        """Queue one tensor, or all that a region has saved, to be brought back. Returns at once.

        Args:
            handle: From `pending`, or from `recompute_handle_collector_ctx`.
            priority: The lowest goes first, and may evict what is less urgent. By default, the handle's own.
            session_id: Clearing that session cancels the work, and frees what it has brought back.
        """
        self._check_open()
        return submit(self._steps, handle, priority, session_id)

    async def backward(
        self,
        loss: torch.Tensor,
        gradient: torch.Tensor | None = None,
        *,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Sequence[torch.Tensor] | None = None,
    ) -> None:
        """`loss.backward(...)` without blocking the loop. If cancelled, it waits for backward to stop."""
        self._check_open()
        if not isinstance(loss, torch.Tensor):
            raise TypeError(f"backward() needs the loss tensor, not {type(loss).__name__}.")
        self._steps.listeners.use_running_loop()
        call = functools.partial(loss.backward, gradient, retain_graph, create_graph, inputs)
        await run_backward(self._backward_worker, loss, call)
        if (step := self._steps.last) is not None:
            step.runtime.service.resume()
        await self._steps.listeners.wait_async()

    def register_prefetch_hook(self, hook: Callable[[PrefetchEvent], object]) -> RemovableHandle:
        """Call `hook`, a plain or `async` function, for each finished reload or replay."""
        if not callable(hook):
            raise TypeError(f"The hook must be a function, not {type(hook).__name__}.")
        return self._steps.listeners.register(hook)

    def report(self) -> Report:
        """What the last step did, or has done so far."""
        step = self._steps.last
        return Report() if step is None else step.engine.inspect(summarize, step)

    def close(self) -> None:
        """Release threads, pools and files, and bring managed tensors back if the device has room.

        Dropping the scheduler does the same, but leaves managed tensors where they are. They stay usable.
        """
        self._closed = True
        ranks.close(self._steps.listeners)
        self._backward_worker.close()
        self._suspicion.close()
        self._steps.close()

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("This RecomputeScheduler has been closed. Make a new one.")
