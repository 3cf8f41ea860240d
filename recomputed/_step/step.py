"""One step on one device. The engine does the work for each op and saved tensor, and this the rest."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch.utils.checkpoint import CheckpointError, CheckpointPolicy

from offload.device import Stopwatch
from recomputed import _compat
from recomputed._budget.modules import ModuleNames
from recomputed._budget.peak import PeakWatch
from recomputed._graph.log import Log
from recomputed._memory.packed import Distributed, Followed, Kept, is_borrowed
from recomputed._memory.policies import POLICIES, Policy, SavedActivation, ask
from recomputed._native import build
from recomputed._record.ops import Op
from recomputed._record.traits import is_parameter
from recomputed._step.jobs import Job
from recomputed._step.runtime import Runtime
from recomputed._step.slowdown import warn_if_thrashing


class Saved(Protocol):
    """What autograd holds in place of a tensor that the engine has taken (`_native/engine/saved.h`)."""

    def unpack(self) -> torch.Tensor: ...

    def load(self) -> torch.Tensor:
        """Like `unpack`, but it may have been written since."""

    def is_dropped(self) -> bool: ...


def keep(tensor: torch.Tensor) -> Kept:
    return Followed(tensor, views_a_weight=is_parameter(tensor) and _compat.base_or_self(tensor).is_leaf)


def _is_distributed_activation(tensor: torch.Tensor) -> bool:
    return _compat.is_distributed_type(type(tensor)) and not is_parameter(tensor) and not vars(tensor)


class Step:
    def __init__(self, runtime: Runtime, policy: Policy | None, previous: Step | None) -> None:
        written_bytes = runtime.written_bytes
        self.runtime, self.policy, self.engine = runtime, policy, runtime.engine
        self.torch_device = runtime.device.torch_device
        #: The engine's side of it (`_native/engine/step.h`).
        self.native: Any = runtime.begin_step(self, has_policy=policy is not None)
        self.log: Log = runtime.log
        self.stats, self.transfers, self.advice = runtime.stats, runtime.transfers, runtime.advice
        #: What had been written when it began, and when the first step since the optimizer's last did.
        self.written_before = self.written_before_loop = written_bytes
        if previous is not None and previous.peaks is not None and not previous.peaks.has_updated:
            self.written_before_loop = previous.written_before_loop
        self.current_module = ModuleNames(runtime.limit.census).current
        #: Set by its block.
        self.peaks: PeakWatch | None = None
        #: What the program has put in the queue, for as long as any of its tensors is saved.
        self.submitted: list[Job] = []
        self._has_side_stream: bool = self.engine.has_side_stream
        #: Times its backward, while it is open whether the side stream pays.
        self._stopwatch: Stopwatch | None = None
        runtime.current_step = weakref.ref(self)
        runtime.steps.add(self)

    @property
    def is_valid(self) -> bool:
        """False once it has ended in an exception, and its saved tensors are gone."""
        return bool(self.native.is_valid)

    @property
    def is_usable(self) -> bool:
        return self.is_valid and not self.engine.is_interrupted

    @property
    def may_save_in_backward(self) -> bool:
        """The first steps show whether a hook does. Custom code always may."""
        return self.advice.is_timing or self.native.has_custom_code or self.engine.has_saved_in_backward

    @property
    def _is_current(self) -> bool:
        """Its graph can still be used after another step has begun."""
        return self.runtime.current_step() is self

    # Forward

    def pack(
        self, tensor: torch.Tensor, policy: CheckpointPolicy | None = None, position: int = -1
    ) -> Saved | Kept:
        """`position` is its place among the tensors that the innermost open region saves."""
        if type(tensor) is not torch.Tensor and _is_distributed_activation(tensor):
            # A region's replay would save the wrapper, so only recorded ops can rebuild what is inside.
            pack = functools.partial(self.pack, policy=policy)
            return Distributed(tensor, build.load().witness(tensor), pack)  # type: ignore[return-value]
        number = 0 if policy is None else POLICIES.index(policy)
        saved = None if is_borrowed(tensor) else self.native.pack(tensor, number, position)
        return keep(tensor) if saved is None else saved

    @_compat.never_compiled
    def ask_policy(self, label: object, tensor: torch.Tensor, nbytes: int) -> int:
        assert self.policy is not None
        op = label.func if isinstance(label, Op) else None
        return POLICIES.index(ask(self.policy, SavedActivation(op, tensor.shape, tensor.dtype, nbytes)))

    def hint(self, tensors: Sequence[torch.Tensor], policy: CheckpointPolicy) -> None:
        """For if these come to be saved."""
        self.native.hint(tensors, POLICIES.index(policy))

    def lacks_room_for_loss(self, logits: torch.Tensor) -> bool:
        """Whole, a cross-entropy needs three tensors of this size at once."""
        if logits.device != self.torch_device or not self.native.in_ordinary_code:
            return False
        self.stats.logit_bytes, limit = logits.nbytes, self.runtime.limit
        if self.log.was_limited:
            return True
        limit.look(self.engine.measured_bytes, self.log.clock)
        return bool(3 * logits.nbytes > limit.ceiling_bytes - self.engine.used_bytes)

    # Backward

    @_compat.never_compiled
    def enter_backward(self) -> None:
        """The engine calls this at the first unpack of each backward call."""
        _compat.call_after_backward(self._end_backward)
        pattern, runtime, log = self.advice.pattern, self.runtime, self.log
        is_on_trial = pattern is not None and not (self.advice.is_timing or pattern.side_stream.is_over)
        if is_on_trial and runtime.may_use_side_stream and log.has_evicted and self._stopwatch is None:
            self._stopwatch = runtime.device.start_stopwatch()
        if self._is_current:
            runtime.limit.enter_backward(self.engine.measured_bytes, log.clock, was_short=log.has_evicted)
            if self.peaks is not None:
                self.peaks.sample()

    @_compat.never_compiled
    def _end_backward(self) -> None:
        runtime = self.runtime
        self.native.end_backward()
        if self._stopwatch is not None:
            self._stopwatch.stop()
        self._finish_checks()
        if self._is_current:
            runtime.limit.end_backward(self.log.clock)
            if self.peaks is not None:
                self.peaks.end_backward()
            if not runtime.has_warned_of_thrashing:
                runtime.has_warned_of_thrashing = self.engine.inspect(warn_if_thrashing, self)
        self._tidy_up()

    def note_submitted(self, job: Job) -> None:
        if len(self.submitted).bit_count() == 1:
            self.submitted = [each for each in self.submitted if any(v.is_saved for v in each.values)]
        self.submitted.append(job)

    def restore(self, values: list[Any]) -> list[object]:
        """Bring back those of the engine's values that there is room for. Returns all that were absent."""
        if not self.is_valid:
            return []
        self.native.end_forward()
        absent = [value for value in values if value.is_absent]
        self.native.restore(absent)
        return absent

    def evict(self, restored: list[object]) -> None:
        if restored and self.is_valid:
            self.native.evict(restored[::-1])

    # The end

    def end_block(self) -> None:
        self.native.end_block()
        self._finish_checks()
        self._tidy_up()
        self.runtime.service.end_step()

    def _finish_checks(self) -> None:
        try:
            if self.engine.has_pending_checks:
                self.engine.finish_checks()
        except CheckpointError:
            # The wrong bytes are in the table by now, and another backward would use them unchecked.
            self.abandon()
            raise

    def _tidy_up(self) -> None:
        runtime = self.runtime
        if self.log.has_evicted and not (runtime.device.is_accelerator or self.native.has_saves):
            # The optimizer comes next, and its large blocks would come on top of what malloc has kept.
            self.engine.run(runtime.limit.trim, self.engine.measured_bytes)
        runtime.check_invariants()

    def abandon(self) -> None:
        self.runtime.has_succeeded = False
        self.native.abandon()
        self.runtime.service.end_step()

    def pass_on(self) -> None:
        """Teach the steps to come. Call it when the next begins, as backward may follow the block."""
        pattern, log = self.advice.pattern, self.log
        if (
            pattern
            and self._stopwatch is not None
            and log.signature == pattern.signature
            and log.replayed_ops
        ):
            pattern.side_stream.add(self._has_side_stream, self._stopwatch, self.native.scale)
        self.runtime.has_run_collective |= self.native.has_run_collective
        self.runtime.learner.learn(self.advice, log, self.native.scale, self.stats.seconds("stall"))
