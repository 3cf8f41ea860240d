"""One step on one device. Each event goes to the native path while that follows, and else to the ledger."""

from __future__ import annotations

import enum
import functools
import logging
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.utils.checkpoint import CheckpointError, CheckpointPolicy

from offload.device import Stopwatch
from recomputed import _compat
from recomputed._budget.modules import ModuleNames
from recomputed._budget.peak import PeakWatch
from recomputed._graph.log import Log, ValueInfo
from recomputed._graph.rows import Context, Row
from recomputed._memory import invariants
from recomputed._memory.packed import Followed, Kept, is_borrowed
from recomputed._memory.queue import Queue
from recomputed._memory.values import ABSENT, POLICIES, TrackedStorage, Value
from recomputed._plan.pattern import Script
from recomputed._record import functions
from recomputed._record.function_call import FunctionCall
from recomputed._record.recorder import Recorder
from recomputed._record.region_recipe import RegionCall
from recomputed._record.storages import Storages
from recomputed._record.traits import is_parameter
from recomputed._step import backward, forward
from recomputed._step.caller import current_caller
from recomputed._step.native_run import NativeRun
from recomputed._step.runtime import Runtime
from recomputed._step.saved import Policy, Saved, Taken
from recomputed._step.slowdown import warn_if_thrashing

_T = TypeVar("_T")
_log = logging.getLogger("recomputed")


class Phase(enum.Enum):
    #: It follows the script of an earlier step, in C++.
    NATIVE = enum.auto()
    #: The ledger decides.
    PYTHON = enum.auto()
    #: Another step has begun. Its graph can still be used.
    PAST = enum.auto()
    #: It ended in an exception, and its saved tensors are gone.
    ABANDONED = enum.auto()


def keep(tensor: torch.Tensor) -> Kept:
    return Followed(tensor, views_a_weight=is_parameter(tensor) and _compat.base_or_self(tensor).is_leaf)


