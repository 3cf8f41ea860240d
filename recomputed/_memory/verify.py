"""A net under recipes: what a replay makes is compared with what the forward had.

It catches code that writes behind the dispatcher where nothing else gives it away. It can take a recipe
away, and never grants one: a hidden update may be zero today and not tomorrow.

The first time that a result is dropped, it is replayed at once if there is room, and a mismatch costs
nothing. Without room, a checksum is kept for the replay in backward, where a mismatch is an error. Once
opaque code or a tensor of the program's is relied on, one look is not enough, and every drop leaves a
checksum.

A site is a place in the program. The layers of a loop share one, and only some of them may be written, so a
match counts for that one visit. A mismatch counts for the whole site.

On an accelerator the checksums are compared before backward returns, with one wait for the device. That is
too late if a hook may update a weight inside backward, so then the host waits for each.

An op may leave a workspace or a seed unfilled, which then differs by chance. So a result that is not known to
be filled gets no checksum, and its mismatch counts for that result alone.
"""

from __future__ import annotations

import logging
import weakref
from typing import NamedTuple, NoReturn

import torch
from torch.utils.checkpoint import CheckpointError

from offload import Device
from offload.errors import suppress_out_of_memory
from recomputed import _compat
from recomputed._graph.log import ValueInfo
from recomputed._graph.opaque import OpaqueCode, OpaqueCodes
from recomputed._graph.rows import Row
from recomputed._memory.aliases import has_alias, has_other_owner
from recomputed._memory.checksums import Checksum, checksum, mismatches
from recomputed._memory.geometry import Geometry, copy_bytes
from recomputed._memory.lineage import Chain, chain_to, reads_lent_value
from recomputed._memory.stats import profiler_label
from recomputed._memory.table import Table
from recomputed._memory.values import ARRIVING, HELD, SHARED, Value

_log = logging.getLogger("recomputed")

# Where each result is made from the one before, replaying them all takes the square of their number. So after
# this many replays, and so many more for each of its ops, a step goes on with checksums.
_FREE_REPLAYS, _REPLAYS_PER_OP = 256, 2
# Opaque code returns seeds and counters that it has not filled, and keeping them costs nothing.
_SCRAP_BYTES = 64
_UNSEEN_WRITES = (
    "A fused optimizer, .data, NumPy and pointers write with no new version. Write weights and inputs after "
    "the last backward, or by torch ops inside the scheduler's block and outside backward, where the old "
    "values are copied first."
)


class Expected(NamedTuple):
    """What a dropped value has to come back as."""

    checksum: Checksum
    view: Geometry | None
    #: Whether a replay is compared every time. A script then has rows for that.
    is_lasting: bool


class _Comparison(NamedTuple):
    expected: Expected
    actual: Checksum
    info: ValueInfo
    infos: list[ValueInfo]
    #: What has been verified if they match.
    visit: object


