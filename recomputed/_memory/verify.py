"""A net under op recipes: the first time that a result is dropped, its replay is compared with it.

It catches code that writes behind the dispatcher where nothing else gives it away. It can take a recipe
away, and never grants one: a hidden update may be zero today and not tomorrow.

With room, the replay comes before the drop, and a mismatch costs nothing. Without, a checksum is kept for the
replay in backward, where a mismatch is an error.

A site is a place in the program. The layers of a loop share one, and only some of them may be written, so a
match counts for that one visit. A mismatch counts for the whole site.
"""

from __future__ import annotations

import contextlib
import logging
import warnings
import weakref

import torch
from torch.utils.checkpoint import CheckpointError

from recomputed import _compat
from recomputed._graph.rows import Row
from recomputed._memory.geometry import Geometry, copy_bytes
from recomputed._memory.lineage import Chain, chain_to
from recomputed._memory.stats import profiler_label
from recomputed._memory.table import Table
from recomputed._memory.values import ARRIVING, SHARED, Value

_log = logging.getLogger("recomputed")

# Where each result is made from the one before, replaying them all takes the square of their number. So after
# this many replays, and so many more for each of its ops, a step goes on with checksums.
_FREE_REPLAYS, _REPLAYS_PER_OP = 256, 2
# A checksum adds up this many columns apart, so that it changes when elements change places.
_COLUMNS = 61


class Verifier:
    def __init__(self) -> None:
        self._matched: set[object] = set()
        self._refused: set[object] = set()
        self._checksums: weakref.WeakKeyDictionary[Value, int] = weakref.WeakKeyDictionary()
        self._replays = 0

    def begin_step(self) -> None:
        self._replays = 0

    def allows(self, table: Table, value: Value, room_bytes: int) -> bool:
        """Whether `value` may be dropped, as far as a replay can show now."""
        assert value.recipe is not None
        site = value.recipe.site()
        if site is None or site in self._refused or _visit(value) in self._matched:
            return site not in self._refused
        # On the side stream, a check that stopped half way would leave reads that no fence records.
        is_affordable = self._replays <= _FREE_REPLAYS + _REPLAYS_PER_OP * value.log.recipe_count
        chain = chain_to(value) if is_affordable and table.streams.fence is None else None
        # The device may have less room than the budget.
        with contextlib.suppress(torch.OutOfMemoryError):
            matches = chain and _replay_matches(table, value, chain, room_bytes)
            if chain is not None and matches is not None:
                self._replays += len(chain.steps)
                self._conclude(value, matches)
        return site not in self._refused

    def before_drop(self, table: Table, value: Value) -> None:
        assert value.recipe is not None
        if value.recipe.fills_outputs and _visit(value) not in self._matched:
            with contextlib.suppress(torch.OutOfMemoryError):
                self._checksums[value] = _checksum(table, _original(table, value))

    def after_replay(self, table: Table, value: Value, storage: torch.UntypedStorage) -> None:
        expected = self._checksums.get(value) if self._checksums else None
        if expected is None:
            return
        matches = _checksum(table, storage) == expected
        self._conclude(value, matches)
        if matches:
            del self._checksums[value]
            return
        message = (
            f"A replay of {value.info.label} gave other bytes than the forward had. Something may have "
            "written that tensor or its inputs through a pointer: call such code from an autograd.Function. "
            "Results from that place in the program are no longer recomputed, so run the step again."
        )
        if table.device.is_accelerator and not _compat.repeats_bits():
            # It may be just a kernel that does not repeat itself, as with `cudnn.benchmark`.
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        else:
            raise CheckpointError(message)

    def _conclude(self, value: Value, matches: bool) -> None:
        assert value.recipe is not None
        if matches:
            self._matched.add(_visit(value))
        else:
            self._refused.add(value.recipe.site())
            _log.info("a replay of %s gave other bytes: its results are not recomputed", value.info.label)


def _visit(value: Value) -> object:
    recipe = value.recipe
    assert recipe is not None
    return recipe.site(), recipe.info.visit, value.info.index - recipe.info.index


def _original(table: Table, value: Value) -> torch.UntypedStorage:
    assert value.storage is not None
    table.streams.join()
    return value.storage if value.state is SHARED else table.read(value)


def _checksum(table: Table, storage: torch.UntypedStorage) -> int:
    rows, rest = divmod(storage.nbytes(), 8 * _COLUMNS)
    body = Geometry(torch.int64, (rows, _COLUMNS), (_COLUMNS, 1), 0).on(storage)
    tail = Geometry(torch.uint8, (1, rest), (rest, 1), storage.nbytes() - rest).on(storage)
    sums = (table.device.launch(torch.ops.aten.sum.dim_IntList, (part, [0]), {}) for part in (body, tail))
    return hash(tuple(number for each in sums for number in each.tolist()))


def _replay_matches(table: Table, value: Value, chain: Chain, room_bytes: int) -> bool | None:
    if any(recipe.is_region for recipe, _ in chain.steps):
        return None
    needed_bytes = chain.peak_bytes(with_sources=False)
    if needed_bytes > room_bytes or any(v.storage is None or v.state is ARRIVING for v in chain.sources()):
        return None
    table.stats.peak_bytes = max(table.stats.peak_bytes, table.used_bytes + needed_bytes)
    original, scratch = _original(table, value), _Scratch(table)
    last_reads = chain.last_reads()
    with profiler_label("verify", value.info):
        for i, (recipe, outputs) in enumerate(chain.steps):
            scratch.wanted = outputs
            recipe.replay(scratch)
            for parent in recipe.inputs:
                if last_reads[parent] == i:
                    scratch.made.pop(parent, None)
        # Wide elements, because a comparison on an accelerator allocates a flag for each.
        wide = Geometry(torch.int64, (value.nbytes // 8,), (1,), 0)
        geometry = Geometry.of_bytes(value.nbytes) if value.nbytes % 8 else wide
        pair = geometry.on(original), geometry.on(scratch.made[value])
        return bool(table.device.launch(torch.ops.aten.equal.default, pair, {}))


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
