"""The residency table: where each value's bytes are, and who needs them.

It is the only writer of a `Value`. It carries out decisions, makes none, and logs each.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable

import torch
from torch.utils.checkpoint import CheckpointPolicy

from offload import Device, Event, Parcel, Store
from recomputed import _compat
from recomputed._graph.log import Log
from recomputed._graph.rows import KEEP, Action, Row
from recomputed._memory.stats import Stats
from recomputed._memory.streams import Fence, Streams
from recomputed._memory.transfers import Transfers
from recomputed._memory.values import (
    ABSENT,
    ARRIVING,
    HELD,
    LEAVING,
    PARAMETER,
    POLICIES,
    SHARED,
    Recipe,
    State,
    TrackedStorage,
    Value,
    Weight,
)
from recomputed._memory.victims import Victims

_TRANSITIONS = {
    ABSENT: (SHARED, HELD, ARRIVING, PARAMETER),
    SHARED: (ABSENT, HELD),
    HELD: (ABSENT, LEAVING),
    LEAVING: (ABSENT, HELD),
    ARRIVING: (ABSENT, HELD),
    PARAMETER: (ABSENT,),
}


class Table:
    def __init__(self, device: Device, store: Store, *, side_stream: bool) -> None:
        self.device = device
        self.store = store
        self.streams = Streams(device, use_side=side_stream)
        self.victims = Victims()
        self.used_bytes = self.leaving_bytes = self.arriving_bytes = self.side_bytes = 0
        # Dicts serve as ordered sets.
        self.held: dict[Value, None] = {}
        self.leaving: dict[Value, None] = {}
        self.in_tier: dict[Value, None] = {}
        #: With the address of each one's storage.
        self.shared: dict[Value, int] = {}
        #: Reloads under way, and whether each was started ahead of need.
        self.arriving: dict[Value, bool] = {}
        #: Storages that nothing wants, but that the side stream may still be reading.
        self.held_back: collections.deque[tuple[Fence, Value, torch.UntypedStorage]] = collections.deque()
        self.begin_step(Log())

    def begin_step(self, log: Log) -> None:
        #: The running step's. A value that is left from an earlier step logs to its own.
        self.log = self.streams.log = log
        self.stats = Stats(self.device)
        self.transfers = Transfers(self.store, self.stats)
        self.victims.prune(len(self.held))
        if not (self.held or self.shared or self.in_tier):
            self.streams.forget()

    @property
    def measured_bytes(self) -> int:
        """What to take off `Device.used_bytes` to get the memory that the ledger cannot use."""
        # With malloc, a page becomes resident only when the read reaches it.
        return self.used_bytes - (0 if self.device.enforces_cap else self.arriving_bytes)

    # Who needs a value

    def settle(self, *values: Value) -> None:
        """Free what nothing needs, and have each value that is not on hand claim its inputs."""
        stack = list(values)
        while stack:
            value = stack.pop()
            state = value.state
            if state is PARAMETER:
                if (value.claims > 0) is (value.storage is None):
                    value.storage = value.intact_weight() if value.claims else None
                    value.log.add(Row.PIN_WEIGHT, value.index, value.claims > 0)
                continue
            wanted = value.saves or value.locks
            if not (wanted or value.claims or value.anchored):
                if state is not ABSENT:
                    self.free(value)
                if value.parcel is not None:
                    self._discard_parcel(value)
                claiming = False
            elif state > SHARED or value.parcel is not None:
                claiming = False
            else:
                claiming = value.claims > 0 or (wanted > 0 and state is ABSENT)
            if claiming is not value.claiming and value.recipe is not None:
                value.claiming = claiming
                change = 1 if claiming else -1
                for parent in value.recipe.inputs:
                    parent.claims += change
                stack += value.recipe.inputs

    def settle_all(self, values: list[Value]) -> None:
        """For values that are new to the table. None is freed before all have made their claims."""
        loose = [value for value in values if not value.anchored]
        for is_anchored in (True, False):
            for value in loose:
                value.anchored = is_anchored
            self.settle(*values)

    def add_save(self, tracked: TrackedStorage) -> None:
        value = tracked.value
        value.saves += 1
        if value.saves == 1:
            value.tracked = tracked
            self.add_refs([value])

    def remove_saves(self, value: Value, count: int) -> None:
        value.saves -= count
        if not value.saves:
            if value.state is not SHARED:
                value.tracked = None
            self.settle(value)
            self._forget_recipes(self.remove_refs([value]))

    def add_refs(self, values: Iterable[Value]) -> None:
        stack = list(values)
        while stack:
            value = stack.pop()
            value.refs += 1
            if value.refs == 1 and value.recipe is not None:
                stack += value.recipe.inputs

    def remove_refs(self, values: Iterable[Value]) -> list[Value]:
        """Return the values that nothing saved descends from any more. They cease to be anchors."""
        unreferenced = []
        stack = list(values)
        while stack:
            value = stack.pop()
            value.refs -= 1
            if not value.refs:
                unreferenced.append(value)
                if value.recipe is not None:
                    stack += value.recipe.inputs
        self.unanchor_unused(unreferenced)
        return unreferenced

    def _forget_recipes(self, unreferenced: list[Value]) -> None:
        for value in unreferenced:
            if not value.claiming and value.recipe is not None:
                value.recipe = None
                value.log.add(Row.MADE_BY, value.index, -1)

    def anchor(self, value: Value) -> None:
        value.anchored = True
        value.log.add(Row.ANCHOR, value.index, True)

    def lend(self, value: Value) -> None:
        value.is_lent = value.info.was_lent = value.log.has_lent_values = True
        value.log.add(Row.LEND, value.index)

    def hold_part(self, part: Value, source: Value, storage: torch.UntypedStorage) -> None:
        part.log.add(Row.COPY_PART, part.index, source.index)
        self._count(part, HELD, storage)

    def unanchor_unused(self, values: list[Value]) -> None:
        for value in values:
            if value.anchored and not value.refs:
                value.anchored = False
                value.log.add(Row.ANCHOR, value.index, False)
                self.settle(value)

    def lock(self, values: Iterable[Value], change: int) -> None:
        for value in values:
            value.locks += change

    def expect(self, values: Iterable[Value], change: int) -> None:
        for value in values:
            value.awaited += change

    # Where a value comes from

    def add_uses(self, value: Value, count: int = 1) -> None:
        value.uses += count

    def set_policy(self, value: Value, policy: CheckpointPolicy | None) -> None:
        if policy is not value.policy:
            value.policy, value.info.must_stay = policy, policy is CheckpointPolicy.MUST_SAVE
            value.log.add(Row.SET_POLICY, value.index, POLICIES.index(policy))

    def set_recipe(
        self, value: Value, recipe: Recipe | None, position: int = 0, complete_at: int = 0
    ) -> None:
        """For a value whose bytes are on the device."""
        old, value.recipe = value.recipe, recipe
        value.log.add(Row.MADE_BY, value.index, -1 if recipe is None else recipe.index, position, complete_at)
        if recipe is not None:
            recipe.add_output(value, position, complete_at)
        if value.claiming and old is not None:
            value.claiming = False
            for parent in old.inputs:
                parent.claims -= 1
            self.settle(*old.inputs)
        if value.refs:
            self.add_refs(recipe.inputs if recipe else ())
            self._forget_recipes(self.remove_refs(old.inputs if old else ()))

    def supersede(
        self, tracked: TrackedStorage, successor: Value, copy: torch.UntypedStorage | None = None
    ) -> None:
        """Give the storage and its saved tensors to `successor`. The old value is left with `copy`."""
        old, storage = tracked.value, tracked.value.storage
        saves, was_counted, made_on_side = old.saves, old.state > SHARED, old.made_on_side
        # The program is about to write it, and a replay may still be reading it.
        self.streams.wait_for(old.read_by)
        keeps_storage = saves > 0 and storage is not None
        old.log.add(Row.SUPERSEDE, tracked.index, successor.index, keeps_storage, copy is not None)
        tracked.value = successor
        self.set_policy(successor, old.policy)
        if saves:
            successor.saves, successor.tracked = saves, tracked
            self.add_refs([successor])
        if storage is not None:
            self._vacate(old)
            if keeps_storage and was_counted:
                self._count(successor, HELD, storage, made_on_side)
            elif keeps_storage:
                self.share(tracked, storage)
        if copy is not None:
            self._count(old, HELD, copy)
        if saves:
            self.remove_saves(old, saves)
        else:
            self.settle(old)

    def make_weight(self, value: Value, weight: Weight) -> None:
        _move(value, PARAMETER)
        value.weight = weight
        value.log.has_hooked_weight |= _compat.may_be_updated_in_backward(weight.owner)

    def retire_weight(self, value: Value, copy: torch.UntypedStorage | None) -> None:
        """The parameter is about to be written. Its value is left with `copy`."""
        self.streams.wait_for(value.read_by)
        value.log.add(Row.RETIRE_WEIGHT, value.index, copy is not None)
        _move(value, ABSENT)
        value.storage = value.weight = value.read_by = None
        if copy is not None:
            self._count(value, HELD, copy)

    # Where its bytes are

    def share(self, tracked: TrackedStorage, storage: torch.UntypedStorage) -> None:
        value = tracked.value
        _move(value, SHARED)
        value.storage, value.tracked = storage, tracked
        self.shared[value] = _compat.address_of(storage)

    def seal(self, value: Value) -> None:
        """The program has let go of it, so its size is final."""
        assert value.storage is not None
        value.nbytes = value.storage.nbytes()
        self.set_fate(value, KEEP)

    def set_fate(self, value: Value, fate: Action) -> None:
        value.info.fate = fate
        value.log.add(Row.FATE, value.index, fate)

    def hold(self, value: Value, storage: torch.UntypedStorage) -> None:
        value.log.add(Row.HOLD, value.index)
        if value.state is SHARED:
            self._unshare(value)
        self._count(value, HELD, storage)

    def hold_replayed(self, value: Value, storage: torch.UntypedStorage, position: int) -> None:
        value.log.add(Row.DELIVER, value.index, position)
        value.written_by = self.streams.fence
        self._count(value, HELD, storage, value.written_by is not None)

    def read(self, value: Value) -> torch.UntypedStorage:
        """For work on the current stream, which may be the side stream."""
        storage = value.intact_weight() if value.state is PARAMETER else value.storage
        assert storage is not None and (value.state is not SHARED or value.is_lent)
        if self.streams.fence is not None:
            value.read_by = self.streams.fence
        else:
            self.wait_until_readable(value)
        return storage

    def wait_until_readable(self, value: Value) -> None:
        self.streams.wait_for(value.written_by)

    def _unshare(self, value: Value) -> None:
        del self.shared[value]
        value.is_lent = False
        if not value.saves:
            value.tracked = None

    def _count(
        self, value: Value, state: State, storage: torch.UntypedStorage, made_on_side: bool = False
    ) -> None:
        _move(value, state)
        value.storage = storage
        self.used_bytes += value.nbytes
        self.held[value] = None
        self.victims.add(value)
        if made_on_side:
            value.made_on_side = True
            self.side_bytes += value.nbytes

    def free(self, value: Value) -> None:
        """Let go of the bytes on the device."""
        value.log.add(self._vacate(value), value.index)

    def drop(self, value: Value) -> None:
        """Free a value that is still wanted."""
        kind = self._vacate(value)
        # A later step has to find that it can keep the weights for the replay, before it frees anything.
        self.settle(value)
        value.log.add(kind, value.index)

    def _vacate(self, value: Value) -> Row:
        storage, kind = value.storage, Row.FREE
        assert storage is not None
        if value.transfer is not None:
            self._cancel_transfer(value)
        if value.state is SHARED:
            self._unshare(value)
        else:
            del self.held[value]
            self.used_bytes -= value.nbytes
        if self.streams.active:
            self.streams.join()
            if value.made_on_side:
                self.side_bytes -= value.nbytes
            elif value.read_by is not None and not self.streams.has_passed(value.read_by):
                self._hold_back(value, storage, value.read_by)
                kind = Row.HOLD_BACK
            value.written_by = value.read_by = None
            value.made_on_side = False
        _move(value, ABSENT)
        value.storage = None
        return kind

    def _hold_back(self, value: Value, storage: torch.UntypedStorage, read_by: Fence) -> None:
        # Freed now, the block would go to the program's next op while the side stream still reads it.
        self.held_back.append((read_by, value, storage))
        self.used_bytes += storage.nbytes()

    def free_held_back(self) -> bool:
        """Free the oldest such storage, at the price of a wait on the device."""
        if not self.held_back:
            return False
        self.streams.wait_for(self.held_back[0][0])
        self._let_go()
        return True

    def _let_go(self) -> None:
        _, value, storage = self.held_back.popleft()
        self.used_bytes -= storage.nbytes()
        value.log.add(Row.LET_GO, value.index)

    # Transfers

    def start_offload(self, value: Value) -> bool:
        assert value.storage is not None
        parcel = self.transfers.start_offload(value.info, value.storage, self._writes_to(value))
        if parcel is not None:
            value.log.add(Row.OFFLOAD, value.index)
            self.add_parcel(value, parcel)
            value.transfer = parcel.transfer
            _move(value, LEAVING)
            self.leaving[value] = None
            self.leaving_bytes += value.nbytes
        return parcel is not None

    def add_parcel(self, value: Value, parcel: Parcel) -> None:
        value.parcel = parcel
        self.in_tier[value] = None

    def _writes_to(self, value: Value) -> list[Event]:
        if not self.streams.active:
            return []
        events = self.streams.work_elsewhere()
        if value.written_by is None:
            return events
        value.log.close("a result of the side stream was offloaded")
        return [*events, value.written_by.event()]

    def finish_offload(self, value: Value) -> None:
        """Wait for the copy, and free the source unless it is in use."""
        assert value.transfer is not None and value.storage is not None
        if not self.transfers.finish_offload(value.transfer, self.streams.everyone()):
            self._cancel_transfer(value)
            return
        value.log.add(Row.OFFLOADED, value.index)
        self._end_transfer(value)
        if not (value.locks or value.awaited) and _compat.is_sole_owner(value.storage):
            self.free(value)

    def start_reload(self, value: Value, priority: int, *, ahead: bool) -> None:
        assert value.parcel is not None
        transfer = value.transfer = self.transfers.start_reload(value.info, value.parcel, priority)
        if transfer is None:
            self._lose_parcel(value)
            return
        value.log.add(Row.RELOAD, value.index, priority, ahead)
        self._count(value, ARRIVING, transfer.storage, self.streams.fence is not None)
        self.arriving[value] = ahead
        self.arriving_bytes += value.nbytes

    def finish_reload(self, value: Value) -> None:
        """After a failed read the value is absent, and has no parcel."""
        assert value.transfer is not None
        if self.transfers.finish_reload(value.transfer, ahead=self.arriving[value]):
            value.log.add(Row.RELOADED, value.index)
            self._end_transfer(value)
            value.written_by = self.streams.fence
        else:
            self.free(value)
            self._lose_parcel(value)

    def reap(self) -> bool:
        """Free what finished work no longer needs. Never waits."""
        before = self.used_bytes
        while self.leaving:
            value = next(iter(self.leaving))
            assert value.transfer is not None
            if not value.transfer.done():
                break
            self.finish_offload(value)
        while self.held_back and self.streams.has_passed(self.held_back[0][0]):
            self._let_go()
        return self.used_bytes < before

    def _discard_parcel(self, value: Value) -> None:
        assert value.parcel is not None
        value.log.add(Row.DISCARD, value.index)
        value.parcel.release()
        value.parcel = None
        del self.in_tier[value]

    def _lose_parcel(self, value: Value) -> None:
        self._discard_parcel(value)
        self.settle(value)

    def _cancel_transfer(self, value: Value) -> None:
        assert value.transfer is not None
        is_offload = value.state is LEAVING
        self.transfers.cancel(value.transfer, self.streams.everyone(), value.info if is_offload else None)
        if is_offload:
            self._discard_parcel(value)
        self._end_transfer(value)

    def _end_transfer(self, value: Value) -> None:
        if value.state is LEAVING:
            del self.leaving[value]
            self.leaving_bytes -= value.nbytes
        else:
            del self.arriving[value]
            self.arriving_bytes -= value.nbytes
        value.transfer = None
        _move(value, HELD)
        self.victims.add(value)

    def clear(self) -> None:
        """Let go of everything, trusting none of the counts."""
        self.streams.fence = None
        self.streams.wait_for_side()
        known = (*self.held, *self.shared, *self.leaving, *self.arriving, *self.in_tier)
        for value in known:
            if value.transfer is not None:
                value.transfer.cancel()
        self.streams.join()
        for value in known:
            if value.parcel is not None:
                value.parcel.release()
            value.storage = value.transfer = value.parcel = value.tracked = value.recipe = None
        for values in (self.held, self.shared, self.leaving, self.arriving, self.in_tier, self.held_back):
            values.clear()
        self.victims = Victims()
        self.used_bytes = self.leaving_bytes = self.arriving_bytes = self.side_bytes = 0


def _move(value: Value, state: State) -> None:
    if state not in _TRANSITIONS[value.state]:
        raise AssertionError(f"{value.info.label} cannot go from {value.state.name} to {state.name}")
    value.state = state
