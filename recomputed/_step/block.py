"""One outermost `with scheduler:`."""

from __future__ import annotations

import contextlib
import warnings

import torch
from torch.utils.checkpoint import CheckpointPolicy

from recomputed._budget.sizes import format_bytes
from recomputed._errors import BudgetError
from recomputed._step.saved import Kept, Packed
from recomputed._step.step import Step
from recomputed._step.steps import Steps

# Scalars and index lists on the host are normal beside an accelerator.
_NOTABLE_BYTES = 1 << 20
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class Block:
    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        self.depth = 1
        self.is_open = True
        #: Whether its end awaits the prefetch hooks, rather than block on them.
        self.is_async = False
        #: Begun at the first tensor that needs a gradient, which is what names the compute device.
        self.step: Step | None = None
        self._scope: str | None = None
        self._scope_policy: CheckpointPolicy | None = None
        self._begun: list[Step] = []
        self._passed_over: set[torch.device] = set()
        self._cleanup = contextlib.ExitStack()

    def step_for(self, tensor: torch.Tensor) -> Step | None:
        """The step, moved to the tensor's device if that is the first, or the first accelerator."""
        device = tensor.device
        current = self.step.tape.torch_device if self.step else None
        if device == current or device in self._passed_over:
            return self.step
        if current is None or current.type == "cpu":
            step = self.steps.begin(device)
            if step is not None:
                self._adopt(step)
                return step
        if device.type not in ("cpu", "meta") and tensor.numel() * tensor.element_size() >= _NOTABLE_BYTES:
            self._passed_over.add(device)
            warnings.warn(
                f"Tensors saved on {device} are kept, and are not counted: a scheduler manages the CPU or "
                "one CUDA device. Use one process for each device.",
                RuntimeWarning,
                stacklevel=2,
            )
        return self.step

    def _adopt(self, step: Step) -> None:
        self.step = step
        self._begun.append(step)
        self.set_scope(self._scope, self._scope_policy)
        if step.ledger.monitor is not None:
            self._cleanup.enter_context(step.runtime.device.capped(step.ledger.monitor.total_bytes))

    def set_scope(self, scope: str | None, policy: CheckpointPolicy | None = None) -> None:
        """Name the values made from now on, for profiler labels and for a prefetch of just those.

        `policy` goes to each of them that gets no other.
        """
        self._scope, self._scope_policy = scope, policy
        if self.step is not None:
            self.step.tape.scope, self.step.scope_policy = scope, policy
            if policy is not None:
                self.step.steer()

    def pack(self, tensor: torch.Tensor) -> Packed:
        step = self.step
        if (step is None or tensor.device != step.tape.torch_device) and type(tensor) in _PLAIN_TYPES:
            step = self.step_for(tensor)
        if step is None:
            return Kept(tensor)
        return step.pack(tensor) if step.coast is None else step.coast.pack(step, tensor)

    def end(self, error: BaseException | None) -> None:
        self.is_open = False
        with self._cleanup:
            if error is None:
                for step in self._begun:
                    step.runtime.run(step.end_block)
            else:
                self.abandon()
                self._explain(error)

    def abandon(self) -> None:
        self.steps.listeners.cancel()
        for step in self._begun:
            if not step.runtime.is_inherited:
                step.runtime.activity += 1
                step.runtime.recover()
                step.runtime.run(step.abandon)

    def _explain(self, error: BaseException) -> None:
        monitor = self.step and self.step.ledger.monitor
        if isinstance(error, torch.OutOfMemoryError) and monitor:
            raise BudgetError(
                f"An op ran out of memory under total={format_bytes(monitor.total_bytes)}, with nothing left "
                f"to evict for it. Raise total, shrink the batch, or set activations lower. ({error})"
            ) from error
        if isinstance(error, BudgetError) and self.step is not None and self.step.past_coast is not None:
            error.add_note(
                "The steps before this one had room to spare, so its start was not recorded, and could not "
                "be recomputed. If you run it again, all of it will be recorded."
            )
        if isinstance(error, RuntimeError) and "saved tensor hooks" in str(error):
            error.add_note(
                "RecomputeScheduler works through saved-tensor hooks, which torch.func.grad, vjp, jacrev and "
                "hessian do not support. Call them outside the `with` block, or use torch.autograd.grad."
            )
