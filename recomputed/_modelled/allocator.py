"""The books of a caching allocator with fixed segments, after the rules that torch documents for CUDA's."""

from __future__ import annotations

import bisect
import collections
import operator
from collections.abc import Callable
from dataclasses import dataclass

import torch

MiB = 1 << 20
_ORDER = operator.attrgetter("nbytes", "address")


@dataclass(eq=False)
class Block:
    pool: tuple[object, bool]
    address: tuple[int, int]
    nbytes: int
    is_free: bool = True
    #: Its neighbours in the segment.
    before: Block | None = None
    after: Block | None = None

    @property
    def is_segment(self) -> bool:
        return self.before is None and self.after is None


def _rounded(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit


class CachingAllocator:
    def __init__(self, on_growth: Callable[[int], None], on_release: Callable[[int], None]) -> None:
        """The callbacks get the bytes that are taken from the driver, and those that are given back."""
        self._on_growth, self._on_release = on_growth, on_release
        self.allocated_bytes = self.reserved_bytes = self.flushes = 0
        self.reset_peaks()
        #: For each stream a pool of small blocks and one of large ones, smallest first.
        self._free: dict[tuple[object, bool], list[Block]] = collections.defaultdict(list)
        #: The size of each segment that there has been, by its number.
        self.segment_bytes: list[int] = []

    def reset_peaks(self) -> None:
        self.peak_allocated_bytes, self.peak_reserved_bytes = self.allocated_bytes, self.reserved_bytes

    @property
    def stranded_bytes(self) -> int:
        """Free, in segments that cannot be given back."""
        return sum(block.nbytes for pool in self._free.values() for block in pool if not block.is_segment)

    def allocate(self, nbytes: int, stream: object, limit_bytes: int) -> Block:
        nbytes = _rounded(nbytes, 512)
        is_small = nbytes <= MiB
        pool = self._free[stream, is_small]
        at = bisect.bisect_left(pool, nbytes, key=operator.attrgetter("nbytes"))
        block = pool.pop(at) if at < len(pool) else self._grow(nbytes, (stream, is_small), limit_bytes)
        rest = block.nbytes - nbytes
        if rest > (0 if is_small else MiB):
            segment, offset = block.address
            other = Block(block.pool, (segment, offset + nbytes), rest, before=block, after=block.after)
            if block.after is not None:
                block.after.before = other
            block.after, block.nbytes = other, nbytes
            bisect.insort(pool, other, key=_ORDER)
        block.is_free = False
        self.allocated_bytes += block.nbytes
        self.peak_allocated_bytes = max(self.peak_allocated_bytes, self.allocated_bytes)
        return block

    def _grow(self, nbytes: int, pool: tuple[object, bool], limit_bytes: int) -> Block:
        size = 2 * MiB if nbytes <= MiB else 20 * MiB if nbytes < 10 * MiB else _rounded(nbytes, 2 * MiB)
        if self.reserved_bytes + size > limit_bytes:
            self.flushes += 1
            self.empty_cache()
        if self.reserved_bytes + size > limit_bytes:
            raise torch.OutOfMemoryError(f"modelled device out of memory: tried to allocate {size} bytes")
        self._on_growth(size)
        self.reserved_bytes += size
        self.peak_reserved_bytes = max(self.peak_reserved_bytes, self.reserved_bytes)
        self.segment_bytes.append(size)
        return Block(pool, (len(self.segment_bytes) - 1, 0), size)

    def free(self, block: Block) -> None:
        self.allocated_bytes -= block.nbytes
        pool, block.is_free = self._free[block.pool], True
        for first, second in ((block, block.after), (block.before, block)):
            if first is not None and second is not None and first.is_free and second.is_free:
                pool.remove(second if first is block else first)
                first.nbytes, first.after = first.nbytes + second.nbytes, second.after
                if second.after is not None:
                    second.after.before = first
                block = first
        bisect.insort(pool, block, key=_ORDER)

    def empty_cache(self) -> None:
        nbytes = 0
        for pool in self._free.values():
            nbytes += sum(block.nbytes for block in pool if block.is_segment)
            pool[:] = [block for block in pool if not block.is_segment]
        self.reserved_bytes -= nbytes
        self._on_release(nbytes)
