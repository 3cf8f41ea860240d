"""Admits every byte against the budget, and evicts or waits when it must. The plan is only advice.

A saved storage stays `SHARED`, and uncounted, for as long as the program can reach it. Once it cannot, the
ledger seals it: from then on nothing can write it, and evicting it really frees it. So no copy starts
before a kernel has filled its tensor, and no write, seen or unseen, is lost.
"""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Callable
from typing import TypeVar

import torch
from torch.utils.checkpoint import CheckpointPolicy as Policy

from recomputed import _torch
from recomputed._budget.monitor import Monitor
from recomputed._ledger.books import Books
from recomputed._ledger.lineage import chain_to, missing_ancestry
from recomputed._ledger.refusals import budget_error, check_policy
from recomputed._ledger.sliver import Spread, pack_sliver, sliver_of
from recomputed._ledger.values import HELD, SHARED, Cell, Note, Value, copy_bytes
from recomputed._ledger.verify import Verifier
from recomputed._ledger.victims import Way
from recomputed._ledger.weight_copies import WeightCopies
from recomputed._plan.trace import KEEP, OFFLOAD, RECOMPUTE, Action

_T = TypeVar("_T")

UNLIMITED = sys.maxsize
#: The host time that a round trip costs, whatever its size.
TRANSFER_SECONDS = 2e-4
# The program lets go of most values within a few ops. The rest are looked at less often, as are
# those that have outlived the forward.
_RECENT = 8
# Without a plan, offloads start at this share of the limit, so that they are done when the room is needed.
_EARLY_SHARE = 0.7
# On a CPU each wake-up of the transfer thread takes a core from the kernels, so transfers go in batches.
_BATCH_SECONDS = 0.01
_BATCH_SHARE = 1 / 3
_ACTIONS = {
    Policy.MUST_SAVE: KEEP,
    Policy.PREFER_SAVE: KEEP,
    Policy.MUST_RECOMPUTE: RECOMPUTE,
    Policy.PREFER_RECOMPUTE: RECOMPUTE,
    Policy.MUST_CPU_OFFLOAD: OFFLOAD,
    Policy.PREFER_CPU_OFFLOAD: OFFLOAD,
}


