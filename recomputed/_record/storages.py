"""The storages of one step on one device, and the value that each holds."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch

from recomputed import _compat
from recomputed._graph.log import COPY, OUTSIDE, OVERWRITTEN, WEIGHT, Log, ValueInfo
from recomputed._graph.opaque import OpaqueCode
from recomputed._graph.rows import RECOMPUTE, Row, Source
from recomputed._memory.geometry import Geometry, copy_bytes, make_witness
from recomputed._memory.ledger import Ledger
from recomputed._memory.lineage import missing_ancestry
from recomputed._memory.values import ABSENT, SHARED, Recipe, Snapshot, TrackedStorage, Value, Weight
from recomputed._record.ops import CLONE
from recomputed._record.recipe import Operand, OpRecipe
from recomputed._record.traits import is_parameter, traits_of

if TYPE_CHECKING:
    from recomputed._record.function_call import FunctionCall
    from recomputed._record.probe import Probe
    from recomputed._record.regions import OpenRegion

#: A copy starts at a multiple of this, because a kernel may sum in another order at another alignment.
ALIGNMENT = 256
_SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


def feeds_ledger(hooks: _compat.Hooks | None) -> bool:
    """Whether these saved-tensor hooks are a scheduler's, or those of a region that it has collected."""
    return hooks is not None and getattr(getattr(hooks[0], "__self__", None), "feeds_ledger", False)


