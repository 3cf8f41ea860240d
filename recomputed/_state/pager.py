"""Decides which state is on the device. It measures the free room, and keeps no budget of its own.

    total = the rest + state that is here + what has to stay free

Whatever it decides, each storage can be read: see `offload/homes.py`. So a decision can cost time or room,
and never bytes.
"""

from __future__ import annotations

import collections
import contextlib
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import cast

import torch

from offload import Device, OffloadError
from offload.device import Accelerator
from offload.errors import suppress_out_of_memory
from offload.homes import Homes, Place, occupied, turn
from recomputed import _compat
from recomputed._native import uses
from recomputed._state import signals
from recomputed._state.inventory import NO_KEY, Entry, Inventory, Key, Kind
from recomputed._state.mover import Mover
from recomputed._state.order import Order

_MOST_RECORDED_USES = 200_000
# Freed memory and stray pages are looked for when the rest of the process has grown by this much.
_CLEAN_BYTES = 2 << 20
#: Room for norms, counters and the like.
_SMALL_RESULTS_BYTES = 1 << 20
_HUGE_SHARE = 1 / 8
# One parameter's update comes back to its tensors within this many ops.
_UPDATE_OPS = 12


class Pager:
    def __init__(
        self,
        device: Device,
        homes: Homes,
        inventory: Inventory,
        taken_bytes: Callable[[], int],
        before_new_home: Callable[[], None],
    ) -> None:
        """`taken_bytes` says how much of `total` is in use now, or has to stay free."""
        self.device, self.homes, self.inventory = device, homes, inventory
        self.mover, self._taken_bytes = Mover(homes, inventory, before_new_home), taken_bytes
        self.total_bytes = 0
        #: How far ahead of use state comes back, and how much room is cleared ahead of need.
        self.ahead_bytes = 0
        #: The uses so far, and the room that the rest needed at each.
        self.keys: list[Key] = []
        self.need_bytes: list[int] = []
        #: What has no home, and is not resident either. See `loading`.
        self.absent: dict[Entry, int] = {}
        self.absent_bytes = 0
        #: Truthy while a signal's handler could not be given a finished update in the middle of this work.
        self.unfinished: Collection[object] = ()
        self._updating: collections.deque[Sequence[Entry]] = collections.deque(maxlen=_UPDATE_OPS)
        #: How often each has left, in this phase, for an op that had run out of memory.
        self._given_way: collections.Counter[Entry] = collections.Counter()
        self._clean_bytes = self._rest_bytes = 0
        self._is_working = False

    @contextlib.contextmanager
    def working(self) -> Iterator[bool]:
        """Around every call. False in a finalizer or an op that interrupts one, and in a forked child."""
        if self.homes.pid != os.getpid():
            yield False
            return
        with signals.put_off() if self.unfinished else contextlib.nullcontext(), turn.lock:
            was_working, was_muted = self._is_working, uses.mute(False)
            try:
                self._is_working = True
                uses.mute(True)
                yield not was_working
            finally:
                uses.mute(was_muted)
                self._is_working = was_working

    # Figures

    @property
    def rest_bytes(self) -> int:
        return self.device.used_bytes() - self.here_bytes

    @property
    def here_bytes(self) -> int:
        return self.inventory.nbytes - self.homes.away_bytes - self.absent_bytes

    @property
    def movable_bytes(self) -> int:
        """How much of the state could be away."""
        homes = self.homes
        return homes.used_bytes if self.mover.failure else min(self.inventory.nbytes, homes.capacity_bytes)

    @property
    def least_bytes(self) -> int:
        """How much of it has to be on the device at once. An accelerator can update a parameter in place."""
        if self.homes.copies:
            return self.inventory.largest_bytes
        return self.inventory.largest_update_bytes(with_temporaries=False)

    @property
    def free_bytes(self) -> int:
        return self.total_bytes - self._taken_bytes()

    # Uses

    def follow(self, order: Order) -> None:
        self.mover.follow(order)
        self.homes.begin_phase()
        self.keys, self.need_bytes = [], []
        self._updating.clear()
        self._given_way.clear()

    def use(
        self,
        entries: Sequence[Entry],
        written: Collection[Entry] = (),
        extra_bytes: int = 0,
        *,
        spared: Collection[Entry] = (),
    ) -> None:
        """A kernel is about to get these, and to allocate `extra_bytes`."""
        mover, order = self.mover, self.mover.order
        self.homes.note_stream()
        mover.hold(entries)
        if (
            entries
            and not extra_bytes
            and all(each.nbytes < mover.small_bytes and each.home is None for each in entries)
        ):
            return
        free_bytes = self.free_bytes
        need_bytes = self.total_bytes - free_bytes - self.here_bytes
        self._record(entries, need_bytes)
        # On a CPU the room can be had at once, when an allocation asks for it.
        if self.homes.copies:
            extra_bytes = max(extra_bytes, order.bytes_until_next - need_bytes)
        free_bytes -= extra_bytes
        ahead, away = self._upcoming(), [entry for entry in entries if entry.place is Place.AWAY]
        spared = {*spared, *ahead}
        # All copies start now, and each fetch waits only for those that make its own room.
        mover.send_ahead(sum(entry.nbytes for entry in away) - free_bytes, spared)
        free_bytes += mover.free_up_anyhow(-free_bytes, spared)
        for entry in away:
            free_bytes += mover.free_up_anyhow(entry.nbytes - free_bytes, spared)
            # With no room, a kernel does better to read it in place than to pass the budget.
            if not self.homes.copies or self._fetch(entry, free_bytes):
                free_bytes -= entry.nbytes
        for entry in entries:
            mover.hand_out(entry, writes=entry in written)
        if (
            self.homes.has_fixed_segments
            and order.bytes_until_next - need_bytes > self.total_bytes * _HUGE_SHARE
        ):
            # Logits are next. They need whole segments, of which any tensor may keep one.
            mover.let_go()
            mover.hold(entries)
            mover.land()
            small = {entry for entry in self.inventory.entries() if entry.nbytes < mover.small_bytes}
            mover.free_up(self.total_bytes, small, takes_weights=mover.weights_have_to_leave)
            return
        free_bytes = self._fetch_ahead(ahead, spared, free_bytes)
        mover.send_ahead(self.ahead_bytes - free_bytes, spared)
        peak_bytes, position = order.peak_to_come
        if (growth_bytes := peak_bytes - need_bytes - extra_bytes) > 0:
            mover.send_ahead(self.ahead_bytes + growth_bytes - free_bytes, spared, position)

    def use_for_update(self, entries: Sequence[Entry], written: Collection[Entry], sizes: list[int]) -> None:
        """Like `use`, for an op that must not run out of memory, and will allocate tensors of these sizes."""
        self.clean()
        self.mover.let_go()
        self.use(entries, written, sum(sizes), spared=self._in_update)
        self._updating.append(entries)
        if sizes and self.device.is_accelerator:
            self._cache_blocks(sizes)

    def _cache_blocks(self, sizes: list[int]) -> None:
        """An op that has no cap finds these blocks, which had one, and room for small results.

        One block for all would not do: the allocator never cuts a small tensor from a large block.
        """
        while True:
            with suppress_out_of_memory(), self.device.capped(self.total_bytes):
                list(map(self.device.allocate, [*sizes, _SMALL_RESULTS_BYTES]))
                return
            if not self.shed(max(sum(sizes), self.ahead_bytes, 1)):
                return

    @property
    def _in_update(self) -> list[Entry]:
        return [entry for entries in self._updating for entry in entries]

    def adopt(self, storage: torch.UntypedStorage, kind: Kind, key: Key | None = None) -> Entry | None:
        """Manage an op's result, and make room for one more of that size."""
        entry = self.inventory.adopt(storage, kind, key)
        if entry is not None:
            self.mover.hold([entry])
            self._updating.append([entry])
            self.shed(entry.nbytes - self.free_bytes)
        return entry

    def give_up(self, storage: torch.UntypedStorage) -> None:
        """It comes back first if there is room, and else stays in its home."""
        if (entry := self.inventory.by_address.get(_compat.address_of(storage))) is not None:
            if entry.home is not None:
                self.mover.land()
                self.shed(entry.nbytes * (entry.place is Place.AWAY) - self.free_bytes)
                self.mover.bring_back(entry)
            self.inventory.remove([entry])

    def use_in_place(self, entries: Sequence[Entry], written: Collection[Entry]) -> None:
        """For an op on a whole list. On an accelerator, a pass across the link costs no more than a fetch."""
        self.homes.note_stream()
        if self.device.is_accelerator:
            self._cache_blocks([])
        self.mover.hold(entries)
        for entry in entries:
            self.mover.hand_out(entry, writes=entry in written)

    def note_usage(self, used_bytes: int, margin_bytes: int) -> None:
        before, self._rest_bytes = self._rest_bytes, used_bytes - self.here_bytes
        if self.need_bytes:
            self.need_bytes[-1] = max(self.need_bytes[-1], self._rest_bytes + margin_bytes)
        if (
            before - self._rest_bytes > self.total_bytes * _HUGE_SHARE
            and self.homes.all
            and self.homes.has_fixed_segments
        ):
            # Gradients would be cut from the blocks that logits have left, and keep the next logits from
            # them.
            cast(Accelerator, self.device).empty_cache()

    def _record(self, entries: Sequence[Entry], need_bytes: int) -> None:
        for entry in entries:
            if entry.key != NO_KEY and self.keys[-1:] != [entry.key]:
                self.mover.order.advance(entry.key)
                if len(self.keys) < _MOST_RECORDED_USES:
                    self.keys.append(entry.key)
                    self.need_bytes.append(need_bytes)

    def _upcoming(self) -> dict[Entry, None]:
        found: dict[Entry, None] = {}
        nbytes, by_key = 0, self.inventory.by_key
        for key in self.mover.order.upcoming():
            if (entry := by_key.get(key)) is not None and entry not in found:
                if nbytes >= self.ahead_bytes:
                    break
                found[entry] = None
                nbytes += entry.nbytes
        return found

    def _fetch_ahead(self, ahead: Collection[Entry], spared: Collection[Entry], free_bytes: int) -> int:
        """Return the room that is left."""
        # A kernel may be about to write one that is held, in its home.
        mover, held = self.mover, self.mover.held
        for entry in (entry for entry in ahead if entry.place is Place.AWAY and entry not in held):
            if not self.homes.copies:
                mover.fetch(entry)
            elif not entry.is_exposed:
                lacking_bytes = entry.nbytes - free_bytes
                free_bytes += mover.free_up(lacking_bytes, spared, takes_weights=mover.weights_have_to_leave)
                if not self._fetch(entry, free_bytes):
                    break
                free_bytes -= entry.nbytes
        return free_bytes

    def _fetch(self, entry: Entry, free_bytes: int) -> bool:
        # A replay that is tried again is heard of again, and could bring back for ever what has left for it.
        if entry.nbytes > free_bytes or self._given_way[entry] > 1:
            return False
        with self.device.capped(self.total_bytes):
            return self.mover.fetch(entry)

    # Making room

    def shed(self, nbytes: int) -> int:
        """Free that much, as far as that can be done. Return how much."""
        if nbytes <= 0:
            return 0
        return self.mover.free_up_anyhow(nbytes, {*self._upcoming(), *self._in_update})

    def give_way(self, nbytes: int) -> bool:
        """For work that has run out of memory, and will start over. Return whether any has been freed."""
        with self.working() as can_work:
            here = [entry for entry in self.inventory.entries() if entry.place is not Place.AWAY]
            if not (can_work and self.shed(nbytes)):
                return False
            self._given_way.update(entry for entry in here if entry.place is Place.AWAY)
            return True

    def shed_for_retry(self) -> bool:
        """This thread's op has run out of memory, and will take its pointers anew."""
        nbytes = max(self.here_bytes // 4, self.ahead_bytes)
        if self.shed(nbytes):
            return True
        # Even its own arguments may go. It then reaches them across the link.
        self.mover.let_go()
        return self.homes.copies and self.shed(nbytes) > 0

    def clean(self) -> None:
        """If the rest of the process has grown, that may be freed memory, or reads of what is away."""
        if self.homes.copies:
            return
        if (rest_bytes := self.rest_bytes) > self._clean_bytes + _CLEAN_BYTES:
            self.sweep()
            self.device.trim()
            self._clean_bytes = rest_bytes = self.rest_bytes
        self._clean_bytes = min(self._clean_bytes, rest_bytes)

    def sweep(self) -> None:
        if sweeping_bytes := self.homes.sweeping_bytes:
            self.shed(sweeping_bytes - self.free_bytes)
        self.homes.sweep()

    def take_over(self) -> None:
        """Storages may still live in the homes of an earlier pager. They move here one at a time."""
        for entry in self.inventory.entries():
            earlier = occupied.get(id(entry.storage()))
            if earlier is not None and earlier is not entry.home:
                self.shed(entry.nbytes - self.free_bytes)
                with suppress_out_of_memory(OffloadError):
                    earlier.close()
