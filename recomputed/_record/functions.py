"""Records a custom Function, which is also what a compiled graph is.

Its ops are recorded like any others for as long as they are all that it does. Once it has shown kernels, they
are only watched, and its results get one recipe: its `forward`, called again.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from recomputed import _compat
from recomputed._graph.rows import FUNCTION_RECIPE, Row
from recomputed._memory.geometry import Geometry
from recomputed._memory.values import SHARED, Recipe, TrackedStorage, Value, Workspace
from recomputed._record.capture import Capture, NoRecipe
from recomputed._record.costs import estimate_opaque_seconds
from recomputed._record.function_call import FunctionCall
from recomputed._record.probe import Probe
from recomputed._record.recipe import Operand
from recomputed._record.storages import Storages
from recomputed._record.traits import is_parameter

_TIE_BREAK = 1e-9


class FunctionRecipe(Recipe):
    is_opaque = True

    def __init__(self, call: FunctionCall, operands: list[Operand]) -> None:
        super().__init__()
        self._call, self._operands = call, operands
        self.inputs = tuple(dict.fromkeys(operand.value for operand in operands))
        written = call.code.written
        self._written = [o.value for o, at in zip(operands, call.operands, strict=True) if at in written]
        self._is_due = False

    @property
    def sets_global_random_state(self) -> bool:
        return self._call.draws

    def view_of(self, value: Value) -> Geometry | None:
        return self._call.views.get(self.outputs()[value])

    def seconds_for(self, value: Value) -> float:
        # What only its own backward reads shares one replay. Once that is here, each would cost another.
        share = 1 if value.uses or self._is_due else value.nbytes / max(self.nbytes, 1)
        return self.info.seconds * share * (1 + self.info.index * _TIE_BREAK)

    def replay(self, workspace: Workspace) -> None:
        self._is_due |= _compat.backward_id() != -1
        copies = {value: workspace.take(value) for value in dict.fromkeys(self._written)}
        tensors = [
            geometry.on(copies[value] if value in copies else workspace.read(value))
            for value, geometry in self._operands
        ]
        workspace.log(Row.REPLAY, self.index)
        self.deliver(workspace, self._call.replay(tensors))


def enter(storages: Storages, call: FunctionCall, *, is_trusted: bool) -> None:
    """A trusted Function is one of torch's own, which has no kernels and no state."""
    code, codes = call.code, storages.codes
    call.probe = Probe(storages.device, call.tensors)
    if not is_trusted:
        codes.is_relied_on = True
        for position, tensor in enumerate(call.tensors):
            storages.expose(tensor, code, is_written=position in code.written and code.has_kernels)
        code.calls += 1
        storages.ledger.expect(code.made_bytes)


def leave(storages: Storages, call: FunctionCall) -> None:
    code, tensors, probe = call.code, call.event_tensors, call.probe or Probe(storages.device, call.tensors)
    fresh = _fresh_results(storages, tensors, call, probe)
    obstacle = call.obstacle or probe.obstacle(is_functional=call.is_compiled)
    if obstacle is not None and storages.region_probe is not None:
        storages.region_probe.forbid(f"it calls {code}, and {obstacle}")
    if not code.has_kernels:
        lacks_recipes = not all(_has_recipe(storages.find(storage)) for storage in fresh)
        if lacks_recipes and obstacle is not None:
            storages.table.stats.obstacle = f"{code} is not called again, as {obstacle}"
        if not (lacks_recipes and obstacle is None and call.operands):
            return
        storages.codes.learn(code, has_kernels=True)
        storages.log.close(f"{code} has turned out to have kernels")
        call.note_views()
    # Whatever its ops have made or written, its kernels may have written too.
    for made in storages.tracked_since(call.storages_before):
        if made.storage() not in probe.given and made.weights is None:
            storages.disturb(made)
    written = {
        tracked: t
        for t, position in enumerate((*call.operands, *call.others))
        if position in code.written and (tracked := storages.find_tensor(tensors[t])) is not None
    }
    recipe = None
    if obstacle is None and (fresh or written):
        try:
            recipe = _make_recipe(storages, tensors, call, written, [tensors[t] for t in fresh.values()])
        except NoRecipe:
            obstacle = "one of its arguments cannot be had again"
    if obstacle is not None:
        storages.table.stats.obstacle = f"{code} is not called again, as {obstacle}"
    _add_results(storages, tensors, call, recipe, fresh, written)


