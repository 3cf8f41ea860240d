"""The storages of one step on one device, and the values that each has held."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Protocol

import torch

from recomputed import _torch
from recomputed._ledger.lineage import is_intact, missing_ancestry
from recomputed._ledger.values import (
    ABSENT,
    PARAMETER,
    SHARED,
    Cell,
    Geometry,
    Note,
    Recipe,
    Snapshot,
    Value,
    copy_bytes,
    make_witness,
)
from recomputed._plan.trace import Action
from recomputed._record.costs import REPLAY_SECONDS
from recomputed._record.ops import describe
from recomputed._record.recipe import Operand, OpRecipe

if TYPE_CHECKING:
    from recomputed._plan.learner import Follower
    from recomputed._step.runtime import Runtime

# The labels of values that no recorded op made.
OUTSIDE, PARAMETER_LABEL, COPY, OVERWRITTEN, REGION = (
    "outside the recorder",
    "a parameter",
    "a copy",
    "an unrecorded write",
    "a region",
)
# A copy starts at a multiple of this, because a kernel may sum in another order at another alignment.
_ALIGNMENT = 256
_CLONE = describe(torch.ops.aten.clone.default)


class OpenRegion(Protocol):
    def adopt(self, cell: Cell) -> None:
        """Give the cell's value the region as its recipe, if the region has saved it and it has no other."""


class ParameterCell(Cell):
    """One parameter's place in a storage. Several may share one, each with a version counter of its own."""

    __slots__ = ("others", "owner")

    def __init__(self, storage: torch.UntypedStorage, value: Value, owner: torch.Tensor) -> None:
        super().__init__(storage, value, _torch.version_of(owner))
        self.owner = owner
        #: On the cell that the tape lists for the storage, those of the other parameters, by `id` of each.
        self.others: dict[int, ParameterCell] = {}
        value.move_to(PARAMETER)
        value.storage, value.parameter = storage, (owner, self.version)


def feeds_ledger(hooks: _torch.Hooks | None) -> bool:
    """Whether these saved-tensor hooks are a scheduler's, or those of a region that it has collected."""
    return hooks is not None and getattr(getattr(hooks[0], "__self__", None), "feeds_ledger", False)


def is_parameter(tensor: torch.Tensor) -> bool:
    owner = _torch.base_or_self(tensor)
    kind = type(owner)  # `isinstance` would run Python.
    return kind is torch.nn.Parameter or (kind is not torch.Tensor and isinstance(owner, torch.nn.Parameter))


