"""Records a region: a permission to replay, used only for what no recorded op can rebuild.

Its saved tensors go to the ledger like any others. Those without an op recipe get the region as their
recipe, and private copies of the region's inputs are that recipe's inputs. An inner region's copies can in
turn be made by the outer one.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.utils.checkpoint import CheckpointPolicy

from recomputed import _compat
from recomputed._graph.log import REGION, ValueInfo
from recomputed._graph.rows import REGION_RECIPE, RegionNote, Row, Source
from recomputed._memory.lineage import missing_ancestry
from recomputed._memory.packed import Kept
from recomputed._memory.values import SHARED, TrackedStorage, Value
from recomputed._record.costs import OPAQUE_FLOPS_PER_BYTE
from recomputed._record.recipe import Operand
from recomputed._record.region_recipe import RegionCall, RegionRecipe
from recomputed._record.storages import Storages


class OpenRegion:
    """A region whose forward is running."""

    def __init__(self, storages: Storages, call: RegionCall, depth: int) -> None:
        self._storages, self._call, self._depth = storages, call, depth
        #: `None` if a copy of an input did not fit.
        self.recipe: RegionRecipe | None = None
        self.operands: list[Operand | Kept | None] = []
        #: For each kind of note, the storages that have one, with a position.
        self.notes: dict[int, dict[TrackedStorage, int]] = {kind: {} for kind in RegionNote}
        self._lockstep_events = storages.lockstep_events
        self._timed: ValueInfo | None = None

    def enter(
        self, inputs: Sequence[Kept], tensors: Sequence[torch.Tensor], outer: OpenRegion | None, at: int
    ) -> None:
        """A replay of the `outer` region passes these inputs again, from position `at` on."""
        storages = self._storages
        self.operands = list(map(self._copy_input, inputs, tensors))
        for t, (tensor, operand) in enumerate(zip(tensors, self.operands, strict=True)):
            if outer is not None and isinstance(operand, Operand):
                outer._offer_copy(tensor, operand, at + t)
        info = storages.new_info(REGION, 0)
        info.opaque = self._call.code
        complete = [operand for operand in self.operands if operand is not None]
        if len(complete) == len(self.operands):
            for t, operand in enumerate(complete):
                if isinstance(operand, Operand):
                    storages.log.add(Row.OPERAND, t, operand.value.index, Source.VALUE)
            recipe = RegionRecipe(self._call, complete)
            storages.add_recipe(recipe, REGION_RECIPE, info)
            self.resume(recipe)
        self._lockstep_events = storages.lockstep_events
        if storages.advice.timing:
            self._timed, info.stopwatch = info, storages.device.start_stopwatch()

    def resume(self, recipe: RegionRecipe) -> None:
        # The copies of the inputs have to outlast any one saved tensor.
        self.recipe = recipe
        self._storages.table.add_refs(recipe.inputs)

    def _copy_input(self, kept: Kept, tensor: torch.Tensor) -> Operand | Kept | None:
        tracked = self._storages.track(tensor)
        if tracked is None or tracked.weights is not None:
            return kept
        operand = self._storages.snapshot(tracked, tensor)
        if operand is not None and operand.value.nbytes != tracked.value.nbytes:
            # A replay would not make this storage.
            self.note(RegionNote.PARTLY_COPIED, tracked)
        return operand

    def note(self, kind: RegionNote, tracked: TrackedStorage, position: int = 0) -> None:
        if tracked not in self.notes[kind]:
            self.notes[kind][tracked] = position
            self._storages.log.add(Row.REGION_NOTE, self._depth, tracked.index, kind, position)

    def insists_on(self, tracked: TrackedStorage) -> bool:
        """Whether a selective context has said `MUST_RECOMPUTE`."""
        return tracked in self.notes[RegionNote.MUST_RECOMPUTE]

    def add_saved(self, tracked: TrackedStorage, position: int) -> None:
        tracked.value.info.is_in_region = True
        if self.recipe is not None and tracked not in self.notes[RegionNote.PARTLY_COPIED]:
            self.note(RegionNote.SAVED, tracked, position)
            self.adopt(tracked, position)
            if self.insists_on(tracked) and _leans_on_opaque_code(tracked.value):
                self._make(tracked.value, self.notes[RegionNote.SAVED][tracked], position)

    def adopt(self, tracked: TrackedStorage, complete_at: int | None = None) -> None:
        """Give the storage's value this recipe, if the region has saved it and it has no other."""
        value, position = tracked.value, self.notes[RegionNote.SAVED].get(tracked)
        if position is not None and value.recipe is None and value.state is SHARED and not value.uses:
            self._make(value, position, len(self._call.seen) if complete_at is None else complete_at)

    def _offer_copy(self, tensor: torch.Tensor, operand: Operand, position: int) -> None:
        recipe, value = self.recipe, operand.value
        # A copy from before this region is, or may come to be, among what its replay starts from.
        if recipe is None or value.info.index < recipe.info.index or value.recipe is not None:
            return
        is_whole = self._storages.find(tensor.untyped_storage()) not in self.notes[RegionNote.PARTLY_COPIED]
        # Among several ranks, this region may yet turn out to hold a collective.
        is_alone = not (torch.distributed.is_available() and torch.distributed.is_initialized())
        if value.on_hand and is_whole and is_alone:
            skipped = int(tensor.storage_offset()) - operand.geometry.offset
            recipe.copied_from[position] = skipped * tensor.element_size()
            self._make(value, position, position)

    def _make(self, value: Value, position: int, complete_at: int) -> None:
        recipe, storages = self.recipe, self._storages
        assert recipe is not None
        if position not in recipe.complete_at and not storages.advice.has_costs:
            flops = value.nbytes * OPAQUE_FLOPS_PER_BYTE
            recipe.info.seconds += storages.device.with_launch(flops / storages.device.flops_per_second)
        storages.set_maker(value, recipe, position, complete_at)
        value.info.opaque = self._call.code or value.info.opaque

    @property
    def is_automatic(self) -> bool:
        return self._call.code is not None

    @property
    def needs_lockstep(self) -> bool:
        """Whether it has run what must run in one order on all ranks, so that no rank's memory may decide."""
        return self._storages.lockstep_events != self._lockstep_events

    def withdraw(self) -> None:
        if self.recipe is not None:
            self.recipe.is_withdrawn = True
            for value in self.recipe.values().values():
                if value.state is SHARED or value.on_hand or not (value.saves or value.claims):
                    self._storages.table.set_recipe(value, None)
                    value.info.maker = None

    def exit(self) -> None:
        table = self._storages.table
        if self._timed is not None:
            self._timed.stopwatch.stop()
        # A result that leaves the region may be saved or written where its selective context has no say.
        for tracked in self.notes[RegionNote.MUST_RECOMPUTE]:
            value, storage = tracked.value, tracked.value.storage
            escaped = value.state is SHARED and storage is not None and not _compat.is_sole_owner(storage)
            if escaped and value.policy is CheckpointPolicy.MUST_RECOMPUTE:
                table.set_policy(value, CheckpointPolicy.PREFER_RECOMPUTE)
        if self.recipe is not None:
            table.remove_refs(self.recipe.inputs)


def _leans_on_opaque_code(value: Value) -> bool:
    """Whether its op recipe cannot be relied on, while nothing relies on that recipe yet."""
    if value.state is not SHARED or value.claims or (value.recipe is not None and value.recipe.is_region):
        return False
    missing = missing_ancestry(value)
    return missing is None or any(v.recipe is not None and v.recipe.is_region for v in missing)
