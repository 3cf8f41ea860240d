"""Admits every byte against the budget, and evicts or waits when it must. The plan is only advice.

A saved storage stays `SHARED`, and uncounted, for as long as the program can reach it. Once it cannot, the
ledger seals it: from then on nothing can write it, and evicting it really frees it. So no copy starts
before a kernel has filled its tensor, and no write, seen or unseen, is lost.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils.checkpoint import CheckpointPolicy as Policy

from offload.device import Accelerator
from offload.errors import is_out_of_memory
from recomputed import _compat
from recomputed._budget.limit import Limit
from recomputed._graph.log import Log, ValueInfo
from recomputed._graph.rows import KEEP, OFFLOAD, RECOMPUTE, Action, Row, Unchanged
from recomputed._memory.compaction import compact
from recomputed._memory.geometry import copy_bytes
from recomputed._memory.lineage import chain_to, missing_ancestry
from recomputed._memory.policies import check_policy
from recomputed._memory.shortage import Shortage
from recomputed._memory.slices import Spread, pack_slice, slice_of
from recomputed._memory.table import Table
from recomputed._memory.values import ABSENT, HELD, SHARED, TrackedStorage, Value
from recomputed._memory.verify import Verifier
from recomputed._memory.victims import Way
from recomputed._plan.advice import Advice

_T = TypeVar("_T")

#: The host time that a round trip costs, whatever its size.
TRANSFER_SECONDS = 5e-4
# The program lets go of most values within a few ops. The rest are looked at less often, as are
# those that have outlived the forward.
_RECENT = 8
# Without a plan, offloads start at this share of the limit, so that they are done when the room is needed.
_EARLY_SHARE = 0.7
# On a CPU each wake-up of the transfer thread takes a core from the kernels, so transfers go in batches.
_BATCH_SECONDS = 0.01
_BATCH_SHARE = 1 / 3
# Copies of inputs that are made just in case may take this share of the limit.
_COPY_SHARE = 1 / 4
# Code that makes more than this share of the limit at once gets its room beforehand.
_LARGE_SHARE = 1 / 4
_ACTIONS = {
    Policy.MUST_SAVE: KEEP,
    Policy.PREFER_SAVE: KEEP,
    Policy.MUST_RECOMPUTE: RECOMPUTE,
    Policy.PREFER_RECOMPUTE: RECOMPUTE,
    Policy.MUST_CPU_OFFLOAD: OFFLOAD,
    Policy.PREFER_CPU_OFFLOAD: OFFLOAD,
}


class Ledger:
    def __init__(self, table: Table, limit: Limit, verifier: Verifier) -> None:
        self.table = table
        self.limit = limit
        self.verifier = verifier
        self.advice = Advice()
        #: Whether the program may be writing values that recipes depend on.
        self.in_forward = False
        self.tier_fell_short = False
        #: How much is moved at a time, where that is cheaper than moving each value as soon as it can go.
        self.batch_bytes = 0
        self._outbox: list[Value] = []
        self._new_anchors: list[Value] = []
        self._was_pressed = self._has_verified = False
        self._looks = 0
        self._shortage: Shortage | None = None
        self._compacted_at: tuple[int, int] | None = None

    def begin_step(self, log: Log, advice: Advice) -> None:
        self.table.begin_step(log)
        self.verifier.begin_step()
        self.advice, self._shortage, self._compacted_at = advice, None, None
        self._was_pressed = self._has_verified = False
        if not self.table.device.is_accelerator:
            wire_bytes = self.table.store.bytes_per_second * _BATCH_SECONDS
            self.batch_bytes = int(min(wire_bytes, self.limit.aim_bytes * _BATCH_SHARE))

    # Admitting

    def share(self, tracked: TrackedStorage, storage: torch.UntypedStorage) -> None:
        self.table.share(tracked, storage)
        self.in_forward = True

    def count_weight_copy(self, value: Value, sign: int = 1) -> None:
        value.info.is_weight_copy = True
        self.limit.count_weight_copy(sign * value.nbytes)
        self.table.log.add(Row.RESERVE, *divmod(self.limit.reserved_bytes, 1 << 20))
        self.table.stats.reserved_bytes = max(self.table.stats.reserved_bytes, self.limit.reserved_bytes)

    def anchor(self, value: Value) -> None:
        """Hold `value`, though it is not saved, for the sake of the values made from it."""
        self.table.anchor(value)
        self.in_forward = True
        self._new_anchors.append(value)

    def drop_unused_anchors(self) -> None:
        anchors, self._new_anchors = self._new_anchors, []
        self.table.unanchor_unused(anchors)

    def look(self) -> None:
        """Take in all that has happened since the last look."""
        table = self.table
        table.streams.note_current()
        if table.leaving or table.held_back:
            table.reap()
        self.limit.look(table.measured_bytes, table.stats.clock)
        if table.shared:
            self._looks += 1
            looks_per_sweep = len(table.shared) / _RECENT if self.in_forward else _RECENT
            if self._looks >= looks_per_sweep:
                self._looks = 0
                self._seal_released()
            elif self.in_forward:
                self._seal_released(_RECENT)
        if self.room_bytes < 0:
            self.make_room(0)

    def expect(self, nbytes: int) -> None:
        """Opaque code is about to make that much, as a compiled block does, with no look on the way."""
        if nbytes > self.limit.aim_bytes * _LARGE_SHARE:
            self._seal_released()
            self.try_make_room(min(nbytes, self.limit.aim_bytes))

    def end_forward(self) -> None:
        """From here on writes go unseen, so recipes must stop depending on what the program still holds."""
        self.in_forward = False
        table = self.table
        self.tier_fell_short |= bool(table.in_tier and table.store.failure)
        self.drop_unused_anchors()
        try:
            self._seal_released()
            self._send_outbox()
        finally:
            for value in list(table.shared):
                if value.state is SHARED:
                    value.info.outlived_forward = True
                    if value.recipe is not None or (value.uses and not value.is_lent):
                        self._cut_off(value)
                    elif value.is_lent and not value.info.may_stay_lent:
                        # Earlier steps let go of it by now, so what was made from it has left no checksum.
                        value.info.may_stay_lent = True
                        if value.claims:
                            self.verifier.suspect_writes(table)
        shortage, self._shortage = self._shortage, None
        if shortage is not None:
            raise shortage.error(table, self.limit)

    def _cut_off(self, value: Value) -> Value:
        """Part the storage from the value's past and from its descendants. Return its new value."""
        assert value.tracked is not None
        successor = Value.new(value.log, value.info, value.nbytes)
        self.table.supersede(value.tracked, successor)
        return successor

    def copy_for_replays(self, value: Value) -> torch.UntypedStorage | None:
        """A value that is on hand is about to be written. Replays that need it have to have a copy."""
        storage = value.storage
        if not value.claims or storage is None or (value.parcel is not None and value.transfer is None):
            return None
        return self._copy(value, 0, value.nbytes, is_needed=True)

    def copy_lent_value(self, value: Value) -> torch.UntypedStorage | None:
        """The same for a lent value. What may yet be dropped gets a copy too, if that is small."""
        had_parts = self.copy_parts(value)
        is_cheap = value.anchored and not had_parts and value.nbytes <= self.limit.aim_bytes * _COPY_SHARE
        if not (value.is_lent and value.is_as_recorded() and (value.claims or is_cheap)):
            return None
        value.info.held_from = self.table.stats.clock
        return self._copy(value, 0, value.nbytes, is_needed=value.claims > 0)

    def copy_parts(self, value: Value) -> bool:
        """Free a lent value of the snapshots that have been put off. Return whether there were any."""
        table, tracked = self.table, value.tracked
        assert tracked is not None
        parts, tracked.parts = tracked.parts or [], None
        if not (parts and value.is_as_recorded()):
            return False
        table.lock([value], 1)
        try:
            for part, start in parts:
                if part.recipe is not None and part.state is ABSENT and part.parcel is None:
                    storage = self._copy(value, start, part.nbytes, is_needed=part.claims > 0)
                    if storage is not None:
                        table.hold_part(part, value, storage)
                if part.recipe is not None:
                    part.info.held_from, part.info.maker = table.stats.clock, None
                    self.anchor(part)
                    table.set_recipe(part, None)
        finally:
            table.lock([value], -1)
        return True

    def recall_lent_values(self) -> list[TrackedStorage]:
        """Those that replays need, unless that is too much. A write to one that stays is an error."""
        needed = [value.tracked for value in self.table.shared if value.is_lent and value.claims]
        nbytes = 0
        for tracked in filter(None, needed):
            nbytes += sum(part.nbytes for part, _ in tracked.parts or ()) or tracked.value.nbytes
        return list(filter(None, needed)) if nbytes <= self.limit.aim_bytes * _COPY_SHARE else []

    def _copy(self, value: Value, start: int, nbytes: int, *, is_needed: bool) -> torch.UntypedStorage | None:
        storage = value.storage
        assert storage is not None
        self.table.lock([value], 1)
        try:
            if is_needed:
                self.make_room(nbytes)
            elif not self.try_make_room(nbytes):
                return None
            return self.retrying(lambda: copy_bytes(self.table.device, storage, start, start + nbytes))
        finally:
            self.table.lock([value], -1)

    def _seal_released(self, most_recent: int | None = None) -> None:
        shared = self.table.shared
        released = _compat.sole_owners(itertools.islice(reversed(shared.values()), most_recent))
        for value in reversed(list(itertools.compress(reversed(shared), released))):
            if value.state is SHARED:
                self._seal(value)
        if most_recent is None:
            self.table.log.add(Row.SWEEP)

    def _seal(self, value: Value) -> None:
        table = self.table
        relied_on = _relied_on(value)
        is_unchanged = _is_unchanged(value, relied_on)
        value.log.add(Row.SEAL, value.index, relied_on if is_unchanged else 0)
        if value.info.is_weight_copy:
            self.count_weight_copy(value, -1)
        if not is_unchanged and (value := self._cut_off(value)).state is not SHARED:
            return
        if value.is_lent and self.copy_parts(value):
            table.unanchor_unused([value])
            table.settle(value)
            if value.state is not SHARED:
                return
        table.seal(value)
        if value.info.held_from is None and not value.info.outlived_forward:
            value.info.held_from = table.stats.clock

        action = self._action_for(value)
        if action is RECOMPUTE and self._drop_if_safe(value):
            return
        if action is OFFLOAD or value.nbytes > self.room_bytes or self._was_pressed:
            if self._offload_slice(value):
                return
        elif not self._has_verified and self._is_nearly_full(value):
            self._verify_while_there_is_room()
        assert value.storage is not None
        table.hold(value, value.storage)
        if value.claiming:
            table.settle(value)
        self.limit.take_over(value.nbytes)
        if action is OFFLOAD:
            self._outbox.append(value)
            if value.policy is not None or sum(v.nbytes for v in self._outbox) >= self.batch_bytes:
                self._send_outbox()
        if self.room_bytes < 0 or table.used_bytes > table.stats.peak_bytes:
            self.make_room(0)
        if value.policy is not None and self._shortage is None:
            check_policy(table, value)
        if self._was_pressed and self.advice.actions() is None:
            self._evict_early()

    def _action_for(self, value: Value) -> Action:
        if value.policy is not None:
            return _ACTIONS[value.policy]
        action = (self.advice.action_for(value.info) if value.saves else None) or KEEP
        self.table.stats.was_limited |= action is not KEEP
        return action

    # Evicting

    @property
    def room_bytes(self) -> int:
        return self.limit.aim_bytes - self.table.used_bytes

    def make_room(self, nbytes: int) -> None:
        if not self.try_make_room(nbytes):
            self._fall_short(Shortage.now(self.table, self.limit, nbytes), lambda: self.try_make_room(nbytes))

    def _fall_short(self, shortage: Shortage, fits: Callable[[], bool]) -> None:
        """A forward goes on without what it has saved, and fails at its end, when all its needs are known."""
        table = self.table
        if self.in_forward:
            table.log.close("the step does not fit")
            for value in list(table.held):
                if value.state is HELD and not value.locks:
                    table.drop(value)
            if fits():
                self._shortage = self._shortage or shortage
                return
        raise shortage.error(table, self.limit)

    def make_room_for_allocation(self, nbytes: int, cap_bytes: int) -> None:
        """One of the program's ops is about to take the process past its cap."""
        table, limit = self.table, self.limit
        assert limit.monitor is not None

        def fits(spare_bytes: int = 0) -> bool:
            return table.device.used_bytes() + nbytes + spare_bytes <= cap_bytes

        table.log.close("an allocation met the cap")
        self._seal_released()
        before = table.used_bytes
        # Each such call is slow, so it leaves room for the small allocations that follow.
        while not fits(cap_bytes // 200) and self._evict_one():
            pass
        self.trim(force=True)
        if not fits():
            # What the allocator keeps clear of `total` counts as the process's.
            wanted_bytes = nbytes + limit.monitor.total_bytes - cap_bytes
            self._fall_short(Shortage.now(table, limit, wanted_bytes, of_total=True), fits)
        elif table.used_bytes < before:
            limit.monitor.note_shortage(table.used_bytes, before - table.used_bytes)

    def try_make_room(self, nbytes: int) -> bool:
        table, limit = self.table, self.limit
        if nbytes:
            # A long replay frees and allocates with no unpack in between, and malloc keeps what is freed.
            limit.look(table.measured_bytes, table.stats.clock)
        if nbytes > self.room_bytes:
            if limit.is_crowded(table.used_bytes + nbytes):
                self.trim()
            while nbytes > self.room_bytes and self._evict_one():
                pass
            if table.used_bytes + nbytes > limit.ceiling_bytes:
                self.trim(force=True)
                if table.used_bytes + nbytes > limit.ceiling_bytes:
                    return False
            table.stats.excess_bytes = max(table.stats.excess_bytes, nbytes - self.room_bytes)
        limit.make_way(table.used_bytes + nbytes)
        table.stats.peak_bytes = max(table.stats.peak_bytes, table.used_bytes + nbytes)
        return True

    def keep_to_known_fit(self) -> None:
        """What a replay has made on its way would else stay for the op that ran out of memory beside it."""
        if self.table.used_bytes > self.limit.known_fit_bytes:
            self.try_make_room(0)

    def trim(self, *, force: bool = False) -> None:
        self.limit.trim(self.table.measured_bytes, force=force)

    def retrying(self, allocate: Callable[[], _T], locked: Callable[..., Any] = operator.call) -> _T:
        """Call `allocate`, evicting more each time that the device runs out of memory.

        A caller that does not hold the lock passes `locked`, which takes it.
        """
        fit_bytes = None
        while True:
            try:
                result = allocate()
            except RuntimeError as error:
                if not is_out_of_memory(error) or (fit_bytes := locked(self.relieve)) is None:
                    raise
            else:
                # Only now, because an allocation that nothing could make room for teaches nothing.
                if fit_bytes is not None:
                    locked(self.limit.lower_to, fit_bytes)
                return result

    def relieve(self) -> int | None:
        """For an op that will be tried again. Return what to stay under, or `None` if nothing helped."""
        table, device = self.table, self.table.device
        table.log.close("the device ran out of memory")
        table.streams.has_side = False
        if table.streams.fence is not None:
            return None  # The replay can wait until it is needed, and then has the program's pool.
        spare_bytes = self.limit.monitor.movable.spare_bytes if self.limit.monitor else 0
        has_more_gaps = device.take_sampled_peak() - device.used_bytes() > table.used_bytes + spare_bytes
        # Evicting comes first in any case, or what is compacted might not fit again.
        fit_bytes = self.shrink()
        if (fit_bytes is None or (has_more_gaps and self._compacted_at is None)) and self._compact():
            return self.limit.known_fit_bytes if fit_bytes is None else fit_bytes
        return fit_bytes

    def shrink(self) -> int | None:
        """Give up a quarter of what is held. Return what to stay under, or `None` if nothing could go."""
        table, limit = self.table, self.limit
        table.log.close("the device ran out of memory")
        if limit.monitor is not None and limit.monitor.movable.relieve():
            return limit.known_fit_bytes
        self._seal_released()
        before = table.used_bytes
        while table.used_bytes > 0.75 * before and self._evict_one():
            pass
        return max(table.used_bytes, before // 2) if table.used_bytes < before else None

    def _compact(self) -> bool:
        """Unless that has been tried for this very op."""
        table, device = self.table, self.table.device
        if (
            not isinstance(device, Accelerator)
            or (table.stats.clock, device.used_bytes()) == self._compacted_at
        ):
            return False
        if self.verifier.has_pending:
            self.verifier.finish()  # What it keeps may be all that is left in the side stream's pool.
        compact(device, table, self.limit.census)
        self._compacted_at = table.stats.clock, device.used_bytes()
        return True

    def _evict_one(self) -> bool:
        """Do the cheapest thing that leads to less being held. Return whether there was one."""
        table = self.table
        self._was_pressed = table.stats.was_limited = True
        self._send_outbox()
        if table.reap() or table.free_held_back():
            return True
        if table.leaving and table.device.is_accelerator and self.advice.actions() is not None:
            # The host runs ahead, so it has not seen this copy end. The plan has timed it to be over by now.
            table.finish_offload(next(iter(table.leaving)))
            return True
        choice = table.victims.choose(self._waiting_price, self._ticks_to_use, self.limit.ceiling_bytes)
        if table.leaving:
            oldest = next(iter(table.leaving))
            if choice is None or choice[1].rank or choice[1].seconds_per_byte >= self._wire_price(oldest):
                if choice is not None:
                    table.victims.add(choice[0])
                table.finish_offload(oldest)
                return True
        if choice is not None:
            self._evict(choice[0], choice[1].way)
        return choice is not None

    def _evict_early(self) -> None:
        table, limit = self.table, self.limit
        threshold = limit.aim_bytes * _EARLY_SHARE
        while (
            table.used_bytes - table.leaving_bytes > threshold
            and table.leaving_bytes < limit.aim_bytes - threshold
            and self._tiers_can_take(limit.outlook.largest_bytes)
            and (choice := table.victims.choose(self._hidden_price, self._ticks_to_use, limit.ceiling_bytes))
        ):
            value, offer = choice
            if offer.rank:
                table.victims.add(value)
                return
            self._evict(value, offer.way)

    def _evict(self, value: Value, way: Way) -> None:
        if way is Way.FREE:
            self.table.drop(value)
        elif not (self._offload(value) if way is Way.OFFLOAD else self._drop(value)):
            self.table.victims.add(value)

    def _drop_if_safe(self, value: Value) -> bool:
        if value.policy is None and not self.advice.is_tight:
            # The planner has seen to it that the rebuild fits.
            return missing_ancestry(value, trust_claims=True) is not None and self._drop(value)
        chain = chain_to(value)
        fits = chain is not None and chain.peak_bytes(with_sources=True) <= self.limit.ceiling_bytes
        return fits and self._drop(value)

    def _drop(self, value: Value) -> bool:
        if not self.verifier.allows(self.table, value, self.room_bytes):
            self.table.set_recipe(value, None)
            value.info.maker = None
            return False
        self.verifier.before_drop(self.table, value)
        self.table.drop(value)
        self._note_eviction(value, RECOMPUTE)
        return True

    def _offload(self, value: Value) -> bool:
        if not (self._tiers_can_take(value.nbytes) and self.table.start_offload(value)):
            return False
        self._note_eviction(value, OFFLOAD)
        return True

    def _send_outbox(self) -> None:
        if self._outbox:
            outbox, self._outbox = self._outbox, []
            with self.table.store.batch():
                for value in outbox:
                    if value.state is HELD and value.parcel is None:
                        self._offload(value)

    def _offload_slice(self, value: Value) -> bool:
        table = self.table
        geometry = slice_of(value) if table.store.capacity_bytes and value.state is SHARED else None
        if geometry is None or value.policy in (Policy.MUST_SAVE, Policy.PREFER_SAVE, Policy.MUST_RECOMPUTE):
            return False
        if not self._tiers_can_take(value.nbytes // 4):
            return False
        assert value.storage is not None
        table.streams.join()
        try:
            storage = pack_slice(table.device, value.storage, geometry)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return False
        value.log.close("a slice was offloaded without its base")
        packed = Value.new(value.log, ValueInfo(value.info.index, value.info.label, storage.nbytes()))
        spread = self._cut_off(value)
        table.set_recipe(spread, Spread(packed, geometry))
        table.hold(packed, storage)
        table.drop(spread)
        self._offload(packed)
        self._note_eviction(spread, OFFLOAD)
        spread.info.sent_bytes = packed.nbytes
        self.make_room(0)
        return True

    def _note_eviction(self, value: Value, action: Action) -> None:
        self.table.stats.evicted = True
        if value.info.fate is KEEP:
            self.table.set_fate(value, action)

    def _is_nearly_full(self, value: Value) -> bool:
        replay_bytes = value.recipe.nbytes if value.recipe is not None else 0
        return max(4 * self.limit.outlook.largest_bytes, 2 * replay_bytes) > self.room_bytes

    def _verify_while_there_is_room(self) -> None:
        self._has_verified = True
        if self.advice.actions() is None:
            for value in list(self.table.held):
                if value.state is HELD and value.recipe is not None and not value.info.must_stay:
                    self.verifier.allows(self.table, value, self.room_bytes)

    # Prices

    def _tiers_can_take(self, nbytes: int) -> bool:
        store = self.table.store
        if self.table.transfers.fault is not None or not store.capacity_bytes:
            return False
        has_room = store.has_room(nbytes)
        self.tier_fell_short |= not has_room
        return has_room

    def _wire_price(self, value: Value) -> float:
        return 1 / self.table.store.bytes_per_second + TRANSFER_SECONDS / max(value.nbytes, 1)

    def _waiting_price(self, value: Value) -> float:
        usable = value.parcel is not None or self._tiers_can_take(value.nbytes)
        return self._wire_price(value) + self._pin_price(value) if usable else math.inf

    def _pin_price(self, value: Value) -> float:
        return 0 if value.parcel else self.table.store.seconds_to_prepare(value.nbytes) / max(value.nbytes, 1)

    def _hidden_price(self, value: Value) -> float:
        hidden = self.table.store.busy_seconds_per_byte + TRANSFER_SECONDS / max(value.nbytes, 1)
        return hidden + self._pin_price(value) if self._waiting_price(value) < math.inf else math.inf

    def _ticks_to_use(self, value: Value) -> float:
        uses, now = self.advice.expected_uses(value.info), self.table.stats.clock
        return math.inf if uses is None else max(uses[uses[0] < now] - now, 0)


def _relied_on(value: Value) -> int:
    if value.recipe is None and not value.uses:
        return 0
    return (
        Unchanged.CONTENT
        if value.may_meet_numpy or value.is_lent
        else Unchanged.CONTENT | Unchanged.OWNERSHIP
    )


def _is_unchanged(value: Value, relied_on: int) -> bool:
    """Whether a shared storage is still what its recipe makes, and what other recipes have read."""
    assert value.storage is not None
    # Memory that NumPy has had cannot be resized.
    return not relied_on or (
        value.is_as_recorded() and (value.storage.resizable() or relied_on == Unchanged.CONTENT)
    )
