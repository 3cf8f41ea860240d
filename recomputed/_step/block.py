"""One outermost `with scheduler:`."""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy

from offload.errors import is_out_of_memory
from recomputed import _compat
from recomputed._compat import groups
from recomputed._compat.patches import Patch
from recomputed._memory.packed import Followed, Packed
from recomputed._memory.policies import POLICIES
from recomputed._native import build, pool
from recomputed._record.function_call import FunctionCall
from recomputed._step import pressure
from recomputed._step.retrying import BLOCK_KEY, retry_unrecorded_ops
from recomputed._step.step import Step
from recomputed._step.steps import Steps
from recomputed._step.tasks import current_owner, in_block

# Scalars and index lists on the host are normal beside an accelerator.
_NOTABLE_BYTES = 1 << 20
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class Block:
    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        self.is_open = True
        #: Whether its end awaits the prefetch hooks, rather than block on them.
        self.is_async = False
        self.is_pipeline = False
        #: Begun at the first tensor that is large or needs a gradient. The latter names the compute device.
        self.step: Step | None = None
        #: Where the engine finds it.
        self.slot = build.load().Slot()
        #: The task or thread that has opened it. Others may be at work in it too.
        self.owner = current_owner()
        #: What `in_block` holds in those, and what it held before.
        self.token, self.outer_token = weakref.ref(self), in_block.get()
        self.threads = {threading.get_ident()}
        #: The recorder follows one thread at a time. Each holds this for an op, a Function or a region.
        self.turn = threading.RLock()
        #: The outermost custom Function that is being recorded.
        self.function: FunctionCall | None = None
        self._is_unrecorded = False
        self._scope: str | None = None
        self._scope_policy: CheckpointPolicy | None = None
        self._begun: list[Step] = []
        self._passed_over: set[torch.device] = set()
        self._cleanup = contextlib.ExitStack()
        self._patches = contextlib.ExitStack()
        #: Called for each value that the step holds, and has no recipe for.
        self.on_stuck: Callable[[Block, Step, Any], None] | None = None
        self._has_backed_off: bool | None = None

    def step_for(self, tensor: torch.Tensor) -> Step | None:
        """The step, moved to the tensor's device if that is the first, or the first accelerator."""
        device = tensor.device
        current = self.step.torch_device if self.step else None
        if device == current or device in self._passed_over:
            self.slot.is_guess &= device != current
            return self.step
        if current is None or current.type == "cpu" or self.slot.is_guess:
            step = self.steps.begin(device)
            if step is not None:
                self._adopt(step)
                self.slot.is_guess = False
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

    def guess_step(self, device: torch.device) -> None:
        if (step := self.steps.begin(device)) is not None:
            self._adopt(step)

    def _adopt(self, step: Step) -> None:
        if self.step is not None:
            # `total` is the compute device's. It was not meant for the host, where the step began.
            self._cleanup.close()
            self.step.runtime.peaks.total_bytes = None
        self.step = step
        self._begun.append(step)
        self.slot.fill(step.native)
        step.native.in_unrecorded_code = self._is_unrecorded
        if self.on_stuck is not None:
            step.native.call_when_stuck(functools.partial(self.on_stuck, self, step))
            self._patches.callback(step.native.call_when_stuck, None)
        self.set_scope(self._scope, self._scope_policy)
        monitor, step.peaks = step.runtime.limit.monitor, step.runtime.peaks
        if step.runtime.state is not None:
            self._cleanup.callback(step.runtime.state.end_block)
        if step.runtime.device.is_accelerator:
            retry_unrecorded_ops()
        if monitor is not None:
            self._cleanup.enter_context(pool.asking(self._make_room))
            self._cleanup.enter_context(step.runtime.device.capped(monitor.total_bytes))
        step.peaks.begin_step(monitor.total_bytes if monitor else None)

    def _make_room(self, nbytes: int, cap_bytes: int, is_own_work: bool) -> None:
        """Another thread's allocation, such as a data loader's, is not this step's to refuse."""
        is_ours = threading.get_ident() in self.threads or _compat.get_inherited(BLOCK_KEY) is self
        if is_ours and self.is_open and self.step is not None and self.step.is_usable:
            pressure.make_room(self.step.runtime, nbytes, cap_bytes, is_own_work=is_own_work)

    def involves_other_ranks(self) -> bool:
        """As far as this step and the earlier ones show."""
        return self.is_pipeline or any(
            step.runtime.has_run_collective
            or step.native.has_run_collective
            or any(map(groups.spans_ranks, list(step.runtime.limit.census.models.values())))
            for step in self._begun
        )

    def note_out_of_memory(self) -> None:
        """An op that could not be tried again has run out of memory."""
        if self.step is not None and self._has_backed_off is None:
            self._has_backed_off = self.step.is_valid and pressure.back_off(
                self.step.runtime, pressure.shrink
            )

    def set_scope(self, scope: str | None, policy: CheckpointPolicy | None = None) -> None:
        """Name the values made from now on, for profiler labels and for a prefetch of just those.

        `policy` goes to each of them that gets no other.
        """
        self._scope, self._scope_policy = scope, policy
        if self.step is not None:
            self.step.native.set_scope(scope, POLICIES.index(policy))

    @contextlib.contextmanager
    def unrecorded(self) -> Iterator[None]:
        """The ops in the meantime get no recipes."""
        before = self._is_unrecorded
        try:
            self._set_unrecorded(True)
            yield
        finally:
            self._set_unrecorded(before)

    def _set_unrecorded(self, is_unrecorded: bool) -> None:
        self._is_unrecorded = is_unrecorded
        if self.step is not None:
            self.step.native.in_unrecorded_code = is_unrecorded

    @_compat.never_compiled
    def enter_excluded(self, name: str, arguments: object, undo: contextlib.ExitStack) -> None:
        self.note_exclusion(name)
        if self.step is not None:
            leaves, _ = _compat.tree_flatten(arguments)
            self.step.native.disturb([leaf for leaf in leaves if isinstance(leaf, torch.Tensor)])
        undo.enter_context(self.unrecorded())

    def note_exclusion(self, name: str, reason: str | None = None) -> None:
        if self.step is not None:
            obstacle = f"it calls {name}, which is excluded"
            self.step.native.forbid_replay(obstacle)
            self.step.log.obstacle = f"{name} is excluded" + (f", as {reason}" if reason else "")
            if self.function is not None:
                self.function.obstacle = obstacle

    def at_end(self, callback: Callable[[], object]) -> None:
        self._patches.callback(callback)

    def until_end(self, patch: Patch) -> None:
        self._patches.enter_context(patch.applied())

    def note_dtensors(self, tensors: list[torch.Tensor]) -> None:
        """An op on these is about to become ops on their shards."""
        for tensor in tensors:
            if (shard := _compat.shard_of(tensor)) is tensor or not _compat.is_ordinary(shard):
                continue
            if self.slot.is_guess and tensor.requires_grad and torch.is_grad_enabled():
                self.step_for(shard)
            if self.step is not None and isinstance(tensor, torch.nn.Parameter):
                self.step.native.track_shard(shard, tensor)

    def pack(self, tensor: torch.Tensor) -> Packed:
        step = self.step
        if (step is None or tensor.device != step.torch_device) and type(tensor) in _PLAIN_TYPES:
            step = self.step_for(tensor)
        return Followed(tensor) if step is None else step.pack(tensor)

    def end(self, error: BaseException | None) -> None:
        with self.turn, self._cleanup, self._patches:
            self.is_open = self.slot.is_open = False
            self.owner = None
            if self.step is not None:
                self._cleanup.callback(self.step.runtime.peaks.end_block, has_failed=error is not None)
            if error is None:
                for step in self._begun:
                    if not step.engine.is_inherited:
                        step.end_block()
            else:
                try:
                    self._explain(error)
                finally:
                    self.abandon()

    def abandon(self) -> None:
        self.steps.listeners.cancel()
        for step in self._begun:
            if not step.engine.is_inherited:
                step.engine.activity += 1
                step.runtime.recover()
                step.abandon()

    def _explain(self, error: BaseException) -> None:
        if is_out_of_memory(error) and self.step is not None:
            self.note_out_of_memory()
            if self.step.runtime.limit.monitor is not None:
                raise pressure.explain(
                    self.step.runtime, error, has_backed_off=bool(self._has_backed_off)
                ) from error
        if isinstance(error, RuntimeError) and "saved tensor hooks" in str(error):
            error.add_note(
                "RecomputeScheduler works through saved-tensor hooks, which torch.func.grad, vjp, jacrev and "
                "hessian do not support. Call them outside the `with` block, or use torch.autograd.grad."
            )
