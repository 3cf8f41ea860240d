"""Pinned host memory. Pinning costs milliseconds, so it is done in slabs that are kept and cut up."""

from __future__ import annotations

import collections
import os
import threading
import time
import weakref
from typing import NamedTuple

import torch

from offload.device import Accelerator, Event
from offload.errors import OffloadError
from offload.extents import PAGE, Extents
from offload.rate import Rate

_SLAB_BYTES = 64 << 20
_MOST_BITS = 48
# A slab for blocks of one size adds at most this share to what is pinned.
_LENDING_GROWTH = 1 / 32
# Slabs go back when so many steps in a row have done without them. It grows each time that this was too soon.
_REMEMBERED_STEPS, _MOST_REMEMBERED_STEPS, _GROWTH = 4, 1024, 4
# Until a slab has been timed. It is usual without huge pages.
_PRIOR_BYTES_PER_SECOND = 2e9
_LEAST_TIMED_BYTES = 1 << 20  # A smaller slab measures the calls.


def power_of_two_within(nbytes: int) -> int:
    return 1 << nbytes.bit_length() >> 1


class _Pool:
    """The process's slabs for one device. Those of a closed arena serve the next, until the last closes."""

    def __init__(self) -> None:
        self.arenas = 0
        self.idle: list[torch.UntypedStorage] = []


# Reentrant, because a dropped store closes its arenas from a finalizer.
_lock = threading.RLock()
_pools: dict[Accelerator, _Pool] = {}
_slabs: dict[int, torch.UntypedStorage] = {}  # All that are pinned. A forked child must never unmap one.


class Block(NamedTuple):
    slab: torch.UntypedStorage
    offset: int
    nbytes: int

    @property
    def address(self) -> int:
        return self.slab.data_ptr() + self.offset


