"""A region under a scheduler: a permission to replay, used only for what no recorded op can rebuild.

Its saved tensors go to the ledger like any others. Those without an op recipe get the region as their
recipe, and private copies of the region's inputs are that recipe's inputs. An inner region's copies can in
turn be made by the outer one.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy

from recomputed import _torch
from recomputed._ledger.lineage import missing_ancestry
from recomputed._ledger.restore import restore_ahead
from recomputed._ledger.values import ABSENT, HELD, SHARED, Cell, Geometry, Value
from recomputed._plan.trace import Action
from recomputed._record.costs import REPLAY_SECONDS
from recomputed._record.recipe import Operand
from recomputed._record.tape import REGION
from recomputed._regions.call import Call
from recomputed._regions.inputs import aliasing_error, copy_of
from recomputed._regions.recipe import RegionRecipe
from recomputed._regions.region import Region, Slot
from recomputed._regions.sessions import Session, explicit_session
from recomputed._step.saved import Kept, Saved
from recomputed._step.step import Step

# Until it has been timed, a region is taken to do this much arithmetic for each byte that it saves.
_FLOPS_PER_BYTE = 200


def _leans_on_opaque_code(value: Value) -> bool:
    """Whether its op recipe cannot be relied on, while nothing relies on that recipe yet."""
    if value.state is not SHARED or value.claims or (value.recipe is not None and value.recipe.is_region):
        return False
    missing = missing_ancestry(value)
    return missing is None or any(v.recipe is not None and v.recipe.is_region for v in missing)


def _clear_all(caches: list[dict[Any, Any]]) -> None:
    for cache in caches:
        cache.clear()


class ScheduledRegion(Region):
    feeds_ledger = True

    def __init__(self, call: Call, step: Step) -> None:
        super().__init__(call)
        call.keeps_inner_inputs = False
        step.steer()
        self._step = step
        self._recipe: RegionRecipe | None = None
        self._positions: dict[Cell, list[int]] = {}
        #: Inputs of which only a part was copied, so that a replay would not make their storages.
        self._partial: set[Cell] = set()
        #: The results for which a selective context has said `MUST_RECOMPUTE`.
        self._must_recompute: set[Cell] = set()
        #: Refers to the copies of the inputs during the forward, so that they outlast any one saved tensor.
        self._keeper: Value | None = None
        #: The copies that regions around this one have made, and may yet need.
        self._outer_copies: tuple[Value, ...] = ()
        #: Set when it has to replay like a region on its own.
        self._saved_inputs: list[Saved | Kept] | None = None
        self._restored: dict[Session, list[weakref.ref[Value]]] = {}

    def run(
        self,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
        hooks: _torch.Hooks | None,
    ) -> Any:
        tape = self._step.tape
        guards = [Kept(tensor) for tensor in tensors]
        operands = list(map(self._copy_input, tensors))
        around = hooks and getattr(hooks[0], "__self__", None)
        if isinstance(around, ScheduledRegion):
            self._outer_copies = around._outer_copies + (around._recipe.inputs if around._recipe else ())
            for tensor, operand in zip(tensors, operands, strict=True):
                around._offer_copy(tensor, operand)
        note = tape.new_note(REGION, 0)
        complete = [operand for operand in operands if operand is not None]
        if len(complete) == len(operands):
            self._recipe = RegionRecipe(self.call, complete)
            tape.attach(self._recipe, note)
        outer, lockstep_events, known_seconds = tape.region, tape.lockstep_events, note.seconds
        stopwatch = tape.device.start_stopwatch() if tape.follower.timing else None
        tape.region = self if self._recipe else None
        try:
            result = self.call.run_forward(args, kwargs, self.pack)
        finally:
            tape.region = outer
            self._positions.clear()
            self._partial.clear()
            self._release_escaped()
            if self._keeper is not None and self._step.is_valid:
                self._step.runtime.run_soon(self._drop_recipe, self._keeper)
            if not self.call.finished:
                _clear_all(self.call.caches)
        if stopwatch is not None:
            stopwatch.stop()
            note.stopwatch = stopwatch
        note.seconds = known_seconds or note.seconds
        if any(guard.is_stale for guard in guards):
            self.call.obstacle = self.call.obstacle or aliasing_error(
                tensors, [guard.is_stale for guard in guards]
            )
        if tape.lockstep_events != lockstep_events:
            self._always_replay(operands, guards)
        if self.call.caches:
            self._finalizer = self._step.runtime.when_freed(_clear_all, self.call.caches)
        self._step.runtime.run(self._drop_unused_copies)
        return result

    def _copy_input(self, tensor: torch.Tensor) -> Operand | Kept | None:
        tape = self._step.tape
        cell = self._cell_of(tensor)
        if cell is None or isinstance(_torch.base_or_self(tensor), torch.nn.Parameter):
            return Kept(tensor)
        operand = tape.snapshot(cell, Geometry.of(tensor))
        if operand is not None and operand.value.nbytes != cell.value.nbytes:
            self._partial.add(cell)
        return operand

    def _drop_unused_copies(self) -> None:
        recipe, self._recipe = self._recipe, None
        for value in recipe.inputs if recipe else ():
            if value not in self._outer_copies:
                self._step.ledger.unanchor_if_unused(value)
        self._keeper, self._outer_copies = None, ()

    def _drop_recipe(self, value: Value) -> None:
        self._step.books.set_recipe(value, None)

    def _always_replay(self, operands: list[Operand | Kept | None], guards: list[Kept]) -> None:
        """Collectives must run in one order on all ranks, so no rank's memory may decide on this replay."""
        step = self._step
        self._saved_inputs = list(map(self._save_input, operands, guards))
        self._keep = step.pack
        for slot in self._live_slots():
            slot.saved = None
        if self._recipe is not None:
            step.runtime.run(self._withdraw_recipe, self._recipe)

    def _save_input(self, operand: Operand | Kept | None, guard: Kept) -> Saved | Kept:
        if isinstance(operand, Kept):
            return operand
        step, copy = self._step, None if operand is None else operand.value
        if operand is None or copy is None or not (copy.on_hand or step.runtime.run(missing_ancestry, copy)):
            # The copy did not fit, or the plan has skipped it, counting on values that are gone.
            return guard if guard.is_stale else step.pack(guard.tensor)
        if copy.note.saved_from is None:
            copy.note.saved_from = copy.note.saved_last = step.tally.clock
            copy.note.fate = copy.note.fate or (Action.KEEP if copy.on_hand else Action.RECOMPUTE)
        return step.save_value(copy, operand.geometry)

    def _withdraw_recipe(self, recipe: RegionRecipe) -> None:
        recipe.is_withdrawn = True
        for reference in recipe.outputs.values():
            value = reference()
            if value is None or value.recipe is not recipe:
                continue
            if value.state is SHARED or value.on_hand or not (value.saves or value.claims):
                self._drop_recipe(value)
                value.note.maker = None

    @_torch.never_compiled
    @_torch.not_users_hook
    def pack(self, tensor: torch.Tensor) -> Slot:
        slot = super().pack(tensor)
        insists = bool(self._must_recompute) and self._cell_of(tensor) in self._must_recompute
        saved = slot.saved = self._step.pack(tensor, CheckpointPolicy.MUST_RECOMPUTE if insists else None)
        if isinstance(saved, Saved) and self._recipe is not None and saved.cell not in self._partial:
            position = len(self._slots) - 1
            self._positions.setdefault(saved.cell, []).append(position)
            self._adopt(saved.cell, position)
            if insists and self._step.runtime.run(_leans_on_opaque_code, saved.cell.value):
                self._make(saved.cell.value, self._recipe, self._positions[saved.cell][0], position)
        return slot

    def _cell_of(self, tensor: torch.Tensor) -> Cell | None:
        return self._step.tape.cell_of(tensor) if _torch.is_ordinary(tensor) else None

    def insist_on_recompute(self, tensor: torch.Tensor) -> None:
        """For if this region comes to save `tensor`."""
        if (cell := self._cell_of(tensor)) is not None:
            self._must_recompute.add(cell)

    def _release_escaped(self) -> None:
        """A result that leaves the region may be saved or written where its selective context has no say."""
        for cell in self._must_recompute:
            value, storage = cell.value, cell.value.storage
            escaped = value.state is SHARED and storage is not None and not _torch.is_sole_owner(storage)
            if escaped and value.policy is CheckpointPolicy.MUST_RECOMPUTE:
                value.policy = CheckpointPolicy.PREFER_RECOMPUTE
        self._must_recompute.clear()

    def adopt(self, cell: Cell) -> None:
        if cell in self._positions:
            self._adopt(cell, len(self._slots))

    def _adopt(self, cell: Cell, complete_at: int) -> None:
        value, recipe = cell.value, self._recipe
        if recipe is None or value.recipe is not None or value.state is not SHARED or value.uses:
            return
        self._make(value, recipe, self._positions[cell][0], complete_at)

    def _offer_copy(self, tensor: torch.Tensor, operand: Operand | Kept | None) -> None:
        """An inner region has copied `tensor`. A replay of this one passes that point again."""
        position = len(self._slots)
        super().pack(tensor)
        recipe = self._recipe
        if recipe is None or not isinstance(operand, Operand):
            return
        value = operand.value
        # A copy from before this region is, or may come to be, among what its replay starts from.
        is_new = value.note.index > recipe.note.index
        is_whole = self._step.tape.find(tensor.untyped_storage()) not in self._partial
        # Among several ranks, this region may yet turn out to hold a collective.
        is_alone = not (torch.distributed.is_available() and torch.distributed.is_initialized())
        if value.recipe is None and value.on_hand and is_new and is_whole and is_alone:
            skipped = int(tensor.storage_offset()) - operand.geometry.offset
            recipe.copied_from[position] = skipped * tensor.element_size()
            self._make(value, recipe, position, position)

    def _make(self, value: Value, recipe: RegionRecipe, position: int, complete_at: int) -> None:
        if self._keeper is None:
            self._keeper = Value.of(recipe.note)
            self._keeper.refs = 1
            self._step.runtime.run(self._step.books.set_recipe, self._keeper, recipe)
        if position not in recipe.outputs:
            recipe.saved_bytes += value.nbytes
            if self._step.follower.pattern is None:
                flops_per_second = self._step.tape.device.flops_per_second
                recipe.note.seconds += value.nbytes * _FLOPS_PER_BYTE / flops_per_second + REPLAY_SECONDS
        recipe.outputs[position] = weakref.ref(value)
        recipe.complete_at[position] = complete_at
        value.note.maker = recipe.note.index
        self._step.runtime.run(self._step.books.set_recipe, value, recipe)

    def unpack(self, slot: Slot) -> torch.Tensor:
        if slot.saved is None:
            return super().unpack(slot)
        self.call.is_due = True
        active = explicit_session()
        if active is not None and active.session.id is not None:
            active.session.join(self)
            if active.session not in self._restored:
                self._restored[active.session] = [weakref.ref(value) for value in self._absent_values()]
        return slot.saved.unpack()

    def _absent_values(self) -> list[Value]:
        """In the order in which backward is likely to need them."""
        values = [slot.saved.cell.value for slot in self._live_slots() if isinstance(slot.saved, Saved)]
        return [value for value in reversed(values) if value.state is ABSENT]

    def _get_inputs(self) -> tuple[list[torch.Tensor], list[bool]]:
        assert self._saved_inputs is not None
        inputs = [copy_of(s.unpack()) if isinstance(s, Saved) else s.unpack() for s in self._saved_inputs]
        return inputs, [True] * len(inputs)

    def replay_into(self, session: Session) -> None:
        if self._saved_inputs is not None:
            super().replay_into(session)
        elif self._step.is_valid:
            self._step.runtime.run(self._restore, self._restored.setdefault(session, []))

    def _restore(self, restored: list[weakref.ref[Value]]) -> None:
        step = self._step
        step.end_recording()
        absent = self._absent_values()
        restored += map(weakref.ref, absent)
        for value in absent:
            if value.state is ABSENT and value.saves and value.nbytes <= step.ledger.room_bytes:
                restore_ahead(step.ledger, value)

    def forget(self, session: Session) -> None:
        super().forget(session)
        restored = self._restored.pop(session, None)
        if restored and self._step.is_valid:
            self._step.runtime.run(self._evict, restored)

    def _evict(self, restored: list[weakref.ref[Value]]) -> None:
        books = self._step.books
        for value in filter(None, (reference() for reference in reversed(restored))):
            if value.state is HELD and (value.parcel is not None or missing_ancestry(value) is not None):
                books.free(value)
                books.settle(value)
