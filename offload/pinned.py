"""Pinned host memory. Pinning costs milliseconds, so it is done in slabs that are kept and cut up."""

from __future__ import annotations

import os
import threading
from typing import NamedTuple

import torch

from offload.device import Accelerator
from offload.errors import OffloadError
from offload.extents import PAGE, Extents

_SLAB_BYTES = 64 << 20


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
    """One store's part of the pool: at most `limit_bytes`, pinned as they are needed."""

    def __init__(self, device: Accelerator, limit_bytes: int, slab_bytes: int = _SLAB_BYTES) -> None:
        self.limit_bytes = self._cap_bytes = limit_bytes // PAGE * PAGE
        self.pinned_bytes = 0
        self.taken_bytes = 0
        self.failure: str | None = None
        self._device = device
        self._slab_bytes = slab_bytes
        self._pool: _Pool | None = None
        self._extents: dict[torch.UntypedStorage, Extents] = {}

    @property
    def free_bytes(self) -> int:
        return self.limit_bytes - self.taken_bytes

    def take(self, nbytes: int) -> Block | None:
        """A block of `nbytes`, a whole number of pages, if one is free or can be pinned."""
        while True:
            for slab, extents in self._extents.items():
                offset = extents.take(nbytes)
                if offset is not None:
                    self.taken_bytes += nbytes
                    return Block(slab, offset, nbytes)
            if not self.grow():
                return None

    def take_up_to(self, nbytes: int) -> Block | None:
        """Like `take`, but settles for the largest free range, so that fragments are never lost."""
        block = self.take(nbytes)
        if block is None and self.free_bytes:
            return self.take(max(extents.largest_bytes for extents in self._extents.values()))
        return block

    def give_back(self, block: Block) -> None:
        self._extents[block.slab].give_back(block.offset, block.nbytes)
        self.taken_bytes -= block.nbytes

    def grow(self) -> bool:
        """Add a slab. When the system refuses, the limit becomes what is pinned already."""
        nbytes = min(self._slab_bytes, power_of_two_within(self.limit_bytes - self.pinned_bytes))
        if not nbytes:
            return False
        try:
            slab = self._borrow(nbytes)
        except OffloadError as error:
            self.failure, self.limit_bytes = str(error), self.pinned_bytes
            return False
        self._extents[slab] = Extents(nbytes)
        self.pinned_bytes += nbytes
        return True

    def retry(self) -> bool:
        """After a refusal, ask for that slab again. Returns whether the arena has just recovered."""
        if self.failure is None:
            return False
        self.failure, self.limit_bytes = None, self._cap_bytes
        return self.grow()

    def close(self) -> None:
        """No copy may still be using a block."""
        pool, self._pool = self._pool, None
        slabs, self._extents = list(self._extents), {}
        self.limit_bytes = self.pinned_bytes = self.taken_bytes = 0
        if pool is None:
            return
        with _lock:
            pool.idle += slabs
            pool.arenas -= 1
            if pool.arenas:
                return
            _pools.pop(self._device, None)
            slabs, pool.idle = pool.idle, []
        for slab in slabs:
            self._device.unpin(slab)
            del _slabs[id(slab)]

    def _borrow(self, nbytes: int) -> torch.UntypedStorage:
        with _lock:
            if self._pool is None:
                self._pool = _pools.setdefault(self._device, _Pool())
                self._pool.arenas += 1
            for index, slab in enumerate(self._pool.idle):
                if slab.nbytes() == nbytes:
                    return self._pool.idle.pop(index)
        slab = self._device.pin(nbytes)
        _slabs[id(slab)] = slab
        return slab


def _start_afresh_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _pools.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh_in_child)
