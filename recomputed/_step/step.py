"""One step on one device: packs its saved tensors, and has them back for backward."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointError, CheckpointPolicy

from recomputed import _torch
from recomputed._ledger.lineage import chain_to, is_intact
from recomputed._ledger.queue import Queue
from recomputed._ledger.restore import restore, start_urgent_reload
from recomputed._ledger.values import (
    ABSENT,
    ARRIVING,
    PARAMETER,
    SHARED,
    Cell,
    Geometry,
    Value,
    copy_bytes,
    make_witness,
)
from recomputed._plan.headroom import Save
from recomputed._record.modules import ModuleNames
from recomputed._record.ops import Op, describe
from recomputed._record.recorder import Recorder
from recomputed._record.tape import Tape
from recomputed._step.caller import Caller, current_caller
from recomputed._step.coast import Coast
from recomputed._step.runtime import Runtime
from recomputed._step.saved import Kept, Saved, is_borrowed

_CAST = describe(torch.ops.aten._to_copy.default)
_MUSTS = (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.MUST_CPU_OFFLOAD)


@dataclasses.dataclass(frozen=True)
class SavedActivation:
    """What a policy is asked about.

    Attributes:
        op: The op that made it, or `None` for an input or the result of code that is not recorded.
        shape: The shape of the first view of it that autograd saves.
        dtype: The dtype of that view.
        nbytes: The size of its storage, which is what evicting it frees.
    """

    op: _torch.OpOverload | None
    shape: torch.Size
    dtype: torch.dtype
    nbytes: int


Policy = Callable[[SavedActivation], CheckpointPolicy | None]


class Step:
    def __init__(self, runtime: Runtime, policy: Policy | None, lookahead: int) -> None:
        self.runtime = runtime
        self.follower = runtime.begin_step()
        self.ledger = runtime.ledger
        self.books = runtime.ledger.books
        self.tally = self.books.tally
        self.tape = Tape(runtime, self.follower)
        self.recorder = Recorder(self.tape)
        self.limit_bytes = self.ledger.limit_bytes
        self.disk_bytes_before = runtime.store.disk_bytes_written
        self.saved_cells: dict[Cell, None] = {}
        #: Weights that a worker has read while the program ran, and may have been writing.
        self.read_in_background: set[Value] = set()
        self.scope_policy: CheckpointPolicy | None = None
        self._saved_again: list[Save] = []
        self._policy = policy
        self._lookahead = lookahead
        self._module_names = ModuleNames()
        self._queue: Queue | None = None
        self._backward_id: int | None = None
        self._abandoned = False
        #: Whether a policy or a region has a say in it, for which it has to be recorded.
        self._is_steered = policy is not None
        #: Set for as long as it coasts.
        self.coast = None if self._is_steered else Coast.begin(self)
        #: Set if it began by coasting, and has handed over or been abandoned since.
        self.past_coast: Coast | None = None

    # Coasting

    def run_loosely(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.books.streams.active:
            self.books.streams.note_current()
        try:
            return self.recorder.call_once(op, args, kwargs)
        except torch.OutOfMemoryError:
            self.stop_coasting()
            if not self.recorder.relieve(op):
                raise
        return self.recorder.call(op, args, kwargs)

    def check_coast(self) -> None:
        if self.coast is not None and not self.coast.has_room():
            self.stop_coasting()

    def stop_coasting(self) -> None:
        coast = self.coast
        if coast is not None:
            self.past_coast, self.coast = coast, None
            self.runtime.headroom.note_surprise()
            self.follower.lose_track()
            self.runtime.run(self.ledger.admit_together, functools.partial(coast.hand_over, self))

    def steer(self) -> None:
        self._is_steered = True
        self.stop_coasting()

    # Forward

    def pack(self, tensor: torch.Tensor, policy: CheckpointPolicy | None = None) -> Saved | Kept:
        runtime = self.runtime
        if policy is not None:
            self.steer()
        runtime.activity += 1
        if runtime.listeners.failures:
            runtime.listeners.raise_failure()
        cell = self.tape.cell_of(tensor) if _torch.is_ordinary(tensor) else None
        if cell is None or cell.value.state is PARAMETER or is_borrowed(tensor):
            if self.ledger.monitor is not None:
                runtime.run(self.ledger.look)
            is_weight = cell is not None and cell.value.state is PARAMETER
            return Kept(tensor, views_a_weight=is_weight and _torch.base_or_self(tensor).is_leaf)
        value = cell.value
        if policy is not None:
            value.policy = policy
        if not value.saves:
            value.policy = value.policy or self.scope_policy
            if self.follower.pattern is None:
                value.note.module = self._module_names.current()
            if self._policy is not None and value.policy not in _MUSTS:
                value.policy = self._ask_policy(self._policy, value, tensor) or value.policy
        return runtime.run(self._pack, cell, tensor)

    @staticmethod
    def _ask_policy(policy: Policy, value: Value, tensor: torch.Tensor) -> CheckpointPolicy | None:
        label = value.note.label
        op = label.func if isinstance(label, Op) else None
        answer = policy(SavedActivation(op, tensor.shape, tensor.dtype, value.nbytes))
        if answer is not None and not isinstance(answer, CheckpointPolicy):
            raise TypeError(f"policy returned {answer!r}. Return a CheckpointPolicy member, or None.")
        return answer

    def _pack(self, cell: Cell, tensor: torch.Tensor) -> Saved:
        value, tally = cell.value, self.tally
        geometry, witness = Geometry.of(tensor), make_witness(tensor)
        if value.saves:
            if cell.geometry != geometry:
                cell.geometry = None
        else:
            cell.geometry, cell.witness = geometry, witness
            self.saved_cells[cell] = None
            if value.note.saved_from is None:
                value.note.saved_from, value.note.node = tally.clock, _torch.next_node_number()
            elif self.follower.is_noting:
                self._saved_again.append(Save(tally.clock, _torch.next_node_number(), value.note))
        value.note.saved_last = tally.clock
        self.books.add_save(cell)
        saved = Saved(self, cell, geometry, witness)
        if value.state is ABSENT:
            self.ledger.share(cell, tensor.untyped_storage())
            if value.note.label is _CAST and _reads_only_a_parameter(value):
                self.ledger.count_weight_copy(value)
        self._queue = None
        self.ledger.actions, self.ledger.plan_is_tight = self.follower.actions(), self.follower.is_tight
        try:
            self.ledger.look()
        except Exception:
            del saved  # The error's traceback holds this frame.
            raise
        tally.clock += 1
        tally.mark_level(self.books.used_bytes)
        return saved

    def set_policy(self, tensor: torch.Tensor, policy: CheckpointPolicy) -> None:
        """For if `tensor` comes to be saved."""
        self.steer()
        cell = self.tape.cell_of(tensor) if _torch.is_ordinary(tensor) else None
        if cell is not None:
            cell.value.policy = policy

    def save_value(self, value: Value, geometry: Geometry) -> Saved:
        """Treat one of the ledger's own values as a saved tensor."""

        def save() -> Saved:
            cell = value.cell or Cell(value.storage or torch.UntypedStorage(0), value, 0)
            self.saved_cells[cell] = None
            self.books.add_save(cell)
            self.books.settle(value)
            return Saved(self, cell, geometry, torch.empty(0, dtype=geometry.dtype, device="cpu"))

        return self.runtime.run(save)

    def release(self, cell: Cell) -> None:
        if self.is_valid:
            value = cell.value
            if value.saves == 1:
                value.note.saved_until = self.tally.clock
                del self.saved_cells[cell]
            self.books.remove_saves(value, 1)

    # Backward

    def unpack(self, saved: Saved) -> torch.Tensor:
        runtime, caller = self.runtime, self.begin_unpack()
        if caller is not None and runtime.run(self._sets_global_random_state, saved):
            node, keeps_graph = _torch.running_node(), _torch.backward_keeps_graph()
            return caller.call(functools.partial(runtime.run, self._unpack, saved, node, keeps_graph))
        return runtime.run(self._unpack, saved, _torch.running_node(), None)

    def begin_unpack(self) -> Caller | None:
        runtime = self.runtime
        runtime.activity += 1
        if self._abandoned or self.ledger is not runtime.ledger or runtime.is_inherited:
            raise CheckpointError(
                "This graph's saved tensors are gone: the scheduler let go of them when their step ended in "
                "an exception, or they belong to the parent process. Run the forward again."
            )
        if runtime.listeners.failures:
            runtime.listeners.raise_failure()
        caller = current_caller()
        if caller is not None:
            caller.check()
        return caller

    def _sets_global_random_state(self, saved: Saved) -> bool:
        self._enter_backward()
        value = saved.cell.value
        chain = chain_to(value) if value.state is ABSENT and value.parcel is None else None
        return chain is not None and chain.sets_global_random_state

    def _unpack(self, saved: Saved, node: object, keeps_graph: bool | None) -> torch.Tensor:
        books, tally, cell = self.books, self.tally, saved.cell
        if self.ledger.recording or self.read_in_background or _torch.backward_id() != self._backward_id:
            self._enter_backward()
        value = cell.value
        if value.note.first_use is None:
            value.note.first_use = tally.clock
        value.note.last_use = tally.clock
        value.locks += 1
        try:
            self.ledger.look()
            if value.parcel is not None:
                start_urgent_reload(self.ledger, value, ahead=False)
            queue = self._queue
            if queue is None and (books.in_tier or (books.streams.has_side and tally.evicted)):
                queue = self._queue = self.make_queue()
            if queue is not None:
                queue.visit(value)
                if books.in_tier:
                    queue.start_reloads(self._lookahead)
            if value.state is ABSENT or value.state is ARRIVING:
                restore(self.ledger, value)
            if books.streams.active:
                books.wait_until_readable(value)
                books.streams.join()
            tensor = self._hand_out(saved, node, keeps_graph)
        finally:
            value.locks -= 1
        if value is not cell.value:
            books.settle(value)
        if queue is not None and books.streams.has_side:
            queue.replay_on_side(may_set_global_random_state=current_caller() is None)
        tally.clock += 1
        tally.mark_level(books.used_bytes)
        return tensor

    def _hand_out(self, saved: Saved, node: object, keeps_graph: bool | None) -> torch.Tensor:
        cell = saved.cell
        value = cell.value
        storage = value.storage
        assert storage is not None
        is_custom = node is not None and _torch.is_custom_node(node)
        if is_custom and value.state is not SHARED:
            # Its kernels may overwrite what they are given, as Inductor's do.
            keeps_graph = _torch.backward_keeps_graph() if keeps_graph is None else keeps_graph
            if value.recipe is not None and value.recipe.is_region and keeps_graph:
                storage = copy_bytes(self.books.device, storage, 0, value.nbytes)
            elif value.recipe is not None or value.parcel is not None or value.uses:
                successor = Value(value.note, value.nbytes)
                self.ledger.supersede_held(cell, successor)
        if not (is_custom or node is None or torch.is_grad_enabled()):
            return saved.geometry.on(storage)
        # It may be written or saved again, and sharing the version counter lets that be noticed.
        tensor = saved.witness.detach()
        tensor.data = saved.geometry.on(storage)
        if storage is cell.value.storage and cell.storage() is None:
            cell.storage = weakref.ref(storage)
            self.tape.cells[id(storage)] = cell
        return tensor

    def _enter_backward(self) -> None:
        if self.ledger.recording:
            self.end_recording()
        if self.read_in_background:
            self.check_background_reads()
        backward_id = _torch.backward_id()
        if backward_id != self._backward_id and backward_id != -1:
            self._backward_id, self._queue = backward_id, None
            _torch.call_after_backward(functools.partial(self.runtime.run, self._leave_backward))
            if self.ledger.monitor is not None:
                self.ledger.look()
                if self.tally.evicted:
                    self.ledger.trim()
                self.ledger.monitor.note_growth()

    def check_background_reads(self) -> None:
        if any(weight.state is PARAMETER and not is_intact(weight) for weight in self.read_in_background):
            raise CheckpointError(
                "A parameter was modified in place while prefetch() may have been reading it. "
                "Wait for the prefetch first, or update parameters after backward."
            )
        self.read_in_background.clear()

    def _leave_backward(self) -> None:
        self._queue = None
        self.books.streams.wait_for_side()
        self.books.victims.prune(len(self.books.held))
        if not self.saved_cells:
            while self.books.finish_retiring():
                pass
            if self.tally.evicted and not self.books.device.is_accelerator:
                # The optimizer comes next, and its large blocks would come on top of what malloc has kept.
                self.ledger.trim()
        self.tally.mark_level(self.books.used_bytes)

    def make_queue(self, scope: str | None = None) -> Queue:
        uses = {}
        for cell in self.saved_cells:
            note = cell.value.note
            if scope is None or note.scope == scope:
                # Until a step has shown the order, the best guess is the reverse of the order of saving.
                guess = -note.saved_last, -(note.saved_from or 0)
                uses[cell.value] = self.follower.expected_uses(note) or guess
        return Queue(self.ledger, uses)

    # The end

    @property
    def is_valid(self) -> bool:
        return not self._abandoned and self.ledger is self.runtime.ledger

    def end_recording(self) -> None:
        self.tape.epoch += 1
        self.books.streams.note_current()
        self.ledger.end_recording()

    def end_block(self) -> None:
        if self.coast is not None:
            self.coast.count_released()
            return
        try:
            self.end_recording()
        finally:
            self.tape.cells.clear()
            self._leave_backward()

    def abandon(self) -> None:
        """Let go of everything now. A traceback keeps the graph alive for as long as anyone looks at it."""
        if self.is_valid:
            self._abandoned = True
            for cell in self.saved_cells:
                self.books.remove_saves(cell.value, cell.value.saves)
            self.ledger.drop_unused_anchors()
        self.past_coast, self.coast = self.coast or self.past_coast, None
        if self.past_coast is not None:
            self.past_coast.give_up()
        self.saved_cells.clear()
        self.tape.cells.clear()
        self._leave_backward()

    def pass_on(self) -> None:
        """Teach the steps to come. Call it when the next begins, as backward may follow the block."""
        runtime, tally = self.runtime, self.tally
        if self.coast is not None:
            if self.coast.is_empty:
                return
            self.stop_coasting()
            runtime.run(self.end_block)
        is_whole = self.past_coast is None
        repeated = is_whole and runtime.learner.learn(self.follower, tally.clock, tally.seconds("stall"))
        was_steady = repeated and not (tally.evicted or self._is_steered)
        runtime.headroom.learn(
            self.follower.notes, self._saved_again, tally.peak_bytes, was_steady=was_steady
        )


def _reads_only_a_parameter(value: Value) -> bool:
    return value.recipe is not None and [parent.state for parent in value.recipe.inputs] == [PARAMETER]