class Storages:
    def __init__(self, ledger: Ledger, log: Log) -> None:
        self.ledger, self.table, self.log = ledger, ledger.table, log
        self.advice = ledger.advice
        self.device = ledger.table.device
        self.torch_device = self.device.torch_device
        # By `id` of the storage. Ids are reused, so a hit counts only if its storage is that one.
        self.by_id: dict[int, TrackedStorage] = {}
        #: Counts collectives and reads of gathered weights, whose order all ranks have to agree on.
        self.lockstep_events = 0
        self.scope: str | None = None
        #: Innermost last.
        self.regions: list[OpenRegion] = []
        self.codes = ledger.verifier.codes
        #: The outermost custom Function that is running, and the bit of `Context` that says where ops stand.
        self.function: FunctionCall | None = None
        self.place = 0
        #: Watches the running region, if no one has asked for that.
        self.region_probe: Probe | None = None
        #: Called for each value that is held, and has no recipe.
        self.on_stuck: Callable[[ValueInfo], None] | None = None
        self.copied_bytes = 0
        self.copied: list[TrackedStorage] = []
        self._positions: dict[int, int] = {}
        self._gathered: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def log_event(
        self,
        kind: Row,
        a: int = 0,
        b: int = 0,
        tensors: Sequence[torch.Tensor] = (),
        *,
        returns: bool = False,
        start: int = 0,
        overwrites: bool = False,
    ) -> None:
        """The first `start` of `tensors` have been logged with the event before."""
        log = self.log
        log.add_event(kind, a, b, len(tensors) - start, returns)
        if not log.is_open:
            return
        self._positions = {id(tensor): t for t, tensor in enumerate(tensors)}
        first_on: dict[int, int] = {}
        for t, tensor in enumerate(tensors):
            storage = _compat.storage_of(tensor)
            if storage is None:
                log.close("a tensor has no storage")
                return
            tracked, first = self.find(storage), first_on.setdefault(id(storage), t)
            if t >= start:
                traits = traits_of(tensor, tracked, self.device, overwritten=overwrites and not t)
                log.add(Row.TENSOR, -1 - first if tracked is None else tracked.index, traits)

    def position(self, tensor: torch.Tensor) -> int:
        return self._positions.get(id(tensor), -1)

    def new_info(self, label: object, nbytes: int) -> ValueInfo:
        info = self.log.new_info(label, nbytes)
        info.scope = self.scope
        self.advice.compare(info)
        return info

    def new_value(self, label: object, nbytes: int) -> Value:
        return Value.new(self.log, self.new_info(label, nbytes))

    def add_recipe(self, recipe: Recipe, op: int, info: ValueInfo) -> None:
        """Call it after the rows of its operands. `info` stands for it in the trace."""
        recipe.index, recipe.info = self.log.recipe_count, info
        self.log.recipe_count += 1
        self.log.add(Row.RECIPE, recipe.index, op, info.index)
        if self.advice.pattern is None:
            info.inputs = tuple([v.info.index for v in recipe.inputs if v.weight is None])

    def set_maker(self, value: Value, recipe: Recipe, position: int = 0, complete_at: int = 0) -> None:
        value.info.maker = recipe.info.index
        self.table.set_recipe(value, recipe, position, complete_at)

    def forbid_call(self, obstacle: str) -> None:
        """The running Function, if there is one, must not be called again."""
        function = self.function
        if function is not None and function.probe is not None:
            function.probe.forbid(obstacle)

    def forbid_replay(self, obstacle: str) -> None:
        """Something runs now that must run only once, so nothing around it may be called again unasked."""
        self.forbid_call(obstacle)
        if self.region_probe is not None:
            self.region_probe.forbid(obstacle)

    def note_trunk(self, value: Value, recipe: Recipe) -> None:
        info = value.info
        for parent in recipe.inputs:
            if not (parent.saves or parent.is_lent) and parent.weight is None:
                info.on_trunk |= parent.info.on_trunk or parent.uses > 1
                if not parent.anchored:
                    info.trunk_length = max(info.trunk_length, parent.info.trunk_length + (parent.uses > 1))

    # Finding storages

    def find(self, storage: torch.UntypedStorage) -> TrackedStorage | None:
        tracked = self.by_id.get(id(storage))
        return tracked if tracked is not None and tracked.storage() is storage else None

    def find_tensor(self, tensor: torch.Tensor) -> TrackedStorage | None:
        storage = _compat.storage_of(tensor)
        if storage is None and tensor.layout in _SPARSE_LAYOUTS:
            # It may share its values with the dense tensor that it was made from.
            values = torch.ops.aten._values if tensor.is_sparse else torch.ops.aten.values
            with _compat.unobserved():
                storage = _compat.storage_of(values(tensor))
        return None if storage is None else self.find(storage)

    def tracked_since(self, count: int) -> list[TrackedStorage]:
        """Those still alive that came after the first `count`."""
        recent = itertools.takewhile(lambda tracked: tracked.index >= count, reversed(self.by_id.values()))
        return [tracked for tracked in recent if tracked.storage() is not None]

    def track(self, tensor: torch.Tensor) -> TrackedStorage | None:
        """The tensor's storage, up to date with any write, or `None` if it cannot be followed."""
        if not _compat.is_ordinary(tensor):
            return None
        storage = tensor.untyped_storage()
        tracked = self.find(storage)
        if tracked is None:
            if tensor.device != self.torch_device:
                return None
        elif tracked.weights is not None:
            self.lockstep_events += self.is_gathered(tracked.value)
            return tracked
        elif tracked.value.state <= SHARED and is_parameter(tensor):
            # An alias came first, such as `weight.detach()`, or the op that gathered the weight's data.
            # Neither says whose it is.
            self.disturb(tracked)
        else:
            value = tracked.value
            if _compat.version_of(tensor) > tracked.version:
                self.disturb(tracked)
                self.take_version(tracked, tensor)
            elif not (storage.resizable() or value.state > SHARED or value.may_meet_numpy):
                # NumPy has its memory, and writes without a trace. A held one is just a reload's buffer.
                self.disturb(tracked)
            return tracked
        if not is_parameter(tensor):
            return self.add(tensor, self.new_value(OUTSIDE, storage.nbytes()))
        tracked = self.add(tensor, self.new_value(WEIGHT, storage.nbytes()))
        self._add_weight(tracked, tensor, tracked.value)
        self.lockstep_events += self.is_gathered(tracked.value)
        return tracked

    def add(self, tensor: torch.Tensor, value: Value) -> TrackedStorage:
        is_result = type(value.info.label) is not str
        storage, log = tensor.untyped_storage(), self.log
        tracked = TrackedStorage(log.storage_count, weakref.ref(storage), value, _compat.version_of(tensor))
        # A dead storage may have had this id, and would hand on its place in the order.
        self.by_id.pop(id(storage), None)
        self.by_id[id(storage)] = tracked
        log.storage_count += 1
        if is_result:
            self.ledger.limit.outlook.note(value.nbytes)
        log.add(Row.TRACK, tracked.index, self.position(tensor), value.index, is_result)
        return tracked

    def retrack(self, tracked: TrackedStorage, storage: torch.UntypedStorage) -> None:
        """Backward gives the program a value that has been rebuilt or reloaded."""
        if storage is tracked.value.storage and tracked.storage() is None:
            tracked.storage = weakref.ref(storage)
            self.by_id[id(storage)] = tracked
            self.log.add(Row.RETRACK, tracked.index)

    def untrack(self, keep: Callable[[Value], object]) -> None:
        for key, tracked in list(self.by_id.items()):
            if not keep(tracked.value):
                del self.by_id[key]
                self.log.add(Row.UNTRACK, tracked.index)

    # Parameters

    def weight(self, tracked: TrackedStorage, tensor: torch.Tensor) -> Value | None:
        """The value of the parameter that `tensor` views, if recipes may read that in place."""
        weights = tracked.weights
        assert weights is not None
        if is_parameter(tensor):
            value = weights.get(id(_compat.base_or_self(tensor)))
            if value is None or value.intact_weight() is None:
                # It is too late to copy a changed one. Recipes that read the old value find that out.
                value = self.new_value(WEIGHT, tensor.untyped_storage().nbytes())
                self._add_weight(tracked, tensor, value)
        else:
            # An alias. It can only be told whose if one parameter has the whole storage.
            value, *others = weights.values()
            if others or value.weight is None or value.weight.owner.nbytes != value.nbytes:
                return None
        return None if self.is_gathered(value) or value.intact_weight() is None else value

    def _add_weight(self, tracked: TrackedStorage, tensor: torch.Tensor, value: Value) -> None:
        owner = _compat.base_or_self(tensor)
        self.table.make_weight(value, Weight(owner, _compat.version_of(owner), tracked.storage))
        self.ledger.limit.census.add_weight(owner)
        if not self.is_gathered(value):
            self.ledger.verifier.add_weight(self.table, value, tensor)
        if owner.requires_grad:
            self.ledger.limit.outlook.note(owner.nbytes)
        tracked.weights = {**(tracked.weights or {}), id(owner): value}
        self.log.add(Row.WEIGHT, value.index, self.position(tensor), tracked.index)

    def is_gathered(self, value: Value) -> bool:
        """Whether it is a weight that is freed and gathered again between uses."""
        if value.weight is None or not _compat.may_gather_parameters():
            return False
        if id(value.weight.owner) not in self._gathered:
            self._gathered.update((id(p), p) for p in _compat.gathered_parameters())
        return id(value.weight.owner) in self._gathered

    # Writes

    def expect_version_bump(self, tracked: TrackedStorage | None) -> None:
        if tracked is not None and tracked.weights is None:
            tracked.version += 1
            self.log.add(Row.BUMP_VERSION, tracked.index)

    def take_version(self, tracked: TrackedStorage, tensor: torch.Tensor) -> None:
        tracked.version = _compat.version_of(tensor)
        self.log.add(Row.SET_VERSION, tracked.index, self.position(tensor))

    def expose(self, tensor: torch.Tensor, code: OpaqueCode, *, is_written: bool = False) -> None:
        """Opaque code is about to get it. What cannot be made again has to be copied before a write."""
        tracked = self.find_tensor(tensor) and (self.track(tensor) or self.find_tensor(tensor))
        if tracked is None:
            return
        value = tracked.value
        is_relied_on = value.state > SHARED or (value.is_lent and value.claims > 0)
        if is_relied_on and (is_written or (tracked.weights is None and not code.calls)):
            self.disturb(tracked)
        elif tracked.weights is None:
            value.info.opaque = code

    def disturb(self, tracked: TrackedStorage) -> None:
        """The storage is written, or may have been, in a way that cannot be replayed."""
        self._forget_snapshot(tracked)
        old = tracked.value
        if tracked.weights is not None:
            for value in tracked.weights.values():
                # A copy of a changed one would be of bytes that no recipe has read.
                if value.intact_weight() is not None:
                    self.table.retire_weight(value, self.ledger.copy_for_replays(value))
            del self.by_id[id(tracked.storage())]
            self.log.add(Row.UNTRACK, tracked.index)
        elif old.recipe is not None or old.uses or old.parcel is not None:
            self.supersede(tracked, self.new_value(OVERWRITTEN, old.nbytes))

    def supersede(self, tracked: TrackedStorage, successor: Value) -> None:
        self._forget_snapshot(tracked)
        old, info = tracked.value, successor.info
        if old.saves:
            info.saved_from, old.info.saved_from = old.info.saved_from, None
            info.saved_last, info.module = old.info.saved_last, old.info.module
        if old.state is SHARED and old.recipe is not None and old.recipe.is_region:
            self.table.set_recipe(old, None)
        if old.is_lent:
            copy = self.ledger.copy_lent_value(old)
        else:
            copy = self.ledger.copy_for_replays(old) if old.state > SHARED else None
        self.table.supersede(tracked, successor, copy)
        if successor.saves and self.regions:
            self.regions[-1].adopt(tracked)

    # Holding and copying what recipes read

    def share(self, tracked: TrackedStorage, tensor: torch.Tensor) -> None:
        tracked.witness = make_witness(tensor)
        self.ledger.share(tracked, tensor.untyped_storage())
        self.log.add(Row.SHARE, tracked.index, self.position(tensor))
        if tracked.value.recipe is None and self.on_stuck is not None:
            self.on_stuck(tracked.value.info)

    def hold_in_place(self, tracked: TrackedStorage, tensor: torch.Tensor) -> None:
        """Keep the storage alive as an anchor."""
        # Under someone else's hooks, such as torch's checkpoint, the user has chosen what is held.
        if feeds_ledger(_compat.saved_tensor_hooks()):
            if tracked.value.state is ABSENT:
                self.ledger.anchor(tracked.value)
                self.share(tracked, tensor)
            self.ledger.look()

    def lend(self, tracked: TrackedStorage, tensor: torch.Tensor) -> None:
        """Let recipes read the program's own storage, for as long as nothing is about to write it."""
        value = tracked.value
        if not value.anchored:
            self.ledger.anchor(value)
        if value.state is ABSENT:
            self.share(tracked, tensor)
        if not value.is_lent:
            self.table.lend(value)
            pattern = self.advice.pattern
            value.info.may_stay_lent = pattern is None or pattern.infos[value.info.index].held_from is None

    def reuse_snapshot(self, tracked: TrackedStorage, geometry: Geometry) -> Operand | None:
        if tracked.snapshot is None:
            return None
        (value, first), (start, stop) = tracked.snapshot, geometry.byte_range()
        if first <= start and stop <= first + value.nbytes and (value.on_hand or value.recipe is not None):
            shift = first // geometry.dtype.itemsize
            return Operand(value, geometry._replace(offset=geometry.offset - shift) if shift else geometry)
        return None

    def span_of(self, tracked: TrackedStorage, geometry: Geometry) -> tuple[int, int, bool]:
        """The bytes that a snapshot would have, and whether that is the whole storage."""
        start, stop = geometry.byte_range()
        start -= start % ALIGNMENT
        if 2 * (stop - start) >= tracked.value.nbytes:
            return 0, max(stop, tracked.value.nbytes), True
        return start, stop, False

    def snapshot(
        self, tracked: TrackedStorage, tensor: torch.Tensor, *, is_put_off: bool = False
    ) -> Operand | None:
        """A private copy for recipes to read, or `None` if it does not fit. Of a lent value, it can wait."""
        geometry = Geometry.of(tensor)
        operand = self.reuse_snapshot(tracked, geometry)
        if operand is None or (tracked.value.is_lent and operand.value.recipe is not None and not is_put_off):
            start, stop, is_whole = self.span_of(tracked, geometry)
            value = self.new_value(COPY, stop - start)
            self.log.add(Row.SNAPSHOT, tracked.index, self.position(tensor), value.index, is_whole)
            tracked.snapshot = Snapshot(value, start)
            self.copied.append(tracked)
            self.copied_bytes += value.nbytes
            if is_put_off:
                self._add_copy_recipe(value, tracked.value, tensor, start)
                tracked.parts = tracked.parts or []
                tracked.parts.append(tracked.snapshot)
            else:
                self._fill(value, tracked.value, tensor, start)
            operand = self.reuse_snapshot(tracked, geometry)
        return operand

    def _add_copy_recipe(self, copy: Value, source: Value, tensor: torch.Tensor, start: int) -> None:
        self.table.add_uses(source)
        recipe = OpRecipe(CLONE, [Geometry.of_bytes(copy.nbytes, start)], {}, (source,))
        self.log.add(Row.OPERAND, self.position(tensor), source.index, Source.SPAN, copy.index)
        self.add_recipe(recipe, CLONE.index, copy.info)
        self.set_maker(copy, recipe)
        copy.info.seconds = self.device.with_launch(2 * copy.nbytes / self.device.bytes_per_second)

    def _fill(self, copy: Value, source: Value, tensor: torch.Tensor, start: int) -> None:
        copy.info.held_from = self.table.stats.clock
        if source.recipe is not None and not source.recipe.is_region:
            self._add_copy_recipe(copy, source, tensor, start)
            is_planned_away = self.advice.action_for(copy.info) is RECOMPUTE
            if is_planned_away and missing_ancestry(copy, trust_claims=True) is not None:
                return
        self.table.streams.note_current()
        if self.ledger.try_make_room(copy.nbytes):
            storage, stop = tensor.untyped_storage(), start + copy.nbytes
            storage = self.ledger.retrying(lambda: copy_bytes(self.device, storage, start, stop))
            self.log.add(Row.COPY, copy.index, self.position(tensor))
            self.table.hold(copy, storage)
            self.ledger.anchor(copy)

    def end_forward(self) -> None:
        # Writes may go unseen for a while, so the copies made so far are not to be used again.
        while self.copied:
            self._forget_snapshot(self.copied.pop())
        self.table.streams.note_current()
        self.ledger.end_forward()

    def _forget_snapshot(self, tracked: TrackedStorage) -> None:
        if tracked.snapshot is not None:
            tracked.snapshot = None
            self.log.add(Row.FORGET_SNAPSHOT, tracked.index)