def _fresh_results(
    storages: Storages, tensors: Sequence[torch.Tensor], call: FunctionCall, probe: Probe
) -> dict[torch.UntypedStorage, int]:
    """The storages that the call has made, each with the position of its largest result."""
    fresh: dict[torch.UntypedStorage, int] = {}
    for t in range(len(call.tensors), len(tensors)):
        tensor = tensors[t]
        if not _compat.is_ordinary(tensor) or tensor.device != storages.torch_device or is_parameter(tensor):
            continue
        storage = tensor.untyped_storage()
        tracked = storages.find(storage)
        is_old = storage in probe.given or (storage in probe.found and not call.is_compiled)
        if is_old or (tracked is not None and tracked.index < call.storages_before):
            continue
        if storage not in fresh or tensor.nbytes > tensors[fresh[storage]].nbytes:
            fresh[storage] = t
    return fresh


def _has_recipe(tracked: TrackedStorage | None) -> bool:
    return tracked is not None and tracked.value.recipe is not None


def _make_recipe(
    storages: Storages,
    tensors: Sequence[torch.Tensor],
    call: FunctionCall,
    written: dict[TrackedStorage, int],
    results: list[torch.Tensor],
) -> FunctionRecipe:
    operands = tuple(tensors[: len(call.operands)])
    for position, tensor in zip(call.operands, operands, strict=True):
        tracked = storages.find_tensor(tensor)
        if position in call.code.written or tracked in written:
            # Its bytes from before the call are gone, so only a recipe from before the call can give them.
            old = tracked.value if tracked is not None and written[tracked] < len(operands) else None
            recipe = old.recipe if old is not None and old.state <= SHARED else None
            if recipe is None or recipe.is_region or recipe.index >= call.recipes_before:
                raise NoRecipe
    capture = Capture(storages, operands, {}, results, (), reads_any_size=True)
    capture.log_operands()
    return FunctionRecipe(call, list(map(Operand, capture.operands, capture.args)))


def _add_results(
    storages: Storages,
    tensors: Sequence[torch.Tensor],
    call: FunctionCall,
    recipe: FunctionRecipe | None,
    fresh: dict[torch.UntypedStorage, int],
    written: dict[TrackedStorage, int],
) -> None:
    positions = [t for t in written.values() if recipe is not None and t < len(call.operands)]
    for target, t in written.items():
        if t not in positions:
            storages.disturb(target)
    values = []
    for t in (*positions, *fresh.values()):
        tensor = tensors[t]
        value = storages.new_value(call.code, tensor.untyped_storage().nbytes())
        value.info.opaque, value.info.call = call.code, call.storages_before
        values.append(value)
        tracked = storages.find_tensor(tensor)
        if tracked is None:
            storages.add(tensor, value)
        if recipe is not None:
            if recipe.index < 0:
                storages.add_recipe(recipe, FUNCTION_RECIPE, value.info)
            storages.set_maker(value, recipe, t)
            storages.note_trunk(value, recipe)
        if tracked is not None:
            storages.supersede(tracked, value)
            storages.take_version(tracked, tensor)
    for tensor in call.dirty_tensors:
        storages.expect_version_bump(storages.find_tensor(tensor))
    if values:
        info, code = values[0].info, call.code
        code.made_bytes = sum(value.nbytes for value in values)
        info.seconds = info.seconds or estimate_opaque_seconds(storages.device, call.tensors, code.made_bytes)
        info.stopwatch = call.stopwatch