class Ledger:
    def __init__(self, books: Books, monitor: Monitor | None, verifier: Verifier) -> None:
        self.books = books
        self.monitor = monitor
        self._verifier = verifier
        self.activation_bytes = UNLIMITED
        #: What was left after the device last ran out of memory.
        self.known_fit_bytes = UNLIMITED
        #: What eviction aims for. Under `total` it leaves a margin, which a step may use rather than fail.
        self.limit_bytes = UNLIMITED
        self.largest_bytes = 0
        #: The plan's action for each note of this step, while the step follows its trace.
        self.actions: tuple[Action, ...] | None = None
        self.plan_is_tight = False
        #: The ticks of a note's first and last unpack, where an earlier step has shown them.
        self.expected_uses: Callable[[Note], tuple[float, float] | None] = lambda note: None
        #: Whether the program may be writing values that recipes depend on.
        self.recording = False
        self.tier_fell_short = False
        self._weight_copies = WeightCopies()
        #: How much is moved at a time, where that is cheaper than moving each value as soon as it can go.
        self.batch_bytes = 0
        self._outbox: list[Value] = []
        self._loose: list[Value] = []
        self._was_pressed = False
        self._swept = False
        self._looks = 0

    def begin_step(self, activation_bytes: int) -> None:
        self.activation_bytes = activation_bytes
        self.actions = None
        self._was_pressed = self._swept = False
        self._weight_copies.begin_step(activation_bytes)
        self.books.tier_fault = None
        if not (self.books.held or self.books.shared or self.books.in_tier):
            self.books.streams.forget()
        self._update_limit()
        if not self.books.device.is_accelerator:
            wire_bytes = self.books.store.bytes_per_second * _BATCH_SECONDS
            self.batch_bytes = int(min(wire_bytes, self.limit_bytes * _BATCH_SHARE))

    # Admitting

    def share(self, cell: Cell, storage: torch.UntypedStorage) -> None:
        self.books.share(cell, storage)
        self.recording = True

    def count_weight_copy(self, value: Value) -> None:
        self._weight_copies.add(value)
        self._update_limit()

    def anchor(self, value: Value) -> None:
        """Hold `value`, though it is not saved, for the sake of the values made from it."""
        value.anchored = self.recording = True
        self._loose.append(value)

    def unanchor_if_unused(self, value: Value) -> None:
        if value.anchored and not value.refs:
            value.anchored = False
            self.books.settle(value)

    def drop_unused_anchors(self) -> None:
        loose, self._loose = self._loose, []
        for value in loose:
            self.unanchor_if_unused(value)

    def look(self) -> None:
        """Take in all that has happened since the last look."""
        books = self.books
        if books.streams.active:
            books.streams.note_current()
            books.reap()
        elif books.leaving:
            books.reap()
        if self.monitor is not None:
            self._watch(self.monitor)
        if books.shared:
            self._looks += 1
            looks_per_sweep = len(books.shared) / _RECENT if self.recording else _RECENT
            if self._looks >= looks_per_sweep:
                self._looks = 0
                self._seal_released()
            elif self.recording:
                self._seal_released(_RECENT)
        if books.used_bytes > self.limit_bytes:
            self.make_room(0)

    def admit_together(self, admit: Callable[[], None]) -> None:
        """Take over much memory at once. Half way, the monitor would count the rest as beyond our control."""
        monitor, self.monitor = self.monitor, None
        try:
            admit()
            self._seal_released()
        finally:
            self.monitor = monitor
        if monitor is not None:
            monitor.other_bytes -= self.books.used_bytes
            self._update_limit()
        self.look()

    def end_recording(self) -> None:
        """From here on writes go unseen, so recipes must stop depending on what the program still holds."""
        self.recording = False
        books = self.books
        self.tier_fell_short |= bool(books.in_tier and books.store.failure)
        self.drop_unused_anchors()
        try:
            self._seal_released()
            self._send_outbox()
        finally:
            for value in list(books.shared):
                if value.state is SHARED:
                    value.note.outlived_forward = True
                    if value.recipe is not None or value.uses:
                        self._cut_off(value)

    def _cut_off(self, value: Value) -> Value:
        """Part the storage from the value's past and from its descendants. Return its new value."""
        assert value.cell is not None
        successor = Value(value.note, value.nbytes)
        self.books.supersede(value.cell, successor)
        return successor

    def supersede_held(self, cell: Cell, successor: Value) -> None:
        """A sealed value or a parameter is about to be written. Replays that need it get a copy."""
        books, old = self.books, cell.value
        copy = None
        if old.claims and old.storage is not None and (old.parcel is None or old.transfer is not None):
            old.locks += 1
            try:
                self.make_room(old.nbytes)
                storage = old.storage
                copy = self.retrying(lambda: copy_bytes(books.device, storage, 0, old.nbytes))
            finally:
                old.locks -= 1
        books.supersede(cell, successor, copy)

    def _seal_released(self, most_recent: int | None = None) -> None:
        shared = self.books.shared
        released = _torch.sole_owners(itertools.islice(reversed(shared.values()), most_recent))
        for value in reversed(list(itertools.compress(reversed(shared), released))):
            if value.state is SHARED:
                self._seal(value)

    def _seal(self, value: Value) -> None:
        books = self.books
        if value.note.is_weight_copy:
            self._weight_copies.remove(value)
            self._update_limit()
        if _may_have_changed(value):
            value = self._cut_off(value)
            if value.state is not SHARED:
                return
        note, storage = value.note, value.storage
        assert storage is not None
        value.nbytes = storage.nbytes()
        if note.held_from is None and not note.outlived_forward:
            note.held_from = books.tally.clock
        note.fate = KEEP

        action = self._action_for(value)
        if action is RECOMPUTE and self._drop_if_safe(value):
            return
        short = books.used_bytes + value.nbytes > self.limit_bytes
        if action is OFFLOAD or short or self._was_pressed:
            if self._offload_sliver(value):
                return
        elif not self._swept and books.used_bytes + 4 * self.largest_bytes > self.limit_bytes:
            self._verify_while_there_is_room()
        books.hold(value, storage)
        del storage
        if value.claiming:
            books.settle(value)
        if self.monitor is not None:
            self.monitor.other_bytes -= value.nbytes
            self._update_limit()
        if action is OFFLOAD:
            self._outbox.append(value)
            if value.policy is not None or sum(v.nbytes for v in self._outbox) >= self.batch_bytes:
                self._send_outbox()
        if books.used_bytes > self.limit_bytes or books.used_bytes > books.tally.peak_bytes:
            self.make_room(0)
        if value.policy is not None:
            check_policy(books, value)
        if self._was_pressed and self.actions is None:
            self._evict_early()

    def _action_for(self, value: Value) -> Action:
        if value.policy is not None:
            return _ACTIONS[value.policy]
        index, actions = value.note.index, self.actions
        if actions is None or not value.saves or index >= len(actions):
            return KEEP
        return actions[index]

    # Evicting

    @property
    def room_bytes(self) -> int:
        return self.limit_bytes - self.books.used_bytes

    def make_room(self, nbytes: int) -> None:
        if not self.try_make_room(nbytes):
            raise budget_error(self.books, self.monitor, self.activation_bytes, nbytes)

    def try_make_room(self, nbytes: int) -> bool:
        books = self.books
        if nbytes and self.monitor is not None:
            # A long replay frees and allocates with no unpack in between, and malloc keeps what is freed.
            self._watch(self.monitor)
        if books.used_bytes + nbytes > self.limit_bytes:
            if self.monitor is not None and books.used_bytes + nbytes > self.monitor.room_bytes:
                self.trim()
            while books.used_bytes + nbytes > self.limit_bytes and self._evict_one():
                pass
            if books.used_bytes + nbytes > self._ceiling_bytes():
                self.trim(force=True)
                if books.used_bytes + nbytes > self._ceiling_bytes():
                    return False
        books.tally.peak_bytes = max(books.tally.peak_bytes, books.used_bytes + nbytes)
        return True

    def trim(self, *, force: bool = False) -> None:
        if self.monitor is not None:
            books = self.books
            if force:
                books.give_up_side_pool()
            self.monitor.trim(books.measured_bytes, force=force)
            if 2 * books.used_bytes >= books.tally.peak_bytes:
                self.monitor.note_growth()
            self._update_limit()

    def retrying(self, allocate: Callable[[], _T]) -> _T:
        """Call `allocate`, evicting more each time that the device runs out of memory."""
        while True:
            try:
                return allocate()
            except torch.OutOfMemoryError:
                if not self.relieve():
                    raise

    def relieve(self) -> bool:
        """Give up a quarter of what is held, and stay under the rest from now on."""
        books = self.books
        self._seal_released()
        before = books.used_bytes
        while books.used_bytes > 0.75 * before and self._evict_one():
            pass
        if books.used_bytes < before:
            self.known_fit_bytes = max(books.used_bytes, before // 2)
            self._update_limit()
        return books.used_bytes < before

    def _evict_one(self) -> bool:
        """Do the cheapest thing that leads to less being held. Return whether there was one."""
        books = self.books
        self._was_pressed = True
        self._send_outbox()
        if books.reap() or books.finish_retiring():
            return True
        if books.leaving and books.device.is_accelerator and self.actions is not None:
            # The host runs ahead, so it has not seen this copy end. The plan has timed it to be over by now.
            books.finish_offload(next(iter(books.leaving)))
            return True
        choice = books.victims.choose(self._waiting_price, self._ticks_to_use, self._ceiling_bytes())
        if books.leaving:
            oldest = next(iter(books.leaving))
            if choice is None or choice[1].rank or choice[1].seconds_per_byte >= self._wire_price(oldest):
                if choice is not None:
                    books.victims.add(choice[0])
                books.finish_offload(oldest)
                return True
        if choice is not None:
            self._evict(choice[0], choice[1].way)
        return choice is not None

    def _evict_early(self) -> None:
        books = self.books
        threshold = self.limit_bytes * _EARLY_SHARE
        while (
            books.used_bytes - books.leaving_bytes > threshold
            and books.leaving_bytes < self.limit_bytes - threshold
            and self._tiers_can_take(self.largest_bytes)
            and (
                choice := books.victims.choose(self._hidden_price, self._ticks_to_use, self._ceiling_bytes())
            )
        ):
            value, offer = choice
            if offer.rank:
                books.victims.add(value)
                return
            self._evict(value, offer.way)

    def _evict(self, value: Value, way: Way) -> None:
        if way is Way.FREE:
            self.books.free(value)
            self.books.settle(value)
        elif not (self._offload(value) if way is Way.OFFLOAD else self._drop(value)):
            self.books.victims.add(value)

    def _drop_if_safe(self, value: Value) -> bool:
        if value.policy is None and not self.plan_is_tight:
            # The planner has seen to it that the rebuild fits.
            return missing_ancestry(value, trust_claims=True) is not None and self._drop(value)
        chain = chain_to(value)
        fits = chain is not None and chain.peak_bytes(with_sources=True) <= self._ceiling_bytes()
        return fits and self._drop(value)

    def _drop(self, value: Value) -> bool:
        books = self.books
        if not self._verifier.allows(books, value, self.room_bytes):
            books.set_recipe(value, None)
            value.note.maker = None
            return False
        books.free(value)
        books.settle(value)
        self._note_eviction(value.note, RECOMPUTE)
        return True

    def _offload(self, value: Value) -> bool:
        if not (self._tiers_can_take(value.nbytes) and self.books.start_offload(value)):
            return False
        self._note_eviction(value.note, OFFLOAD)
        return True

    def _send_outbox(self) -> None:
        if self._outbox:
            outbox, self._outbox = self._outbox, []
            with self.books.store.batch():
                for value in outbox:
                    if value.state is HELD and value.parcel is None:
                        self._offload(value)

    def _offload_sliver(self, value: Value) -> bool:
        books = self.books
        geometry = sliver_of(value) if books.store.capacity_bytes and value.state is SHARED else None
        if geometry is None or value.policy in (Policy.MUST_SAVE, Policy.PREFER_SAVE, Policy.MUST_RECOMPUTE):
            return False
        if not self._tiers_can_take(value.nbytes // 4):
            return False
        assert value.storage is not None
        books.streams.join()
        try:
            storage = pack_sliver(books.device, value.storage, geometry)
        except torch.OutOfMemoryError:
            return False
        packed = Value.of(Note(value.note.index, value.note.label, storage.nbytes()))
        spread = self._cut_off(value)
        books.set_recipe(spread, Spread(packed, geometry, spread))
        books.hold(packed, storage)
        books.free(spread)
        books.settle(spread)
        self._offload(packed)
        self._note_eviction(spread.note, OFFLOAD)
        spread.note.sent_bytes = packed.nbytes
        self.make_room(0)
        return True

    def _note_eviction(self, note: Note, action: Action) -> None:
        self.books.tally.evicted = True
        if note.fate is KEEP:
            note.fate = action

    def _verify_while_there_is_room(self) -> None:
        self._swept = True
        if self.actions is None:
            for value in list(self.books.held):
                if value.state is HELD and value.recipe is not None:
                    self._verifier.allows(self.books, value, self.room_bytes)

    # Prices and limits

    def _tiers_can_take(self, nbytes: int) -> bool:
        store = self.books.store
        if self.books.tier_fault is not None or not store.capacity_bytes:
            return False
        has_room = store.has_room(nbytes)
        self.tier_fell_short |= not has_room
        return has_room

    def _wire_price(self, value: Value) -> float:
        return 1 / self.books.store.bytes_per_second + TRANSFER_SECONDS / max(value.nbytes, 1)

    def _waiting_price(self, value: Value) -> float:
        usable = value.parcel is not None or self._tiers_can_take(value.nbytes)
        return self._wire_price(value) if usable else math.inf

    def _hidden_price(self, value: Value) -> float:
        hidden = self.books.store.busy_seconds_per_byte + TRANSFER_SECONDS / max(value.nbytes, 1)
        return hidden if self._waiting_price(value) < math.inf else math.inf

    def _ticks_to_use(self, value: Value) -> float:
        uses, now = self.expected_uses(value.note), self.books.tally.clock
        return math.inf if uses is None else max(uses[uses[0] < now] - now, 0)

    def _watch(self, monitor: Monitor) -> None:
        if monitor.look(self.books.measured_bytes, self.largest_bytes):
            self._update_limit()

    def _update_limit(self) -> None:
        room_bytes = self.activation_bytes - self._weight_copies.counted_bytes
        self.limit_bytes = min(room_bytes, self.known_fit_bytes)
        if self.monitor is not None:
            self.limit_bytes = min(self.limit_bytes, self.monitor.target_bytes, self.monitor.room_bytes)

    def _ceiling_bytes(self) -> int:
        if self.monitor is None:
            return self.activation_bytes
        return min(self.activation_bytes, self.monitor.total_bytes - self.monitor.other_bytes)


def _may_have_changed(value: Value) -> bool:
    """Whether a shared storage may differ from what its recipe makes, or from what other recipes read."""
    cell, storage, recipe = value.cell, value.storage, value.recipe
    assert cell is not None and cell.witness is not None and storage is not None
    if recipe is None and not value.uses:
        return False
    if _torch.version_of(cell.witness) != cell.version or storage.nbytes() != value.nbytes:
        return True
    # NumPy has had it. A region's replay repeats what NumPy did.
    return not storage.resizable() and not (recipe is not None and recipe.is_region)
