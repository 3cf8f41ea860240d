"""Brings a value back to the device, by reload or by a chain of replays."""

from __future__ import annotations

import functools
import math

import torch
from torch.utils.checkpoint import CheckpointError

from offload import OffloadError
from recomputed import _torch
from recomputed._ledger.ledger import Ledger
from recomputed._ledger.lineage import Chain, chain_to, is_intact
from recomputed._ledger.tally import PrefetchEvent, profiler_label
from recomputed._ledger.values import ABSENT, ARRIVING, PARAMETER, SHARED, Recipe, Value, copy_bytes


def restore(ledger: Ledger, value: Value, *, ahead: bool = False) -> None:
    """The caller has locked `value`, so that it stays."""
    books = ledger.books
    start_urgent_reload(ledger, value, ahead=ahead)
    if value.state is ARRIVING:
        books.finish_reload(value)
    if value.state is not ABSENT:
        return
    chain = chain_to(value)
    if chain is None:
        raise _why_lost(ledger, value)
    with profiler_label("replay", value), books.tally.timing("replay"):
        _Replay(ledger, chain, ahead).run()
    books.tally.replays_ahead += ahead
    books.tally.replays_on_demand += not ahead
    if books.events is not None:
        books.events.append(PrefetchEvent("replay", value.nbytes, ahead))


def restore_ahead(ledger: Ledger, value: Value) -> None:
    value.locks += 1
    try:
        restore(ledger, value, ahead=True)
    finally:
        value.locks -= 1
        ledger.books.settle(value)


def start_urgent_reload(ledger: Ledger, value: Value, *, ahead: bool) -> None:
    if value.parcel is not None and value.state is ABSENT:
        start_reload(ledger, value, -math.inf, ahead=ahead)


def start_reload(ledger: Ledger, value: Value, priority: float, *, ahead: bool) -> None:
    ledger.make_room(value.nbytes)
    ledger.retrying(functools.partial(ledger.books.start_reload, value, priority, ahead=ahead))


class _Replay:
    """Runs one chain. What it makes stays on the device for as long as anything claims it."""

    def __init__(self, ledger: Ledger, chain: Chain, ahead: bool) -> None:
        self._ledger = ledger
        self._books = ledger.books
        self._chain = chain
        self._ahead = ahead
        self.device = ledger.books.device
        self._made = {value for _, outputs in chain.steps for value in outputs}
        self._in_region = False

    def run(self) -> None:
        # Each value made here is locked from now until its last reader has run, so the chain always gets on.
        # A source may be evicted while it waits, but only as a last resort.
        pending = [recipe for recipe, _ in reversed(self._chain.steps)]
        for recipe in pending:
            self._reserve(recipe, 1)
        self._books.streams.join()
        try:
            while pending:
                self._run_one(pending[-1])
                self._reserve(pending.pop(), -1)
        finally:
            for recipe in pending:
                self._reserve(recipe, -1)

    def _reserve(self, recipe: Recipe, change: int) -> None:
        for parent in recipe.inputs:
            if parent in self._made:
                parent.locks += change
            else:
                parent.awaited += change
        if change < 0:
            self._books.settle(*recipe.inputs)

    def _run_one(self, recipe: Recipe) -> None:
        for parent in recipe.inputs:
            parent.locks += 1
        try:
            self._ledger.retrying(functools.partial(self._attempt, recipe))
        finally:
            for parent in recipe.inputs:
                parent.locks -= 1

    def _attempt(self, recipe: Recipe) -> None:
        for parent in recipe.inputs:
            if parent.state is ABSENT or parent.state is ARRIVING:
                restore(self._ledger, parent, ahead=self._ahead)
        self._ledger.make_room(recipe.nbytes)
        self._in_region = recipe.is_region
        recipe.replay(self)

    def read(self, value: Value) -> torch.UntypedStorage:
        assert value.storage is not None and value.state is not SHARED
        fence = self._books.streams.fence
        if fence is not None:
            value.read_by = fence
        elif value.written_by is not None:
            self._books.wait_until_readable(value)
        return value.storage

    def take(self, value: Value) -> torch.UntypedStorage:
        storage = self.read(value)
        last_reader = value.claims == 1 and value.locks == 2 and not (value.saves or value.anchored)
        if last_reader and value in self._made and not self._in_region and _torch.is_sole_owner(storage):
            self._books.free(value)
            return storage
        return copy_bytes(self.device, storage, 0, value.nbytes)

    def wants(self, value: Value) -> bool:
        needed = value.saves or value.claims or value.locks or value.anchored
        return bool(needed) and value.state is ABSENT and (value.parcel is None or value in self._made)

    def deliver(self, value: Value, storage: torch.UntypedStorage) -> None:
        if storage.nbytes() != value.nbytes:
            raise CheckpointError(
                f"A replay of {value.note.label} made {storage.nbytes()} bytes, and the forward made "
                f"{value.nbytes}. Keep that tensor with a policy that returns MUST_SAVE."
            )
        if self._in_region:
            self._ledger.make_room(value.nbytes)
        fence = self._books.streams.fence
        self._books.hold(value, storage, made_on_side=fence is not None)
        value.written_by = fence
        self._books.settle(value)


def _why_lost(ledger: Ledger, value: Value) -> Exception:
    ancestry, seen = [value], {value}
    for current in ancestry:
        if current.state is PARAMETER and not is_intact(current):
            assert current.parameter is not None
            return CheckpointError(
                f"A saved result of {value.note.label} was dropped, and cannot be rebuilt: a parameter of "
                f"shape {tuple(current.parameter[0].shape)} that it was made from has been modified in place "
                "or freed since the forward. Update parameters after backward, or do it inside the "
                "scheduler's block and outside backward, where the old values are copied first."
            )
        if current.recipe is not None and not current.on_hand:
            unseen = [parent for parent in current.recipe.inputs if parent not in seen]
            seen.update(unseen)
            ancestry += unseen
    fault = ledger.books.tier_fault
    if fault is not None:
        return OffloadError(
            f"A saved result of {value.note.label} could not be read back, and cannot be rebuilt: {fault} "
            "Check the disk, then run the step again."
        )
    return CheckpointError(
        f"A saved result of {value.note.label} was lost when an earlier backward failed. "
        "Run the forward again."
    )