class Verifier:
    def __init__(self, device: Device) -> None:
        self._device = device
        self.codes = OpaqueCodes()
        self.expected: weakref.WeakKeyDictionary[Value, Expected] = weakref.WeakKeyDictionary()
        self._matched: set[object] = set()
        self._refused: set[object] = set()
        self._pending: list[_Comparison] = []
        self._replays = 0
        #: Whether the program has a way to write unseen what replays read or make.
        self.suspects_writes = False
        self.has_dropped_unchecked = False
        #: The storages of all weights so far.
        self.weights: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._weight_values: weakref.WeakSet[Value] = weakref.WeakSet()
        #: Whether this step has met a new weight with other tensors on its memory. They may be mere views.
        self._has_doubts = False
        #: For what unchecked drops would be rebuilt from, as it was when the suspicion arose.
        self._sources: weakref.WeakKeyDictionary[Value, Checksum] = weakref.WeakKeyDictionary()

    def begin_step(self) -> None:
        self._replays, self._has_doubts = 0, False
        self.codes.begin_step()

    def add_weight(self, table: Table, value: Value, tensor: torch.Tensor) -> None:
        """`tensor` is the weight, or a view of it."""
        self._weight_values.add(value)
        storage = tensor.untyped_storage()
        if storage not in self.weights:
            self.weights.add(storage)
            self._has_doubts |= has_alias(storage, 1 + (_compat.base_of(tensor) is not None))
            if has_other_owner(storage):
                self.suspect_writes(table)

    def has_aliased_weight(self) -> bool:
        """Ask when no graph is alive, as that holds views of weights."""
        return any(map(has_alias, self.weights))

    def end_block(self, table: Table, *, is_graph_gone: bool) -> None:
        if self.has_aliased_weight() if is_graph_gone and self._has_doubts else self._sources_in_place(table):
            self.suspect_writes(table)

    def suspect_writes(self, table: Table) -> None:
        """From now on every drop leaves a checksum. For those made so far, their sources get one."""
        if self.suspects_writes:
            return
        self.suspects_writes = True
        if self.has_dropped_unchecked:
            self.codes.has_changed = True
            table.streams.join()
            for value in self._sources_in_place(table):
                assert value.storage is not None
                self._sources[value] = checksum(self._device, value.storage)
            table.streams.join()  # The write may come on any of them.

    def _sources_in_place(self, table: Table) -> list[Value]:
        """What dropped values would be rebuilt from, and the program can still write."""
        shared = (value for value in table.shared if value.recipe is None or value.info.is_filled)
        weights = (value for value in self._weight_values if value.weight and value.storage is not None)
        return [value for value in (*shared, *weights) if value.claims]

    def check_source(self, value: Value, storage: torch.UntypedStorage) -> None:
        """A replay is about to read it."""
        before = self._sources.get(value) if self._sources else None
        if before is not None and mismatches(self._device, [(before, checksum(self._device, storage))]):
            what = f"a parameter of shape {tuple(value.weight.owner.shape)}" if value.weight else "a tensor"
            raise CheckpointError(
                f"A dropped tensor cannot be rebuilt: {what} that it was made from has been modified in "
                f"place since the forward. {_UNSEEN_WRITES}"
            )

    def allows(self, table: Table, value: Value, room_bytes: int) -> bool:
        """Whether `value` may be dropped, as far as a replay can show now."""
        recipe, code = value.recipe, value.info.opaque
        assert recipe is not None
        site = _site(value.info, value.log.infos)
        if recipe.is_region or site is None:
            return True
        if _is_scrap(value) or (code is not None and code.exclusion is not None):
            return False
        if self.suspects_writes and not value.info.is_filled:  # It could leave no checksum.
            return False
        places = site, _refusal(value.info, value.log.infos)
        if not self._refused.isdisjoint(places):
            return False
        if _visit(value) in self._matched or not recipe.is_comparable(value):
            return True
        # On the side stream, a check that stopped half way would leave reads that no fence records.
        is_affordable = self._replays <= _FREE_REPLAYS + _REPLAYS_PER_OP * value.log.recipe_count
        chain = chain_to(value) if is_affordable and table.streams.fence is None else None
        # The device may have less room than the budget.
        with suppress_out_of_memory():
            verdicts = chain and _replay_matches(table, value, chain, room_bytes)
            if chain is not None and verdicts is not None:
                self._replays += sum(len(step.outputs()) for step, _ in chain.steps)
                for each, matches in verdicts.items():
                    if matches:
                        self._matched.add(_visit(each))
                    else:
                        self._refuse(each.info, each.log.infos)
        return self._refused.isdisjoint(places)

    def before_drop(self, table: Table, value: Value) -> None:
        recipe = value.recipe
        assert recipe is not None
        is_checked = value.info.is_filled and recipe.is_comparable(value) and not _is_scrap(value)
        if value in self.expected:
            return
        is_exposed = self.suspects_writes or self.codes.is_relied_on or value.log.has_left_block
        is_lasting = is_checked and (is_exposed or reads_lent_value(value))
        self.has_dropped_unchecked |= not is_lasting
        if not is_checked:
            return
        if is_lasting or self._has_doubts or not (recipe.is_region or _visit(value) in self._matched):
            view = recipe.view_of(value)
            self.expected[value] = Expected(
                checksum(self._device, _original(table, value), view), view, is_lasting
            )
            if is_lasting:
                value.log.add(Row.CHECKSUM, value.index)

    def after_replay(self, value: Value, storage: torch.UntypedStorage, position: int) -> None:
        expected = self.expected.get(value) if self.expected else None
        if expected is None:
            return
        if expected.is_lasting:
            value.log.add(Row.COMPARE, value.index, position)
        info, log = value.info, value.log
        if not self.compare(expected, storage, info, log.infos, _visit(value), at_once=log.has_hooked_weight):
            self._report(info, log.infos)
        if not expected.is_lasting:
            del self.expected[value]

    def compare(
        self,
        expected: Expected,
        storage: torch.UntypedStorage,
        info: ValueInfo,
        infos: list[ValueInfo],
        visit: object = None,
        *,
        at_once: bool,
    ) -> bool:
        """On an accelerator the answer is left to `finish` if it can be, as asking now stalls the host."""
        actual = checksum(self._device, storage, expected.view)
        if self._device.is_accelerator and not at_once:
            self._pending.append(_Comparison(expected, actual, info, infos, visit))
        elif mismatches(self._device, [(expected.checksum, actual)]):
            return False
        else:
            self._matched.add(visit)
        return True

    @property
    def has_pending(self) -> bool:
        return bool(self._pending)

    def finish(self) -> None:
        """Call it before backward returns, once the current stream has waited for all replays."""
        pending, self._pending = self._pending, []
        positions = mismatches(self._device, [(each.expected.checksum, each.actual) for each in pending])
        self._matched.update(each.visit for i, each in enumerate(pending) if i not in positions)
        if positions:
            # Those that follow the first may only have been made from it.
            first = pending[positions[0]]
            self._report(first.info, first.infos)

    def forget_pending(self) -> None:
        """Their step has failed."""
        self._pending.clear()

    def _refuse(self, info: ValueInfo, infos: list[ValueInfo]) -> None:
        self._refused.add(_refusal(info, infos))
        self.codes.has_changed = True
        _log.info("a replay of %s gave other bytes: its results are not recomputed", info.label)

    def _report(self, info: ValueInfo, infos: list[ValueInfo]) -> NoReturn:
        self._refuse(info, infos)
        suspects = _suspects(info, infos)
        for code in suspects:
            self.codes.exclude(code, "a replay gave other bytes than the forward had")
        message = f"A replay of {info.label} gave other bytes than the forward had. "
        if suspects:
            names = " or ".join(map(str, suspects))
            message += (
                f"{names} does not repeat itself, or writes tensors that it does not own. What it makes is "
                "no longer recomputed, so zero the gradients and run the step again. To have that from the "
                "start, pass it to recomputed.never_recompute()."
            )
        else:
            message += (
                "Its kernel does not repeat itself, or that tensor or one that it was made from has been "
                f"written. {_UNSEEN_WRITES} Launch kernels from an autograd.Function. Results from that "
                "place in the program are no longer recomputed, so zero the gradients and run the step again."
            )
        raise CheckpointError(message)


