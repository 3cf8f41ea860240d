"""Rebuilds the residency table from what the native path holds, when a step leaves its script."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from recomputed import _compat
from recomputed._graph.log import COPY
from recomputed._graph.rows import FUNCTION_RECIPE, REGION_RECIPE, ROW_LENGTH, RegionNote, Row, Source
from recomputed._memory.geometry import Geometry
from recomputed._memory.packed import SavedObject
from recomputed._memory.values import (
    POLICIES,
    Recipe,
    Snapshot,
    TrackedStorage,
    Value,
    Weight,
    weak_storage,
)
from recomputed._record.functions import FunctionRecipe
from recomputed._record.ops import BY_INDEX
from recomputed._record.recipe import Blank, Operand, OpRecipe, settings_for
from recomputed._record.region_recipe import RegionRecipe
from recomputed._record.regions import OpenRegion
from recomputed._step.forward import add_save

if TYPE_CHECKING:
    from recomputed._step.native_run import NativeRun
    from recomputed._step.step import Step


def rebuild(step: Step, native: NativeRun) -> None:
    log, run = step.log, native.run
    log.start_like(native.script.log, run.position, native.infos())
    log.storage_count, log.recipe_count, log.save_count = run.counts()
    step.storages.copied_bytes = sum(info.nbytes for info in log.infos if info.label is COPY)
    for info in log.infos:
        step.advice.compare(info)
        step.recorder.visits[info.site] = info.visit
    step.advice.actions()  # The report has the plan's peak, even if nothing is left to decide.
    # The rows for all that follows are in the log already.
    was_open, log.is_open = log.is_open, False
    _Rebuilder(step, native).run()
    log.is_open = was_open
    if Row.END_BLOCK in log.rows[::ROW_LENGTH]:
        # No end of a forward is left to find the anchors whose saved tensors have just gone.
        step.ledger.drop_unused_anchors()


class _Rebuilder:
    def __init__(self, step: Step, native: NativeRun) -> None:
        self._step, self._native, self._run = step, native, native.run
        self._table = step.table
        self._values: dict[int, Value] = {}
        self._recipes: dict[int, Recipe] = {}
        self._tracked: dict[int, TrackedStorage] = {}
        #: The values whose state is yet to be filled in. Chains are too long for recursion.
        self._pending: list[Value] = []
        self._snapshots: list[Snapshot] = []

    def run(self) -> None:
        step, table = self._step, self._table
        for index, storage, is_listed, value, version, snapshot, witness in self._run.storages():
            tracked = TrackedStorage(
                index, weak_storage(storage), self._value(value), version, witness=witness
            )
            self._tracked[index] = tracked
            if is_listed and storage is not None:
                step.storages.by_id[id(storage)] = tracked
            if snapshot >= 0:
                tracked.snapshot = Snapshot(self._value(snapshot), self._run.value(snapshot)[-2])
                step.storages.copied.append(tracked)
        for index in self._run.values_in_use():
            self._value(index)
        open_recipes = [self._recipe(n) if n >= 0 else None for _, _, n, _ in self._native.open_regions]
        owners = {tracked.value: tracked for tracked in self._tracked.values()}
        anchors = []
        while self._pending:
            value = self._pending.pop()
            anchors += [value] * self._fill_in(value, owners.get(value))
        for part in self._snapshots:
            assert part.value.recipe is not None
            (source,) = part.value.recipe.inputs
            if source.is_lent and source.tracked is not None:
                source.tracked.parts = [*(source.tracked.parts or ()), part]
        for packed, index, geometry, witness, version, tensor, next_node in self._run.saves():
            packed.successor = add_save(
                step, packed.index, self._tracked[index], Geometry(*geometry), witness
            )
            packed.successor.version = version
            packed.successor.source = None if tensor is None else SavedObject.of(tensor, next_node)
            self._tracked[index].value.info.saved_until = None
        self._reopen_regions(open_recipes)
        for value in anchors:
            step.ledger.anchor(value)
        table.settle_all(list(self._values.values()))
        for value in table.shared:
            if value.info.is_weight_copy and value.log is step.log:
                step.ledger.count_weight_copy(value)
        step.ledger.in_forward = True
        if self._run.unwritten in self._tracked:
            step.storages.disturb(self._tracked[self._run.unwritten])

    def _value(self, index: int) -> Value:
        if index not in self._values:
            log = self._step.log
            info = log.infos[log.info_of_value[index]]
            self._values[index] = Value(log, index, info, self._run.value(index)[0])
            self._pending.append(self._values[index])
        return self._values[index]

    def _fill_in(self, value: Value, tracked: TrackedStorage | None) -> bool:
        """Return whether it is an anchor."""
        table = self._table
        _, storage, is_counted, is_anchor, is_lent, policy, uses, n, position, complete_at, start, weight = (
            self._run.value(value.index)
        )
        table.set_policy(value, POLICIES[policy])
        table.add_uses(value, uses)
        if n >= 0:
            recipe = self._recipe(n)
            table.set_recipe(value, recipe, position, complete_at)
            if isinstance(recipe, RegionRecipe) and start >= 0:
                recipe.copied_from[position] = start
            elif start >= 0:
                self._snapshots.append(Snapshot(value, start))
        if weight is not None:
            owner, version, storage, index = weight
            table.make_weight(value, Weight(owner, version, weak_storage(storage)))
            if (home := self._tracked.get(index)) is not None:
                home.weights = home.weights or {}
                known = home.weights.get(id(owner))
                home.weights[id(owner)] = known if known and known.index > value.index else value
        elif is_counted:
            table.hold(value, storage)
        elif storage is not None and tracked is not None:
            table.share(tracked, storage)
            if is_lent:
                table.lend(value)
        if value.index in self._native.expected:
            self._step.ledger.verifier.expected[value] = self._native.expected[value.index]
        if value.index in self._native.parcels:
            table.add_parcel(value, self._native.parcels[value.index])
        return bool(is_anchor)

    def _recipe(self, n: int) -> Recipe:
        if n not in self._recipes:
            op, info, args, operands, setting_values, draw = self._run.recipe(n)
            if op == REGION_RECIPE:
                recipe = self._region(n, operands)
            elif op == FUNCTION_RECIPE:
                views = [Operand(self._value(value), Geometry(*geometry)) for *_, value, geometry in operands]
                recipe = FunctionRecipe(self._native.functions[n], views)
            else:
                recipe = self._op(op, args, operands, setting_values, draw)
            recipe.index, recipe.info = n, self._step.log.infos[info]
            self._recipes[n] = recipe
        return self._recipes[n]

    def _region(self, n: int, operands: list[Any]) -> Recipe:
        call, kept = self._native.regions[n]
        copies = {
            t: Operand(self._value(value), Geometry(*geometry)) for t, _, _, value, geometry in operands
        }
        inputs: list[Any] = [copies.get(t) or each for t, each in enumerate(kept)]
        return RegionRecipe(call, inputs)

    def _op(self, index: int, args: list[Any], operands: list[Any], setting_values: Any, draw: Any) -> Recipe:
        op, values = BY_INDEX[index], []
        for argument, element, source, value, given in operands:
            if source != Source.CLONE:
                given = Blank(Geometry(*given)) if source == Source.BLANK else Geometry(*given)
                values += [self._value(value)] if value >= 0 else []
            if element < 0:
                args[argument] = given
            else:
                args[argument][element] = given
        names = [a.name for a in _compat.schema_of(op.func).arguments if a.kwarg_only]
        count = len(args) - len(names)
        kwargs = dict(zip(names, args[count:], strict=True))
        recipe = OpRecipe(op, args[:count], kwargs, tuple(values), settings_for(self._table.device))
        recipe.setting_values, recipe.draw = setting_values, draw
        return recipe

    def _reopen_regions(self, recipes: list[Any]) -> None:
        storages, rows = self._step.storages, self._step.log.rows
        for depth, ((call, count, _, start), recipe) in enumerate(
            zip(self._native.open_regions, recipes, strict=True)
        ):
            region = OpenRegion(storages, call, depth)
            region.operands = [None] * count if recipe is None else recipe.operands
            if recipe is not None:
                region.resume(recipe)
            for at in range(start * ROW_LENGTH, len(rows), ROW_LENGTH):
                kind, of_depth, index, note, position = rows[at : at + ROW_LENGTH]
                if kind == Row.REGION_NOTE and of_depth == depth and index in self._tracked:
                    region.note(RegionNote(note), self._tracked[index], position)
            storages.regions.append(region)