class Arena:
    """One store's part of the pool: at most `limit_bytes`, pinned as they are needed.

    What has been set aside comes on top, and is lent out in blocks of any size. Both kinds share the slabs.
    """

    def __init__(self, device: Accelerator, limit_bytes: int, slab_bytes: int = _SLAB_BYTES) -> None:
        self.limit_bytes = self._cap_bytes = limit_bytes // PAGE * PAGE
        self.pinned_bytes = 0
        self.taken_bytes = self.lent_bytes = self._aside_bytes = 0
        self._lent: collections.Counter[torch.UntypedStorage] = collections.Counter()
        self._made_to_size: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.failure: str | None = None
        self._device = device
        self._slab_bytes = slab_bytes
        self._pool: _Pool | None = None
        self._extents: dict[torch.UntypedStorage, Extents] = {}
        #: The slabs, by the bit length of their largest free range. Dictionaries serve as ordered sets.
        self._by_room: list[dict[torch.UntypedStorage, None]] = [{} for _ in range(_MOST_BITS)]
        self._peaks = collections.deque([0], maxlen=_REMEMBERED_STEPS)
        self._has_shrunk = False
        self._rate = Rate(1 / _PRIOR_BYTES_PER_SECOND)
        self._retired: list[tuple[list[Event], list[torch.UntypedStorage]]] = []

    @property
    def free_bytes(self) -> int:
        return self.limit_bytes - self.taken_bytes

    def seconds_to_pin(self, nbytes: int) -> float:
        """For what is lacking to take `nbytes` more."""
        lacking = min(self.taken_bytes + nbytes, self.limit_bytes) + self.lent_bytes - self.pinned_bytes
        return max(lacking, 0) * self._rate.seconds_per_byte

    def take(self, nbytes: int) -> Block | None:
        """A block of `nbytes`, a whole number of pages, if one is free or can be pinned."""
        if nbytes > self.free_bytes:
            return None
        while (block := self._cut(nbytes)) is None:
            if not self.grow():
                return None
        self.taken_bytes += nbytes
        return block

    def take_up_to(self, nbytes: int) -> Block | None:
        """Like `take`, but settles for the largest free range, so that fragments are never lost."""
        block = self.take(nbytes)
        if block is None and self.free_bytes > 0:
            if nbytes > self.free_bytes:
                return self.take_up_to(self.free_bytes)
            largest_bytes = max((extents.largest_bytes for extents in self._extents.values()), default=0)
            return self.take(largest_bytes) if largest_bytes else None
        return block

    def give_back(self, block: Block) -> None:
        self._join(block)
        self.taken_bytes -= block.nbytes

    def lend(self, nbytes: int) -> Block | None:
        if (block := self._cut(nbytes)) is None:
            most_bytes = min(self._slab_bytes, int(self.pinned_bytes * _LENDING_GROWTH), self._unpinned_bytes)
            if nbytes > self._unpinned_bytes or not self._add_slab(max(most_bytes // nbytes, 1) * nbytes):
                return None
            block = self._cut(nbytes)
            assert block is not None
            self._made_to_size.add(block.slab)
        self.lent_bytes += nbytes
        self._lent[block.slab] += 1
        return block

    def take_back(self, block: Block) -> None:
        self._join(block)
        self.lent_bytes -= block.nbytes
        self._lent[block.slab] -= 1
        if not self._lent[block.slab]:
            del self._lent[block.slab]

    def _cut(self, nbytes: int) -> Block | None:
        # In the first group only some slabs have room, and in the others all do.
        for group in self._by_room[nbytes.bit_length() :]:
            for slab in group:
                if (offset := self._extents[slab].take(nbytes)) is not None:
                    del group[slab]
                    self._file(slab)
                    self._peaks[-1] = max(self._peaks[-1], self.taken_bytes + self.lent_bytes + nbytes)
                    return Block(slab, offset, nbytes)
        return None

    def _join(self, block: Block) -> None:
        extents = self._extents[block.slab]
        del self._by_room[extents.largest_bytes.bit_length()][block.slab]
        extents.give_back(block.offset, block.nbytes)
        self._file(block.slab)

    def _file(self, slab: torch.UntypedStorage) -> None:
        self._by_room[self._extents[slab].largest_bytes.bit_length()][slab] = None

    def release_unused(self, last_copies: list[Event]) -> None:
        """Call it once a step. A slab stays pinned until `last_copies`, which follow all others, end."""
        peak_bytes = max(self._peaks)
        spare_bytes = self.pinned_bytes - peak_bytes - (peak_bytes - self.lent_bytes) // 8 - self._slab_bytes
        self._peaks.append(self.taken_bytes + self.lent_bytes)
        slabs = self._remove_unused(spare_bytes)
        if slabs:
            self._retired.append((last_copies, slabs))
            self._has_shrunk = True
        while self._retired and self._have_ended(self._retired[0][0]):
            self._unpin(self._retired.pop(0)[1])

    def unpin_unused(self) -> None:
        """No copy may still be using a slab."""
        closed = [slab for slab in self._extents if self._pool is None and slab not in self._lent]
        self._unpin([*map(self._remove, closed), *self._remove_unused(self.pinned_bytes)])

    def _remove_unused(self, most_bytes: int) -> list[torch.UntypedStorage]:
        slabs = []
        for slab, extents in list(self._extents.items()):
            if extents.largest_bytes == slab.nbytes() <= most_bytes:
                most_bytes -= slab.nbytes()
                slabs.append(self._remove(slab))
        return slabs

    def _remove(self, slab: torch.UntypedStorage) -> torch.UntypedStorage:
        del self._by_room[self._extents.pop(slab).largest_bytes.bit_length()][slab]
        self.pinned_bytes -= slab.nbytes()
        return slab

    def _have_ended(self, copies: list[Event]) -> bool:
        return all(event.query() for event in copies)

    def _unpin(self, slabs: list[torch.UntypedStorage]) -> None:
        for slab in slabs:
            self._device.unpin(slab)
            del _slabs[id(slab)]

    @property
    def _unpinned_bytes(self) -> int:
        return 0 if self.failure else self.limit_bytes + self._aside_bytes - self.pinned_bytes

    def grow(self) -> bool:
        """Add a slab. When the system refuses, the limit becomes what is pinned already."""
        wanted_bytes = min(self._unpinned_bytes, self.limit_bytes, self._slab_bytes)
        return self._add_slab(power_of_two_within(max(wanted_bytes, 0)))

    def _add_slab(self, nbytes: int) -> bool:
        if not nbytes:
            return False
        try:
            slab = self._borrow(nbytes)
        except OffloadError as error:
            self.failure, self.limit_bytes = (
                str(error),
                min(self.pinned_bytes - self.lent_bytes, self.limit_bytes),
            )
            return False
        self._extents[slab] = Extents(nbytes)
        self._file(slab)
        self.pinned_bytes += nbytes
        if self._has_shrunk:
            # With a long batch every so often, each of them would wait for its memory to be pinned again.
            steps = min((self._peaks.maxlen or 0) * _GROWTH, _MOST_REMEMBERED_STEPS)
            self._peaks, self._has_shrunk = collections.deque(self._peaks, maxlen=steps), False
        return True

    def set_aside(self, nbytes: int) -> None:
        self.limit_bytes -= nbytes
        self._cap_bytes -= nbytes
        self._aside_bytes += nbytes

    def retry(self) -> bool:
        """After a refusal, ask for that slab again. Returns whether the arena has just recovered."""
        if self.failure is None:
            return False
        self.failure, self.limit_bytes = None, self._cap_bytes
        self.grow()
        return self.failure is None

    def close(self) -> None:
        """No copy may still be using a block. A slab stays until all that is lent of it is back."""
        pool, self._pool = self._pool, None
        slabs = [self._remove(slab) for slab in list(self._extents) if slab not in self._lent]
        slabs += (slab for _, retired in self._retired for slab in retired)
        self._retired = []
        self.limit_bytes = self.taken_bytes = self._aside_bytes = 0
        if pool is None:
            return
        with _lock:
            # One that was cut to the size of a weight would hardly serve another arena.
            pool.idle += (slab for slab in slabs if slab not in self._made_to_size)
            slabs = [slab for slab in slabs if slab in self._made_to_size]
            pool.arenas -= 1
            if not pool.arenas:
                _pools.pop(self._device, None)
                slabs, pool.idle = slabs + pool.idle, []
        self._unpin(slabs)

    def _borrow(self, nbytes: int) -> torch.UntypedStorage:
        with _lock:
            if self._pool is None:
                self._pool = _pools.setdefault(self._device, _Pool())
                self._pool.arenas += 1
            for index, slab in enumerate(self._pool.idle):
                if slab.nbytes() == nbytes:
                    return self._pool.idle.pop(index)
        started_at = time.perf_counter()
        slab = self._device.pin(nbytes)
        if nbytes >= _LEAST_TIMED_BYTES:
            self._rate.add(nbytes, time.perf_counter() - started_at)
        _slabs[id(slab)] = slab
        return slab


def _start_afresh_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _pools.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh_in_child)