def _maker(info: ValueInfo, infos: list[ValueInfo]) -> ValueInfo | None:
    return infos[info.maker] if info.maker is not None and info.maker < len(infos) else None


def _site(info: ValueInfo, infos: list[ValueInfo]) -> object:
    """What the values from the same place in the program have in common."""
    maker = _maker(info, infos)
    if maker is None:
        return None
    if isinstance(maker.label, OpaqueCode):
        return maker.label, info.index - maker.index
    return maker.label, maker.site, tuple([infos[index].label for index in maker.inputs])


def _refusal(info: ValueInfo, infos: list[ValueInfo]) -> object:
    """What a mismatch counts for."""
    site, maker = _site(info, infos), _maker(info, infos)
    return site if info.is_filled or maker is None else (site, info.index - maker.index)


def _is_scrap(value: Value) -> bool:
    return value.recipe is not None and value.recipe.is_opaque and value.nbytes <= _SCRAP_BYTES


def _visit(value: Value) -> object:
    assert value.recipe is not None
    maker = value.recipe.info
    return _site(value.info, value.log.infos), maker.visit, value.info.index - maker.index


def _suspects(info: ValueInfo, infos: list[ValueInfo]) -> list[OpaqueCode]:
    """The opaque code that has made or had the nearest of its ancestors."""
    level, seen = [info], {info.index}
    while level and not any(each.opaque for each in level):
        parents = {i for each in level if (maker := _maker(each, infos)) for i in maker.inputs} - seen
        seen |= parents
        level = [infos[index] for index in sorted(parents)]
    made = [each.label for each in level if isinstance(each.label, OpaqueCode)]
    return list(dict.fromkeys([*made, *(each.opaque for each in level if each.opaque)]))