class Step:
    def __init__(self, runtime: Runtime, policy: Policy | None, lookahead: int) -> None:
        self.runtime, self.policy, self.lookahead = runtime, policy, lookahead
        self.log = Log()
        runtime.begin_step(self.log)
        runtime.current_step = weakref.ref(self)
        runtime.steps.add(self)
        self.ledger, self.table = runtime.ledger, runtime.ledger.table
        self.stats, self.transfers, self.advice = self.table.stats, self.table.transfers, self.ledger.advice
        self.storages = Storages(self.ledger, self.log)
        self.recorder = Recorder(self.storages, runtime.run)
        self.disk_bytes_before = runtime.store.disk_bytes_written
        self.saved_storages: dict[TrackedStorage, None] = {}
        #: Weights that a worker has read while the program ran, and may have been writing.
        self.read_in_background: set[Value] = set()
        self.scope_policy: CheckpointPolicy | None = None
        self.module_names = ModuleNames(self.ledger.limit.census)
        #: Set if the step is a scheduler's.
        self.peaks: PeakWatch | None = None
        self.queue: Queue | None = None
        self._backward_id = -1
        self.has_side_stream = self.table.streams.has_side
        #: Times a native step's backward, while it is open whether the side stream pays.
        self._stopwatch: Stopwatch | None = None
        #: Set for as long as the phase is `NATIVE`, and kept if the step ends that way.
        self.native = NativeRun.begin(self)
        self.phase = Phase.PYTHON if self.native is None else Phase.NATIVE
        #: For the report.
        self.path = "python" if self.native is None else "native"

    def _move_to(self, phase: Phase) -> None:
        if phase.value <= self.phase.value:
            raise AssertionError(f"a step cannot go from {self.phase.name} to {phase.name}")
        self.phase = phase

    @property
    def is_valid(self) -> bool:
        return self.phase is not Phase.ABANDONED and self.ledger is self.runtime.ledger

    @property
    def may_save_in_backward(self) -> bool:
        return self.phase is not Phase.NATIVE or self.native is None or self.native.script.saves_in_backward

    @property
    def has_saves(self) -> bool:
        return bool(self.saved_storages or (self.native is not None and self.native.run.has_saves))

    @property
    def is_spent(self) -> bool:
        """Whether a backward has run, and has left nothing to rebuild."""
        return self._backward_id != -1 and not self.has_saves

    def reads_in_place(self, storage: torch.UntypedStorage, tensor: torch.Tensor) -> bool:
        """Whether replays may come to read the program's own memory there: a weight's, or an input's."""
        if isinstance(tensor, torch.nn.Parameter) or storage in self.ledger.verifier.weights:
            return True
        if (native := self.native) is not None:
            return bool(native.run.is_lent(storage))
        tracked = self.storages.find(storage)
        return tracked is not None and tracked.value.is_lent

    def suspect_writes(self) -> None:
        """The program is about to get a way to write memory unseen. Any thread may call it."""
        verifier = self.ledger.verifier
        with self.runtime.lock:
            # What a replay or a kernel does to its own tensors is that code's business.
            is_inside = self.runtime.is_working or (self.native and self.native.run.is_inside_event)
            if not (is_inside or verifier.suspects_writes or self.runtime.is_interrupted):
                if verifier.has_dropped_unchecked:
                    self.leave_script("the program has taken a way to write unseen")
                self.runtime.run(verifier.suspect_writes, self.table)

    def infos(self) -> list[ValueInfo]:
        return self.log.infos if self.native is None else self.native.infos()

    # The two paths

    def _event(
        self, kind: Row, a: int, b: int, tensors: Sequence[torch.Tensor], work: Callable[..., Any], *args: Any
    ) -> Any:
        """`work(step, tensors, *args)` is the event on the Python path."""
        if self.phase is Phase.NATIVE:
            assert self.native is not None
            result = self.native.run.event(self, kind, a, b, tensors)
            if not self.native.run.is_on_script:
                self.native.note_last_event(kind, result, args)
                self.hand_over()
            elif kind is not Row.PACK:
                self.native.note_last_event(kind, result, args)
            if result is not False:
                return None if result is True else result
        return self._run(self._record, kind, a, b, tensors, work, args)

    def _record(
        self, kind: Row, a: int, b: int, tensors: Sequence[torch.Tensor], work: Callable[..., _T], args: Any
    ) -> _T:
        self.storages.log_event(kind, a, b, tensors)
        return work(self, tensors, *args)

    def _run(self, work: Callable[..., _T], *args: Any) -> _T:
        if self.phase is Phase.PAST:
            return self.run_unscripted("an earlier step's graph was used", work, *args)
        return self.runtime.run(work, *args)

    def hand_over(self, *, makes_room: bool = True) -> None:
        """Give the ledger all that the native path has, with the whole log."""
        if self.phase is Phase.NATIVE and not self.runtime.is_inherited:
            self.runtime.run(self._hand_over, makes_room)

    def _hand_over(self, makes_room: bool) -> None:
        native = self.native
        if self.phase is Phase.NATIVE and native is not None:
            self._move_to(Phase.PYTHON)
            self.path = "native" if native.run.is_at_end and native.run.is_on_script else "mixed"
            _log.debug("the step leaves its script before %s", native.next_row())
            native.hand_over(self)
            if not self.ledger.limit.outlook.in_backward:
                self.ledger.limit.outlook.repeat([])
            self.native = None
            if makes_room and self.ledger.room_bytes < 0:
                self.ledger.make_room(0)

    def leave_script(self, obstacle: str) -> None:
        """Something is about to happen that the log has no rows for."""
        self.hand_over()
        self.log.close(obstacle)

    def run_unscripted(self, obstacle: str, work: Callable[..., _T], *args: Any) -> _T:
        current = self.runtime.current_step()
        if current is not None:
            current.leave_script(obstacle)
        return self.runtime.run(work, *args)

    # Forward

    def pack(
        self, tensor: torch.Tensor, policy: CheckpointPolicy | None = None, position: int = -1
    ) -> Taken | Kept:
        """`position` is its place among the tensors that the innermost open region saves."""
        runtime = self.runtime
        runtime.activity += 1
        if runtime.listeners.failures:
            runtime.listeners.raise_failure()
        tensors = () if is_borrowed(tensor) else (tensor,)
        number = 0 if policy is None else POLICIES.index(policy)
        saved: Taken | None = self._event(Row.PACK, number, position, tensors, forward.pack, policy, position)
        return keep(tensor) if saved is None else saved

    def note_function(self, tensors: Sequence[torch.Tensor]) -> None:
        """A custom Function that is not recorded gets these. Its kernels may write them."""
        if tensors:
            self._event(Row.FUNCTION, 0, 0, tensors, lambda step, tensors: step.recorder.disturb(tensors))

    def enter_function(self, call: FunctionCall, *, is_trusted: bool) -> None:
        def enter(step: Step, _: object) -> None:
            functions.enter(step.storages, call, is_trusted=is_trusted)

        self._event(Row.ENTER_FUNCTION, call.code.index, 0, call.tensors, enter)
        log = self.log
        counts = (log.storage_count, log.recipe_count) if self.native is None else self.native.run.counts()
        call.storages_before, call.recipes_before = counts[:2]
        self.storages.function = call
        self.set_place(Context.IN_OPAQUE_FUNCTION if call.code.has_kernels else Context.IN_PLAIN_FUNCTION)

    def leave_function(self, call: FunctionCall) -> None:
        if call.code.has_kernels:
            call.note_views()
            event = len(call.operands), bool(call.obstacle), call.event_tensors
        else:
            event = 0, False, call.tensors + call.results
        self._event(
            Row.LEAVE_FUNCTION, *event, lambda step, _, call: functions.leave(step.storages, call), call
        )
        self.storages.function = None

    def end_function(self, call: FunctionCall) -> None:
        has_raised, self.storages.function = self.storages.function is call, None
        self.set_place(0)
        if has_raised and self.is_valid and not self.runtime.is_interrupted:
            # It may have written its arguments half way.
            self.note_function(call.tensors)

    def set_place(self, place: int) -> None:
        """`place` is the bit of `Context` that says where the next ops stand, or 0."""
        self.storages.place = int(place)
        if self.native is not None:
            self.native.run.place = int(place)

    def lacks_room_for_loss(self, logits: torch.Tensor) -> bool:
        """Whole, a cross-entropy needs three tensors of this size at once."""
        if logits.device != self.storages.torch_device or self.storages.place:
            return False
        self.stats.logit_bytes, native = logits.nbytes, self.native
        if self.stats.was_limited if native is None else native.script.was_limited and native.run.has_evicted:
            return True
        limit, used_bytes = (
            self.ledger.limit,
            self.table.used_bytes + (native.run.used_bytes if native else 0),
        )
        limit.look(used_bytes, self.stats.clock if native is None else native.run.clock, force=True)
        return 3 * logits.nbytes > limit.ceiling_bytes - used_bytes

    def hint(self, tensors: Sequence[torch.Tensor], policy: CheckpointPolicy) -> None:
        """For if these come to be saved."""
        self._event(Row.HINT, POLICIES.index(policy), 0, tensors, forward.hint, policy)

    def enter_region(
        self, call: RegionCall, tensors: Sequence[torch.Tensor], inputs: Sequence[Kept], position: int
    ) -> None:
        """`position` is that of the first input in the region around this one, or -1."""
        self._event(Row.ENTER_REGION, position, 0, tensors, forward.enter_region, call, inputs, position)

    def exit_region(self, inputs: Sequence[Kept] | None) -> list[Taken | Kept] | None:
        """`inputs` is `None` if the region has raised. See `forward.exit_region` for the result."""
        return self._event(Row.EXIT_REGION, inputs is None, 0, (), forward.exit_region, inputs)  # type: ignore[no-any-return]

    def end_forward(self) -> None:
        self._event(Row.END_FORWARD, 0, 0, (), Step._end_forward)

    def _end_forward(self, _: object) -> None:
        self.storages.forbid_call("it runs a backward")
        self.storages.end_forward()
        # Backward is about to run unrecorded, and its hooks may write whatever the program holds.
        self.storages.untrack(keep=lambda value: value.saves or value.state is not ABSENT)

    # Backward

    def unpack(self, saved: Saved) -> torch.Tensor:
        runtime, caller, context = self.runtime, current_caller(), backward.current_context()
        runtime.activity += 1
        if not self.is_valid or runtime.is_inherited:
            self.raise_gone()
        if runtime.listeners.failures:
            runtime.listeners.raise_failure()
        if caller is not None:
            caller.check()
            if self._run(backward.sets_global_random_state, self, saved):
                return caller.call(functools.partial(runtime.run, backward.unpack, self, saved, context))
        return self._run(backward.unpack, self, saved, context)

    def raise_gone(self) -> None:
        raise CheckpointError(
            "This graph's saved tensors are gone: the scheduler let go of them when their step ended in "
            "an exception, or they belong to the parent process. Run the forward again."
        )

    def release(self, saved: tuple[int, TrackedStorage]) -> None:
        if self.is_valid:
            index, tracked = saved
            self.log.add_event(Row.RELEASE, index)
            if tracked.value.saves == 1:
                tracked.value.info.saved_until = self.stats.clock
                del self.saved_storages[tracked]
            self.table.remove_saves(tracked.value, 1)

    def enter_backward(self, measured_bytes: int, tick: int, *, was_short: bool) -> None:
        """At any unpack. It acts on the first of each backward call."""
        backward_id = _compat.backward_id()
        if backward_id not in (self._backward_id, -1):
            self._backward_id, self.queue = backward_id, None
            _compat.call_after_backward(functools.partial(self._end, Row.END_BACKWARD, Step._end_backward))
            native = self.native
            is_on_trial = (
                native is not None and native.script.replays and not native.pattern.side_stream.is_over
            )
            if is_on_trial and self.runtime.may_use_side_stream and self._stopwatch is None:
                self._stopwatch = self.table.device.start_stopwatch()
            if self.phase is not Phase.PAST:
                self.ledger.limit.enter_backward(measured_bytes, tick, was_short=was_short)
                if self.peaks is not None:
                    self.peaks.sample()

    def check_background_reads(self) -> None:
        if any(value.weight and value.intact_weight() is None for value in self.read_in_background):
            raise CheckpointError(
                "A parameter was modified in place while prefetch() may have been reading it. "
                "Wait for the prefetch first, or update parameters after backward."
            )
        self.read_in_background.clear()

    def _end_backward(self, _: object = None) -> None:
        self.queue = None
        self.table.streams.wait_for_side()
        self.table.victims.prune(len(self.table.held))
        while not self.saved_storages and self.table.free_held_back():
            pass
        self.stats.mark_level(self.table.used_bytes)

    # The end

    def end_block(self) -> None:
        try:
            self._end(Row.END_BLOCK, Step._end_block)
        finally:
            self.log.has_left_block = True

    def _end_block(self, _: object) -> None:
        try:
            self.storages.end_forward()
            for tracked in self.ledger.recall_lent_values():
                self.storages.disturb(tracked)
            self.ledger.verifier.end_block(self.table, is_graph_gone=not self.has_saves)
        finally:
            self.storages.untrack(keep=lambda value: False)
            self._end_backward()

    def _end(self, kind: Row, work: Callable[[Step, object], None]) -> None:
        self._event(kind, 0, 0, (), work)
        native, limit, runtime = self.native, self.ledger.limit, self.runtime
        if kind is Row.END_BACKWARD and self._stopwatch is not None:
            self._stopwatch.stop()
        if self.ledger.verifier.has_pending:
            runtime.run(self._finish_checks)
        if native is not None and (kind is Row.END_BLOCK or native.run.is_at_end):
            native.end_block()
        if kind is Row.END_BACKWARD and self.phase is not Phase.PAST:
            limit.end_backward(self.stats.clock if native is None else native.run.clock)
            if self.peaks is not None:
                self.peaks.end_backward()
                if not runtime.has_warned_of_thrashing and native is None:
                    runtime.has_warned_of_thrashing = runtime.inspect(warn_if_thrashing, self)
        if limit.monitor is not None and not self.table.device.is_accelerator:
            evicted = self.stats.evicted or (native is not None and native.script.was_limited)
            if evicted and not self.has_saves:
                # The optimizer comes next, and its large blocks would come on top of what malloc has kept.
                self.runtime.run(self.ledger.trim)
        if invariants.enabled:
            self.runtime.check_invariants()

    def _finish_checks(self) -> None:
        try:
            self.ledger.verifier.finish()
        except CheckpointError:
            # The wrong bytes are in the table by now, and another backward would use them unchecked.
            self.abandon()
            raise

    def abandon(self) -> None:
        """Let go of everything now. A traceback keeps the graph alive for as long as anyone looks at it."""
        self.runtime.has_succeeded = False
        if self.native is not None:
            self.native.give_up()
        if self.is_valid:
            for tracked in self.saved_storages:
                self.table.remove_saves(tracked.value, tracked.value.saves)
            self.ledger.drop_unused_anchors()
        if self.phase is not Phase.ABANDONED:
            self._move_to(Phase.ABANDONED)
        self.ledger.verifier.forget_pending()
        self.saved_storages.clear()
        self.storages.by_id.clear()
        self._end_backward()

    def pass_on(self) -> None:
        """Teach the steps to come. Call it when the next begins, as backward may follow the block."""
        native, stats, learner = self.native, self.stats, self.runtime.learner
        if native is not None:
            native.update_stats()
        has_repeated = native is not None and native.run.is_at_end
        if native is not None and (native.run.has_saves or not has_repeated):
            self.hand_over(makes_room=False)
        if self.storages.codes.has_changed:
            self.log.close("it has shown what some opaque code does")
        self.log.close()
        if self.log.obstacle is not None:
            _log.debug("no later step can repeat this one natively: %s", self.log.obstacle)
        self._move_to(Phase.PAST)
        if native is not None and has_repeated:
            native.run.stop()
            if self._stopwatch is not None:
                native.pattern.side_stream.add(self.has_side_stream, self._stopwatch, sum(native.run.sizes()))
            learner.learn_repeat(native.pattern, native.script, stats.seconds("stall"), native.infos)
            return
        script = Script(
            self.log,
            ticks=stats.clock,
            limit_bytes=self.advice.limit_bytes,
            planned_bytes=self.advice.planned_bytes,
            peak_bytes=stats.peak_bytes,
            predicted_peak_bytes=self.advice.predicted_peak_bytes,
            reserved_bytes=stats.reserved_bytes,
            excess_bytes=stats.excess_bytes,
            was_limited=stats.was_limited,
            had_tier=self.advice.link is not None,
            had_side_stream=self.has_side_stream,
            marks=self.ledger.limit.outlook.marks,
        )
        learner.learn(self.advice, script, stats.seconds("stall"))
