"""Where each value's bytes are, and who needs them. It carries out decisions, and makes none."""

from __future__ import annotations

import collections
import contextlib

import torch

from offload import Device, Event, OffloadError, Store
from recomputed import _torch
from recomputed._ledger.lineage import add_ref, remove_refs
from recomputed._ledger.streams import Fence, Streams
from recomputed._ledger.tally import PrefetchEvent, Tally, profiler_label
from recomputed._ledger.values import (
    ABSENT,
    ARRIVING,
    HELD,
    LEAVING,
    PARAMETER,
    SHARED,
    Cell,
    Recipe,
    Value,
)
from recomputed._ledger.victims import Victims


class Books:
    def __init__(self, device: Device, store: Store, *, side_stream: bool) -> None:
        self.device = device
        self.store = store
        self.streams = Streams(device, use_side=side_stream)
        self.victims = Victims()
        self.tally = Tally(device)
        self.used_bytes = 0
        self.leaving_bytes = 0
        self.arriving_bytes = 0
        self.side_bytes = 0
        #: The most that `side_bytes` has been. The side stream's pool keeps that much for itself.
        self.side_pool_bytes = 0
        # Dicts serve as ordered sets.
        self.held: dict[Value, None] = {}
        self.leaving: dict[Value, None] = {}
        self.in_tier: dict[Value, None] = {}
        #: With the address of each one's storage.
        self.shared: dict[Value, int] = {}
        #: Reloads under way, and whether each was started ahead of need.
        self.arriving: dict[Value, bool] = {}
        #: Storages that nothing wants, but that the side stream may still be reading.
        self._retiring: collections.deque[tuple[Fence, torch.UntypedStorage]] = collections.deque()
        #: Why the tiers are out of use for the rest of this step. An exception would keep the graph alive.
        self.tier_fault: str | None = None
        #: Finished work, while anyone listens.
        self.events: list[PrefetchEvent] | None = None

    @property
    def measured_bytes(self) -> int:
        """What to take off `Device.used_bytes` to get the memory that the ledger cannot use."""
        if self.device.is_accelerator:
            return self.used_bytes - (self.side_pool_bytes - self.side_bytes)
        # A page becomes resident only when the read reaches it.
        return self.used_bytes - self.arriving_bytes

    def give_up_side_pool(self) -> None:
        """Count its idle part as room. The allocator frees it when it must, at the price of a host wait."""
        self.side_pool_bytes = self.side_bytes

    # Who needs a value

    def settle(self, *values: Value) -> None:
        """Free what nothing needs, and have each value that is not on hand claim its inputs."""
        stack = list(values)
        while stack:
            value = stack.pop()
            state = value.state
            if state is PARAMETER:
                continue
            wanted = value.saves or value.locks
            if not (wanted or value.claims or value.anchored):
                if state is not ABSENT:
                    self.free(value)
                if value.parcel is not None:
                    self.release_parcel(value)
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

    def add_save(self, cell: Cell) -> None:
        value = cell.value
        value.saves += 1
        if value.saves == 1:
            value.cell = cell
            add_ref(value)

    def remove_saves(self, value: Value, count: int) -> None:
        value.saves -= count
        if not value.saves:
            if value.state is not SHARED:
                value.cell = None
            self.settle(value)
            self._forget(remove_refs((value,)))

    def set_recipe(self, value: Value, recipe: Recipe | None) -> None:
        """For a value whose bytes are on the device."""
        old, value.recipe = value.recipe, recipe
        if value.claiming and old is not None:
            value.claiming = False
            for parent in old.inputs:
                parent.claims -= 1
            self.settle(*old.inputs)
        if value.refs:
            for parent in recipe.inputs if recipe else ():
                add_ref(parent)
            if old is not None:
                self._forget(remove_refs(old.inputs))

    def _forget(self, unreferenced: list[Value]) -> None:
        for value in unreferenced:
            if value.anchored:
                value.anchored = False
                self.settle(value)
        for value in unreferenced:
            if not value.claiming:
                value.recipe = None

    def supersede(self, cell: Cell, successor: Value, copy: torch.UntypedStorage | None = None) -> None:
        """Give the cell's storage and saved tensors to `successor`. The old value is left with `copy`."""
        old, storage = cell.value, cell.value.storage
        cell.value = successor
        saves = old.saves
        if saves:
            successor.saves, successor.cell, successor.policy = saves, cell, old.policy
            add_ref(successor)
        if old.state is not ABSENT:
            counted = SHARED < old.state < PARAMETER
            # The program is about to write it, and a replay may still be reading it.
            self.streams.wait_for(old.read_by)
            made_on_side = old.made_on_side
            self.free(old)
            if saves and storage is not None:
                if counted:
                    self.hold(successor, storage, made_on_side=made_on_side)
                else:
                    self.share(cell, storage)
        if copy is not None:
            self.hold(old, copy)
        if saves:
            self.remove_saves(old, saves)
        else:
            self.settle(old)

    # Where its bytes are

    def share(self, cell: Cell, storage: torch.UntypedStorage) -> None:
        value = cell.value
        value.move_to(SHARED)
        value.storage, value.cell = storage, cell
        self.shared[value] = _torch.address_of(storage)

    def hold(self, value: Value, storage: torch.UntypedStorage, *, made_on_side: bool = False) -> None:
        if value.state is SHARED:
            del self.shared[value]
            if not value.saves:
                value.cell = None
        value.move_to(HELD)
        self._count(value, storage, made_on_side)

    def _count(self, value: Value, storage: torch.UntypedStorage, made_on_side: bool) -> None:
        value.storage = storage
        self.used_bytes += value.nbytes
        self.held[value] = None
        self.victims.add(value)
        if made_on_side:
            value.made_on_side = True
            self.side_bytes += value.nbytes
            self.side_pool_bytes = max(self.side_pool_bytes, self.side_bytes)

    def free(self, value: Value) -> None:
        """Let go of the bytes on the device."""
        state, storage = value.state, value.storage
        if value.transfer is not None:
            self._cancel_transfer(value)
        if state is SHARED:
            del self.shared[value]
            if not value.saves:
                value.cell = None
        elif state is not PARAMETER:
            del self.held[value]
            self.used_bytes -= value.nbytes
        if self.streams.active:
            assert storage is not None
            self._order_release(value, storage)
        value.move_to(ABSENT)
        value.storage = value.parameter = None

    def _order_release(self, value: Value, storage: torch.UntypedStorage) -> None:
        self.streams.join()
        if value.made_on_side:
            self.side_bytes -= value.nbytes
        elif value.read_by is not None and not self.streams.has_passed(value.read_by):
            self._retire(storage, value.read_by)
        value.written_by = value.read_by = None
        value.made_on_side = False

    def _retire(self, storage: torch.UntypedStorage, read_by: Fence) -> None:
        # Freed now, the block would go to the program's next op while the side stream still reads it.
        self._retiring.append((read_by, storage))
        self.used_bytes += storage.nbytes()

    def finish_retiring(self) -> bool:
        """Free the oldest retiring storage, at the price of a wait on the device."""
        if not self._retiring:
            return False
        self.streams.wait_for(self._retiring[0][0])
        self.used_bytes -= self._retiring.popleft()[1].nbytes()
        return True

    def wait_until_readable(self, value: Value) -> None:
        self.streams.wait_for(value.written_by)

    # Transfers

    def start_offload(self, value: Value) -> bool:
        assert value.storage is not None
        try:
            with profiler_label("offload", value):
                value.parcel = self.store.start_offload(value.storage, self._writes_to(value))
        except OffloadError as error:
            self.tier_fault = str(error)
            return False
        value.transfer = value.parcel.transfer
        value.move_to(LEAVING)
        self.leaving[value] = self.in_tier[value] = None
        self.leaving_bytes += value.nbytes
        return True

    def _writes_to(self, value: Value) -> list[Event]:
        if not self.streams.active:
            return []
        events = self.streams.work_elsewhere()
        return events if value.written_by is None else [*events, value.written_by.event()]

    def finish_offload(self, value: Value) -> None:
        """Wait for the copy, and free the source unless it is in use."""
        transfer = value.transfer
        assert transfer is not None and value.storage is not None
        try:
            with contextlib.nullcontext() if transfer.done() else self.tally.timing("stall"):
                # The copy reads the source, and the pool that gets it back may be another stream's.
                transfer.wait(self.streams.everyone())
        except OffloadError as error:
            self.tier_fault = str(error)
            self._cancel_transfer(value)
            return
        self.tally.add_span("offload", transfer.started_at, transfer.finished_at)
        self._end_transfer(value)
        if not (value.locks or value.awaited) and _torch.is_sole_owner(value.storage):
            self.free(value)

    def start_reload(self, value: Value, priority: float, *, ahead: bool) -> None:
        assert value.parcel is not None
        try:
            with profiler_label("reload", value):
                transfer = value.transfer = self.store.start_reload(value.parcel, priority)
        except OffloadError as error:
            self._lose_parcel(value, error)
            return
        value.move_to(ARRIVING)
        self._count(value, transfer.storage, self.streams.fence is not None)
        self.arriving[value] = ahead
        self.arriving_bytes += value.nbytes

    def finish_reload(self, value: Value) -> None:
        """After a failed read the value is absent, and has no parcel."""
        transfer, ahead = value.transfer, self.arriving[value]
        assert transfer is not None
        try:
            with contextlib.nullcontext() if transfer.done() else self.tally.timing("stall"):
                # The program's other streams join this one before they read.
                transfer.wait()
        except OffloadError as error:
            self.free(value)
            self._lose_parcel(value, error)
            return
        self._end_transfer(value)
        value.written_by = self.streams.fence
        self.tally.add_span("reload", transfer.started_at, transfer.finished_at)
        self.tally.reloads_ahead += ahead
        self.tally.reloads_on_demand += not ahead
        if self.events is not None:
            self.events.append(PrefetchEvent("reload", value.nbytes, ahead))

    def reap(self) -> bool:
        """Free what finished work no longer needs. Never waits."""
        before = self.used_bytes
        while self.leaving:
            value = next(iter(self.leaving))
            assert value.transfer is not None
            if not value.transfer.done():
                break
            self.finish_offload(value)
        while self._retiring and self.streams.has_passed(self._retiring[0][0]):
            self.used_bytes -= self._retiring.popleft()[1].nbytes()
        return self.used_bytes < before

    def release_parcel(self, value: Value) -> None:
        assert value.parcel is not None
        value.parcel.release()
        value.parcel = None
        del self.in_tier[value]

    def _lose_parcel(self, value: Value, error: OffloadError) -> None:
        self.tier_fault = str(error)
        self.release_parcel(value)
        self.settle(value)

    def _cancel_transfer(self, value: Value) -> None:
        assert value.transfer is not None
        value.transfer.cancel(self.streams.everyone())
        if value.state is LEAVING:
            self.release_parcel(value)
        self._end_transfer(value)

    def _end_transfer(self, value: Value) -> None:
        if value.state is LEAVING:
            del self.leaving[value]
            self.leaving_bytes -= value.nbytes
        else:
            del self.arriving[value]
            self.arriving_bytes -= value.nbytes
        value.transfer = None
        value.move_to(HELD)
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
            value.storage = value.transfer = value.parcel = value.cell = value.recipe = None
        for values in (self.held, self.shared, self.leaving, self.arriving, self.in_tier, self._retiring):
            values.clear()
        self.victims = Victims()
        self.used_bytes = self.leaving_bytes = self.arriving_bytes = self.side_bytes = 0