class Tape:
    def __init__(self, runtime: Runtime, follower: Follower) -> None:
        self.runtime = runtime
        self.ledger = runtime.ledger
        self.books = runtime.ledger.books
        self.device = runtime.device
        self.torch_device = runtime.device.torch_device
        self.follower = follower
        # By `id` of the storage. Ids are reused, so a hit counts only if the cell's storage is that one.
        self.cells: dict[int, Cell] = {}
        #: Rises when writes may have gone unseen. Copies made before that are not reused.
        self.epoch = 0
        #: Counts collectives and reads of gathered weights, whose order all ranks have to agree on.
        self.lockstep_events = 0
        self.region: OpenRegion | None = None
        self.scope: str | None = None
        self._gathered: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def new_note(self, label: object, nbytes: int) -> Note:
        note = self.follower.add(label, nbytes)
        if self.scope is not None:
            note.scope = self.scope
        if nbytes > self.ledger.largest_bytes:
            self.ledger.largest_bytes = nbytes
        return note

    def attach(self, recipe: Recipe, note: Note) -> None:
        """Make `note` stand for `recipe` in the trace."""
        recipe.note = note
        if self.follower.pattern is None:
            note.inputs = tuple([v.note.index for v in recipe.inputs if v.state is not PARAMETER])

    def find(self, storage: torch.UntypedStorage) -> Cell | None:
        cell = self.cells.get(id(storage))
        return cell if cell is not None and cell.storage() is storage else None

    def cell_of(self, tensor: torch.Tensor) -> Cell | None:
        """The up-to-date cell of an ordinary tensor, or `None` if the tape cannot follow it."""
        storage = tensor.untyped_storage()
        cell = self.cells.get(id(storage))
        if cell is None or cell.storage() is not storage:
            return self._meet(tensor, storage)
        if type(cell) is ParameterCell:
            return self._parameter_cell(cell, _torch.base_or_self(tensor), storage)
        version = _torch.version_of(tensor)
        value = cell.value
        if value.recipe is None and value.state <= SHARED and is_parameter(tensor):
            # An alias came first, such as `weight.detach()`, and that does not say whose it is.
            self.disturb(cell)
            return self._meet(tensor, storage)
        if version != cell.version:
            self.disturb(cell)
            cell.version = version
        elif not (storage.resizable() or value.state > SHARED or (value.recipe and value.recipe.is_region)):
            # NumPy has its memory, and writes without a trace. A held one is just the buffer of a reload.
            self.disturb(cell)
        return cell

    def _meet(self, tensor: torch.Tensor, storage: torch.UntypedStorage) -> Cell | None:
        if tensor.device != self.torch_device:
            return None
        cell: Cell
        if is_parameter(tensor):
            cell = self._meet_parameter(_torch.base_or_self(tensor), storage)
        else:
            cell = Cell(
                storage, Value.of(self.new_note(OUTSIDE, storage.nbytes())), _torch.version_of(tensor)
            )
        self.cells[id(storage)] = cell
        return cell

    def _meet_parameter(self, owner: torch.Tensor, storage: torch.UntypedStorage) -> ParameterCell:
        cell = ParameterCell(storage, Value.of(self.new_note(PARAMETER_LABEL, storage.nbytes())), owner)
        cell.gathered = self._is_gathered(owner)
        self.lockstep_events += cell.gathered
        return cell

    def _parameter_cell(
        self, listed: ParameterCell, owner: torch.Tensor, storage: torch.UntypedStorage
    ) -> Cell | None:
        self.lockstep_events += listed.gathered
        cell: ParameterCell | None = listed
        if owner is not listed.owner:
            if isinstance(owner, torch.nn.Parameter):
                cell = listed.others.get(id(owner))
            elif listed.others or listed.owner.nbytes != storage.nbytes():
                return None  # An alias, and no telling of which parameter.
            else:
                owner = listed.owner
        if cell is None or cell.version != _torch.version_of(owner):
            # It is too late to copy a changed one. Recipes that read the old value find the version changed.
            cell = self._meet_parameter(owner, storage)
            if owner is listed.owner:
                cell.others = listed.others
                self.cells[id(storage)] = cell
            else:
                listed.others[id(owner)] = cell
        return cell

    def _is_gathered(self, parameter: torch.Tensor) -> bool:
        if not _torch.may_gather_parameters():
            return False
        if id(parameter) not in self._gathered:
            self._gathered.update((id(p), p) for p in _torch.gathered_parameters())
        return id(parameter) in self._gathered

    def disturb(self, cell: Cell) -> None:
        """The storage is written, or may have been, in a way that cannot be replayed."""
        cell.snapshot = None
        old = cell.value
        if type(cell) is ParameterCell:
            for each in (cell, *cell.others.values()):
                self._retire_parameter(each)
            del self.cells[id(cell.storage())]
        elif old.recipe is not None or old.uses or old.parcel is not None:
            self.supersede(cell, Value.of(self.new_note(OVERWRITTEN, old.nbytes)))

    def supersede(self, cell: Cell, successor: Value) -> None:
        old = cell.value
        cell.snapshot = None
        if old.policy is not None:
            successor.policy = old.policy
        if old.state is ABSENT and not old.saves:
            cell.value = successor
            return
        if old.saves:
            successor.note.saved_from, old.note.saved_from = old.note.saved_from, None
            successor.note.node = old.note.node
            successor.note.saved_last, successor.note.module = old.note.saved_last, old.note.module
        self.runtime.run(self._hand_over, cell, successor)
        if self.region is not None:
            self.region.adopt(cell)

    def _hand_over(self, cell: Cell, successor: Value) -> None:
        old = cell.value
        if old.state is SHARED:
            if old.recipe is not None and old.recipe.is_region:
                self.books.set_recipe(old, None)
            self.books.supersede(cell, successor)
        else:
            self.ledger.supersede_held(cell, successor)

    def _retire_parameter(self, cell: Cell) -> None:
        if cell.value.state is not PARAMETER or not is_intact(cell.value):
            return  # A copy would be of bytes that no recipe has read.
        if cell.value.refs:
            self.runtime.run(self.ledger.supersede_held, cell, Value.of(cell.value.note))
        else:
            cell.value.move_to(ABSENT)
            cell.value.storage = cell.value.parameter = None

    def forget_unsaved(self) -> None:
        """Backward is about to run unrecorded, and its hooks may write whatever the program holds."""
        self.cells = {key: c for key, c in self.cells.items() if c.value.saves or c.value.state is not ABSENT}

    def hold_in_place(self, cell: Cell, tensor: torch.Tensor) -> None:
        """Keep the cell's storage alive as an anchor."""
        # Under someone else's hooks, such as torch's checkpoint, the user has chosen what is held.
        if feeds_ledger(_torch.saved_tensor_hooks()):
            self.runtime.run(self._hold_in_place, cell, tensor)

    def _hold_in_place(self, cell: Cell, tensor: torch.Tensor) -> None:
        if cell.witness is None:
            cell.witness = make_witness(tensor)
        if cell.value.state is ABSENT:
            self.ledger.anchor(cell.value)
            self.ledger.share(cell, tensor.untyped_storage())
        self.ledger.look()

    def reuse_snapshot(self, cell: Cell, geometry: Geometry) -> Operand | None:
        snapshot = cell.snapshot
        if snapshot is None or snapshot.epoch != self.epoch:
            return None
        start, stop = geometry.byte_range()
        value = snapshot.value
        if snapshot.start <= start and stop <= snapshot.stop and (value.on_hand or value.recipe is not None):
            shift = snapshot.start // geometry.dtype.itemsize
            return Operand(value, geometry._replace(offset=geometry.offset - shift) if shift else geometry)
        return None

    def snapshot(self, cell: Cell, geometry: Geometry, most_bytes: int | None = None) -> Operand | None:
        """A private copy for recipes to read, or `None` if it is too large or does not fit."""
        operand = self.reuse_snapshot(cell, geometry)
        if operand is None:
            start, stop = geometry.byte_range()
            start -= start % _ALIGNMENT
            if 2 * (stop - start) >= cell.value.nbytes:
                start, stop = 0, max(stop, cell.value.nbytes)
            if most_bytes is None or stop - start <= most_bytes:
                self.runtime.run(self._take_snapshot, cell, start, stop)
                operand = self.reuse_snapshot(cell, geometry)
        return operand

    def _take_snapshot(self, cell: Cell, start: int, stop: int) -> None:
        source, storage = cell.value, cell.storage()
        assert storage is not None
        value = Value.of(self.new_note(COPY, stop - start))
        value.note.held_from = self.books.tally.clock
        if source.recipe is not None and not source.recipe.is_region:
            value.recipe = self._copy_recipe(source, start, value)
        cell.snapshot = Snapshot(value, start, stop, self.epoch)
        is_planned_away = value.recipe is not None and self.planned_action(value) is Action.RECOMPUTE
        if is_planned_away and missing_ancestry(value, trust_claims=True) is not None:
            return
        self.books.streams.note_current()
        if self.ledger.try_make_room(value.nbytes):
            self.books.hold(
                value, self.ledger.retrying(lambda: copy_bytes(self.device, storage, start, stop))
            )
            self.ledger.anchor(value)

    def _copy_recipe(self, source: Value, start: int, copy: Value) -> Recipe:
        source.uses += 1
        recipe = OpRecipe(_CLONE, [Geometry.of_bytes(copy.nbytes, start)], {}, (source,))
        recipe.nbytes, recipe.outputs = copy.nbytes, (weakref.ref(copy),)
        self.attach(recipe, copy.note)
        copy.note.maker = copy.note.index
        copy.note.seconds = 2 * copy.nbytes / self.device.bytes_per_second + REPLAY_SECONDS
        return recipe

    def planned_action(self, value: Value) -> Action | None:
        actions = self.ledger.actions = self.follower.actions()
        return actions[value.note.index] if actions and 0 <= value.note.index < len(actions) else None
