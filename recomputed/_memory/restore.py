"""Brings a value back to the device, by reload or by a chain of replays."""

from __future__ import annotations

import functools

import torch
from torch.utils.checkpoint import CheckpointError

from offload import OffloadError
from recomputed import _compat
from recomputed._budget.sizes import format_bytes
from recomputed._graph.log import Log
from recomputed._graph.opaque import OpaqueCode
from recomputed._graph.rows import Row
from recomputed._memory.geometry import copy_bytes
from recomputed._memory.ledger import Ledger
from recomputed._memory.lineage import Chain, chain_to
from recomputed._memory.stats import profiler_label
from recomputed._memory.values import ABSENT, ARRIVING, PARAMETER, Recipe, Value


def restore(ledger: Ledger, value: Value, *, ahead: bool = False) -> None:
    """The caller has locked `value`, so that it stays."""
    table = ledger.table
    start_urgent_reload(ledger, value, ahead=ahead)
    if value.state is ARRIVING:
        table.finish_reload(value)
    if value.state is not ABSENT:
        return
    chain = chain_to(value)
    if chain is None:
        raise _why_lost(ledger, value)
    value.log.add(Row.BEGIN_CHAIN, value.index)
    with profiler_label("replay", value.info), table.stats.timing("replay"):
        _Replay(ledger, chain, ahead, value.log).run()
    value.log.add(Row.END_CHAIN, value.index, ahead)
    table.stats.count_restored("replay", value.nbytes, ahead=ahead)


def restore_ahead(ledger: Ledger, value: Value) -> None:
    ledger.table.lock([value], 1)
    try:
        restore(ledger, value, ahead=True)
    except Exception:
        value.log.close("a replay ahead of need did not fit")
        raise
    finally:
        ledger.table.lock([value], -1)
        ledger.table.settle(value)


def start_urgent_reload(ledger: Ledger, value: Value, *, ahead: bool) -> None:
    if value.parcel is not None and value.state is ABSENT:
        start_reload(ledger, value, -1, ahead=ahead)


def start_reload(ledger: Ledger, value: Value, priority: int, *, ahead: bool) -> None:
    ledger.make_room(value.nbytes)
    ledger.retrying(functools.partial(ledger.table.start_reload, value, priority, ahead=ahead))


class _Replay:
    """Runs one chain. What it makes stays on the device for as long as anything claims it."""

    def __init__(self, ledger: Ledger, chain: Chain, ahead: bool, log: Log) -> None:
        self._ledger = ledger
        self._log = log
        self._table = ledger.table
        self._chain = chain
        self._ahead = ahead
        self.device = ledger.table.device
        self._made = {value for _, outputs in chain.steps for value in outputs}
        self._in_region = False

    def run(self) -> None:
        # Each value made here is locked from now until its last reader has run, so the chain always gets on.
        # A source may be evicted while it waits, but only as a last resort.
        pending = [recipe for recipe, _ in reversed(self._chain.steps)]
        for recipe in pending:
            self._reserve(recipe, 1)
        self._table.streams.join()
        try:
            while pending:
                self._run_one(pending[-1])
                self._reserve(pending.pop(), -1)
        finally:
            for recipe in pending:
                self._reserve(recipe, -1)

    def _reserve(self, recipe: Recipe, change: int) -> None:
        self._table.lock([parent for parent in recipe.inputs if parent in self._made], change)
        self._table.expect([parent for parent in recipe.inputs if parent not in self._made], change)
        if change < 0:
            self._table.settle(*recipe.inputs)

    def _run_one(self, recipe: Recipe) -> None:
        self._table.lock(recipe.inputs, 1)
        try:
            self._ledger.retrying(functools.partial(self._attempt, recipe))
        finally:
            self._table.lock(recipe.inputs, -1)

    def _attempt(self, recipe: Recipe) -> None:
        for parent in recipe.inputs:
            if parent.state is ABSENT or parent.state is ARRIVING:
                restore(self._ledger, parent, ahead=self._ahead)
        self._ledger.make_room(recipe.nbytes)
        self._in_region = recipe.is_region
        self.log(Row.ROOM, recipe.index)
        recipe.replay(self)
        self.log(Row.REPLAYED)
        self._table.stats.replayed_ops += 1
        self._table.stats.replayed_bytes += recipe.nbytes

    def log(self, kind: Row, a: int = 0, b: int = 0) -> None:
        self._log.add(kind, a, b)

    def read(self, value: Value) -> torch.UntypedStorage:
        if (value.state is PARAMETER or value.is_lent) and not value.is_readable_in_place():
            raise _why_lost(self._ledger, value)
        storage = self._table.read(value)
        self._ledger.verifier.check_source(value, storage)
        return storage

    def take(self, value: Value) -> torch.UntypedStorage:
        storage = self.read(value)
        last_reader = value.claims == 1 and value.locks == 2 and not (value.saves or value.anchored)
        steals = (
            last_reader and value in self._made and not self._in_region and _compat.is_sole_owner(storage)
        )
        self.log(Row.TAKE, value.index, steals)
        if steals:
            self._table.free(value)
            return storage
        return copy_bytes(self.device, storage, 0, value.nbytes)

    def wants(self, value: Value) -> bool:
        needed = value.saves or value.claims or value.locks or value.anchored
        return bool(needed) and value.state is ABSENT and (value.parcel is None or value in self._made)

    def deliver(self, value: Value, storage: torch.UntypedStorage, position: int) -> None:
        if storage.nbytes() != value.nbytes:
            if isinstance(value.info.label, OpaqueCode):
                self._ledger.verifier.codes.exclude(value.info.label, "a replay made another size")
            raise CheckpointError(
                f"A replay of {value.info.label} made {storage.nbytes()} bytes, and the forward made "
                f"{value.nbytes}. Keep that tensor with a policy that returns MUST_SAVE."
            )
        self._ledger.verifier.after_replay(value, storage, position)
        if self._in_region:
            self._ledger.make_room(value.nbytes)
        self._table.hold_replayed(value, storage, position)
        self._table.settle(value)


def _why_lost(ledger: Ledger, value: Value) -> Exception:
    ancestry, seen, fault = [value], {value}, ledger.table.transfers.fault
    for current in ancestry:
        if current.weight is not None and current.intact_weight() is None:
            return CheckpointError(
                f"A saved result of {value.info.label} was dropped, and cannot be rebuilt: a parameter of "
                f"shape {tuple(current.weight.owner.shape)} that it was made from has been modified in place "
                "or freed since the forward. Update parameters after backward, or do it inside the "
                "scheduler's block and outside backward, where the old values are copied first."
            )
        is_unwritten = current.is_as_recorded() if current.is_lent else current.on_hand or fault is not None
        if current.info.was_lent and not is_unwritten:
            return CheckpointError(
                f"A saved result of {value.info.label} was dropped, and cannot be rebuilt: an input of "
                f"{format_bytes(current.nbytes)} that it was made from has been modified in place since the "
                "forward, out of the scheduler's sight. Write it after backward, or inside the scheduler's "
                "block and outside backward, where the old values are copied first. Or pass the model a "
                "clone."
            )
        if current.recipe is not None and not current.on_hand:
            unseen = [parent for parent in current.recipe.inputs if parent not in seen]
            seen.update(unseen)
            ancestry += unseen
    if fault is not None:
        return OffloadError(
            f"A saved result of {value.info.label} could not be read back, and cannot be rebuilt: {fault} "
            "Check the disk, then run the step again."
        )
    return CheckpointError(
        f"A saved result of {value.info.label} was lost when an earlier backward failed. "
        "Run the forward again."
    )
