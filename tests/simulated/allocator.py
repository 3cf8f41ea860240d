"""Device memory: blocks that are modelled beside the real storages, and a pool for each stream.

The code under test counts references to storages, so a block knows its storage only weakly. A real
allocator splits and merges blocks, so any new block may lie where any freed one of its stream did: it
inherits the accesses of them all. Copies that are still queued see the reuse in their bytes too.
"""

from __future__ import annotations

import ctypes
import weakref
from collections import defaultdict, deque
from typing import TYPE_CHECKING

import torch

from tests.simulated.checker import Access, History
from tests.simulated.timeline import SimulatedStream

if TYPE_CHECKING:
    from tests.simulated.pinned_memory import Slab

POISON = 0xFF  # NaN in every floating-point type.


class Block:
    def __init__(
        self, storage: weakref.ref[torch.UntypedStorage], nbytes: int, home: SimulatedStream
    ) -> None:
        self.storage = storage
        self.nbytes = nbytes
        self.home = home
        self.history = History()
        self.queued_copies = 0
        #: The bytes, for queued copies that outlive the storage. That is legal until the block is reused.
        self.remains: bytearray | None = None
        #: The block that took this one's place while copies were queued.
        self.heir: Block | None = None
        #: Set if it is no device memory at all, but pinned memory that kernels reach in place.
        self.slab: Slab | None = None

    def preserve(self, storage: torch.UntypedStorage) -> None:
        self.remains = bytearray(ctypes.string_at(storage.data_ptr(), storage.nbytes()))

    def load(self, offset: int, nbytes: int) -> bytes:
        storage = self.storage()
        if storage is not None and offset + nbytes <= storage.nbytes():
            return ctypes.string_at(storage.data_ptr() + offset, nbytes)
        if storage is None and self.heir is None and self.remains is not None:
            return bytes(self.remains[offset : offset + nbytes])
        return bytes([POISON]) * nbytes

    def store(self, offset: int, data: bytes) -> None:
        if self.remains is not None:
            self.remains[offset : offset + len(data)] = data
        storage = self.storage()
        if storage is not None and offset < storage.nbytes():
            ctypes.memmove(storage.data_ptr() + offset, data, min(len(data), storage.nbytes() - offset))
        elif self.heir is not None:
            self.heir.store(0, data)

    def copy_has_run(self) -> None:
        self.queued_copies -= 1
        if not self.queued_copies:
            self.remains = None


class _Pool:
    def __init__(self) -> None:
        self.history = History()
        self.still_copying: list[Block] = []
        self.used_bytes = self.peak_bytes = 0


class Allocator:
    def __init__(self) -> None:
        self.peak_bytes = 0
        self._used_bytes = 0
        self._blocks: dict[int, Block] = {}
        self._freed: deque[Block] = deque()
        self.pools: dict[SimulatedStream, _Pool] = defaultdict(_Pool)

    @property
    def used_bytes(self) -> int:
        self._collect()
        return self._used_bytes

    def find(self, storage: torch.UntypedStorage) -> Block | None:
        return self._blocks.get(id(storage))

    def adopt(self, storage: torch.UntypedStorage, home: SimulatedStream, slab: Slab | None = None) -> Block:
        """A block with no past, for a storage that was made elsewhere."""
        key = id(storage)
        # The callback can run at any point, so it only leaves a note.
        alive = weakref.ref(storage, lambda _: self._freed.append(self._blocks.pop(key)))
        block = self._blocks[key] = Block(alive, 0, home)
        block.slab = slab
        self.resize(block, 0 if slab else storage.nbytes())
        return block

    def allocate(self, storage: torch.UntypedStorage, stream: SimulatedStream) -> Block:
        block = self.adopt(storage, stream)
        if block.nbytes:
            pool = self.pools[stream]
            block.history.accesses.update(pool.history.accesses)
            while pool.still_copying:
                pool.still_copying.pop().heir = block
        return block

    def swap(self, one: torch.UntypedStorage, other: torch.UntypedStorage) -> None:
        first, second = self._blocks[id(one)], self._blocks[id(other)]
        self._blocks[id(one)], self._blocks[id(other)] = second, first
        first.storage, second.storage = second.storage, first.storage

    def resize(self, block: Block, nbytes: int) -> None:
        self._collect()
        self._used_bytes += nbytes - block.nbytes
        pool = self.pools[block.home]
        pool.used_bytes += nbytes - block.nbytes
        pool.peak_bytes = max(pool.peak_bytes, pool.used_bytes)
        block.nbytes = nbytes
        self.peak_bytes = max(self.peak_bytes, self._used_bytes)

    def _collect(self) -> None:
        while self._freed:
            block = self._freed.popleft()
            self._used_bytes -= block.nbytes
            if not block.nbytes:
                continue
            pool = self.pools[block.home]
            pool.used_bytes -= block.nbytes
            if block.queued_copies:
                pool.still_copying.append(block)
            for access, (tick, what) in block.history.accesses.items():
                key = Access(access.stream, access.writes)
                if tick > pool.history.accesses.get(key, (0, ""))[0]:
                    pool.history.accesses[key] = tick, what.removesuffix(_FREED) + _FREED


_FREED = " (of a block since freed)"