def _original(table: Table, value: Value) -> torch.UntypedStorage:
    assert value.storage is not None
    table.streams.join()
    return value.storage if value.state is SHARED else table.read(value)


def _replay_matches(table: Table, value: Value, chain: Chain, room_bytes: int) -> dict[Value, bool] | None:
    """For `value`, and for the other results of its recipe that are here to be compared."""
    if any(recipe.is_region for recipe, _ in chain.steps):
        return None
    last = value.recipe
    assert last is not None
    # A call's results are counted one by one, so those that follow this one take room that seems free.
    waiting_bytes = sum(each.nbytes for each in last.outputs() if each is not value and each.state is SHARED)
    needed_bytes = chain.peak_bytes(with_sources=False) + waiting_bytes
    if needed_bytes > room_bytes or any(v.storage is None or v.state is ARRIVING for v in chain.sources()):
        return None
    table.stats.peak_bytes = max(table.stats.peak_bytes, table.used_bytes + needed_bytes)
    at_hand = (each for each in last.outputs() if each is value or each.state is HELD)
    compared = [each for each in at_hand if last.is_comparable(each) and not _is_scrap(each)]
    scratch, last_reads = _Scratch(table), chain.last_reads()
    with profiler_label("verify", value.info):
        for i, (recipe, outputs) in enumerate(chain.steps):
            scratch.wanted = compared if recipe is last else outputs
            recipe.replay(scratch)
            for parent in recipe.inputs:
                if last_reads[parent] == i:
                    scratch.made.pop(parent, None)
        return {
            each: _are_equal(table.device, _original(table, each), scratch.made[each], last.view_of(each))
            for each in compared
        }


def _are_equal(
    device: Device, first: torch.UntypedStorage, second: torch.UntypedStorage, view: Geometry | None
) -> bool:
    nbytes = first.nbytes()
    if nbytes != second.nbytes():
        return False
    if view is not None:
        return not mismatches(device, [(checksum(device, first, view), checksum(device, second, view))])
    # Wide elements, because a comparison on an accelerator allocates a flag for each.
    geometry = Geometry.of_bytes(nbytes) if nbytes % 8 else Geometry(torch.int64, (nbytes // 8,), (1,), 0)
    return bool(device.launch(torch.ops.aten.equal.default, (geometry.on(first), geometry.on(second)), {}))


class _Scratch:
    """Replays beside the table, and leaves that as it is."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self.device = table.device
        self.wanted: list[Value] = []
        self.made: dict[Value, torch.UntypedStorage] = {}

    def read(self, value: Value) -> torch.UntypedStorage:
        return self.made[value] if value in self.made else self._table.read(value)

    def take(self, value: Value) -> torch.UntypedStorage:
        return copy_bytes(self.device, self.read(value), 0, value.nbytes)

    def wants(self, value: Value) -> bool:
        return value in self.wanted

    def deliver(self, value: Value, storage: torch.UntypedStorage, position: int) -> None:
        self.made[value] = storage

    def log(self, kind: Row, a: int = 0, b: int = 0) -> None:
        pass
