"""The events of a forward, other than ops, on the Python path. Each runs under the runtime's lock."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch.utils.checkpoint import CheckpointPolicy

from recomputed._graph.log import OUTSIDE
from recomputed._graph.rows import KEEP, RECOMPUTE, RegionNote, Row
from recomputed._memory.geometry import Geometry, make_witness
from recomputed._memory.lineage import missing_ancestry
from recomputed._memory.packed import Kept, SavedObject
from recomputed._memory.values import ABSENT, POLICIES, TrackedStorage, Value, weak_storage
from recomputed._record.ops import CAST
from recomputed._record.recipe import Operand, OpRecipe
from recomputed._record.region_recipe import RegionCall
from recomputed._record.regions import OpenRegion
from recomputed._step.saved import Saved, Taken, ask

if TYPE_CHECKING:
    from recomputed._step.step import Step

_MUSTS = (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.MUST_CPU_OFFLOAD)


def pack(
    step: Step, tensors: Sequence[torch.Tensor], policy: CheckpointPolicy | None, position: int
) -> Saved | None:
    """`None` for a tensor that is to be kept as plain autograd keeps it."""
    storages, table, stats = step.storages, step.table, step.stats
    storages.forbid_call("it builds a graph of its own")
    tracked = storages.track(tensors[0]) if tensors else None
    if tracked is None or tracked.weights is not None:
        if step.ledger.limit.monitor is not None:
            step.ledger.look()
        return None
    (tensor,), value = tensors, tracked.value
    region = storages.regions[-1] if position >= 0 else None
    if region is not None and region.insists_on(tracked):
        policy = CheckpointPolicy.MUST_RECOMPUTE
    table.set_policy(value, policy or value.policy or (None if value.saves else step.scope_policy))
    if policy is CheckpointPolicy.MUST_SAVE and isinstance(value.recipe, OpRecipe) and value.recipe.is_opaque:
        # A selective context has asked that this custom op run once, and a check of a replay would run it
        # too.
        table.set_recipe(value, None)
        value.info.maker = None
    if not value.saves:
        if step.advice.pattern is None:
            value.info.module = step.module_names.current()
        if step.policy is not None and value.policy not in _MUSTS:
            answer = ask(step.policy, value.info.label, tensor, value.nbytes)
            step.log.add(Row.ASK_POLICY, value.index, POLICIES.index(answer))
            table.set_policy(value, answer or value.policy)
    value.info.saved_last = stats.clock
    step.log.add(Row.SAVE, tracked.index)
    step.log.save_count += 1
    saved = add_save(step, step.log.save_count - 1, tracked, Geometry.of(tensor), make_witness(tensor))
    saved.source = SavedObject.of(tensor)
    if value.state is ABSENT:
        storages.share(tracked, tensor)
        if (
            value.info.label is CAST
            and value.recipe
            and [bool(v.weight) for v in value.recipe.inputs] == [True]
        ):
            step.ledger.count_weight_copy(value)
    step.queue = None
    try:
        step.ledger.look()
    except Exception:
        del saved  # The error's traceback holds this frame.
        raise
    stats.clock += 1
    stats.mark_level(table.used_bytes)
    if region is not None:
        region.add_saved(tracked, position)
    return saved


def add_save(
    step: Step, index: int, tracked: TrackedStorage, geometry: Geometry, witness: torch.Tensor
) -> Saved:
    info = tracked.value.info
    if not tracked.value.saves:
        tracked.geometry = geometry
        if info.label is OUTSIDE and 2 * (viewed_bytes := geometry.nbytes) < info.nbytes:
            info.viewed_bytes = viewed_bytes
        step.saved_storages[tracked] = None
    elif tracked.geometry != geometry:
        tracked.geometry = None
        if info.viewed_bytes is not None:
            info.viewed_bytes = min(info.viewed_bytes + geometry.nbytes, info.nbytes)
    if info.saved_from is None:
        info.saved_from = step.stats.clock
    step.table.add_save(tracked)
    return Saved(step, index, tracked, geometry, witness)


def hint(step: Step, tensors: Sequence[torch.Tensor], policy: CheckpointPolicy) -> None:
    """`MUST_RECOMPUTE` binds the open region alone."""
    regions = step.storages.regions
    for tracked in filter(None, map(step.storages.track, tensors)):
        if policy is not CheckpointPolicy.MUST_RECOMPUTE:
            step.table.set_policy(tracked.value, policy)
        elif regions and regions[-1].recipe is not None:
            regions[-1].note(RegionNote.MUST_RECOMPUTE, tracked)


def enter_region(
    step: Step, tensors: Sequence[torch.Tensor], call: RegionCall, inputs: Sequence[Kept], position: int
) -> None:
    regions = step.storages.regions
    region = OpenRegion(step.storages, call, len(regions))
    region.enter(inputs, tensors, regions[-1] if position >= 0 else None, position)
    regions.append(region)


def exit_region(step: Step, tensors: object, inputs: Sequence[Kept] | None) -> list[Taken | Kept] | None:
    """If it has to replay like a region on its own, return its inputs as saved tensors."""
    region = step.storages.regions.pop()
    try:
        if inputs is None or not region.needs_lockstep or region.is_automatic:
            return None
        step.log.close("a region holds a collective, or reads sharded weights")
        saved = [_save_input(step, *pair) for pair in zip(region.operands, inputs, strict=True)]
        region.withdraw()
        return saved
    finally:
        region.exit()


def _save_input(step: Step, operand: Operand | Kept | None, kept: Kept) -> Taken | Kept:
    if isinstance(operand, Kept):
        return operand
    if operand is None or not (operand.value.on_hand or missing_ancestry(operand.value)):
        # The copy did not fit, or the plan has skipped it, counting on values that are gone.
        return kept if kept.is_stale else step.pack(kept.tensor)
    return _save_copy(step, *operand)


def _save_copy(step: Step, copy: Value, geometry: Geometry) -> Saved:
    if copy.info.saved_from is None:
        copy.info.saved_last = step.stats.clock
        copy.info.fate = copy.info.fate or (KEEP if copy.on_hand else RECOMPUTE)
    tracked = copy.tracked or TrackedStorage(-1, weak_storage(copy.storage), copy, 0)
    saved = add_save(step, -1, tracked, geometry, torch.empty(0, dtype=geometry.dtype, device="cpu"))
    step.table.settle(copy)
    return saved
