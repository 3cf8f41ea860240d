"""The host tier: chunks in pinned memory, of which the oldest overflow to disk ahead of need.

    dirty ──write──► writing ──► clean (in both places) ──block needed──► on disk only
      ▲                 │
      └─────failed──────┘

Only the outbound stream ever writes to these blocks. A block can therefore be reused with no host wait,
by holding that stream back until the block's last reader has finished.
"""

from __future__ import annotations

from dataclasses import dataclass

from offload.device import Event
from offload.disk_tier import DiskTier
from offload.errors import OffloadError
from offload.extents import whole_pages
from offload.link import Link
from offload.pinned import Arena, Block
from offload.request import Request


@dataclass(eq=False, slots=True)
class Chunk:
    """The bytes of a storage from `start` on."""

    start: int
    nbytes: int
    block: Block | None
    #: The copy into the block, and the latest copy out of it.
    filled: Event
    last_read: Event | None = None
    write: Request | None = None
    discarded: bool = False

    @property
    def span(self) -> int:
        return whole_pages(self.nbytes)


class HostTier:
    def __init__(self, arena: Arena, disk: DiskTier, outbound: Link, chunk_bytes: int) -> None:
        self.overflows = False
        self._arena = arena
        self._disk = disk
        self._outbound = outbound
        self._chunk_bytes = chunk_bytes
        # Dictionaries as ordered sets, oldest first.
        self._dirty: dict[Chunk, None] = {}
        self._writing: dict[Chunk, None] = {}
        self._clean: dict[Chunk, None] = {}
        self._dirty_bytes = 0

    @property
    def spare_bytes(self) -> int:
        """What is free, or will be without another write."""
        return self._arena.limit_bytes - self._dirty_bytes

    def has_room(self, nbytes: int) -> bool:
        lacking = whole_pages(nbytes) - self.spare_bytes
        if not self._arena.limit_bytes or lacking <= 0:
            return self._arena.limit_bytes > 0
        # Chunks leave whole, so up to one more may have to go.
        return self.overflows and self._disk.has_room(lacking + self._chunk_bytes)

    def take_block(self, nbytes: int) -> Block:
        """A block for up to `nbytes` of a new chunk. Blocks only if the pool is full of unwritten chunks."""
        span = min(whole_pages(nbytes), self._chunk_bytes)
        while True:
            # Evicting beats splitting: it is free, and fragments would get smaller for ever.
            block = self._arena.take(span) if self._clean else self._arena.take_up_to(span)
            if block is not None:
                return block
            if self._clean:
                self._free_block(next(iter(self._clean)))
            elif self._writing:
                self._wait_for_write(next(iter(self._writing)))
                self.collect_writes()
            elif self._dirty and self._can_write(oldest := next(iter(self._dirty))):
                self._wait_until_filled(oldest)
                self._start_write(oldest)
                self.write_ahead()
            else:
                raise OffloadError(
                    self._arena.failure
                    or self._disk.failure
                    or f"no room for {nbytes} more bytes in any tier: raise host_bytes or disk_bytes"
                )

    def add(self, chunk: Chunk) -> None:
        self._dirty[chunk] = None
        self._dirty_bytes += chunk.span

    def discard(self, chunk: Chunk) -> None:
        """Free the chunk's space. No disk read of it may be pending."""
        chunk.discarded = True
        if chunk in self._writing:
            assert chunk.write is not None
            self._disk.queue.cancel(chunk.write)  # `collect_writes` does the rest.
            return
        self._take_off_dirty(chunk)
        self._free_block(chunk)
        self._free_disk_space(chunk)

    def write_ahead(self) -> None:
        """Keep a quarter of the pool spare, so that the next offloads find blocks without waiting."""
        while self._dirty and self.spare_bytes < self._arena.limit_bytes // 4:
            oldest = next(iter(self._dirty))
            if not self._can_write(oldest) or not self._is_filled(oldest):
                return
            self._start_write(oldest)

    def collect_writes(self) -> None:
        for chunk in [chunk for chunk in self._writing if self._is_write_over(chunk)]:
            assert chunk.write is not None
            del self._writing[chunk]
            if chunk.discarded:
                self.discard(chunk)
            elif chunk.write.error is None:
                self._clean[chunk] = None
            else:
                self._free_disk_space(chunk)
                self.add(chunk)

    def close(self) -> None:
        """Let go of every block, so that a parcel that outlives the store keeps no slab mapped."""
        for chunks in (self._dirty, self._writing, self._clean):
            for chunk in chunks:
                chunk.block = None
            chunks.clear()

    def _can_write(self, chunk: Chunk) -> bool:
        return self.overflows and self._disk.has_room(chunk.span)

    def _start_write(self, chunk: Chunk) -> None:
        assert chunk.block is not None
        try:
            offset = self._disk.take(chunk.span)
        except OffloadError:
            return  # The disk now reports no room, and the chunk stays where it is.
        block = chunk.block
        chunk.write = Request(
            is_read=False, offset=offset, address=block.address, nbytes=chunk.nbytes, memory=block.slab
        )
        self._disk.queue.submit(chunk.write)
        self._take_off_dirty(chunk)
        self._writing[chunk] = None

    def _take_off_dirty(self, chunk: Chunk) -> None:
        if chunk in self._dirty:
            del self._dirty[chunk]
            self._dirty_bytes -= chunk.span

    def _free_block(self, chunk: Chunk) -> None:
        self._clean.pop(chunk, None)
        if chunk.block is not None:
            self._order_reuse_after_last_read(chunk)
            block, chunk.block = chunk.block, None
            self._arena.give_back(block)

    def _free_disk_space(self, chunk: Chunk) -> None:
        write, chunk.write = chunk.write, None
        if write is not None:
            self._disk.give_back(write.offset, write.span)

    def _is_filled(self, chunk: Chunk) -> bool:
        # The disk is on no stream: only the host can keep it from reading a block that is still filling.
        return chunk.filled.query()

    def _wait_until_filled(self, chunk: Chunk) -> None:
        chunk.filled.synchronize()

    def _is_write_over(self, chunk: Chunk) -> bool:
        # Until then the disk reads the block, and would take a new chunk's bytes for the old one's.
        return chunk.write is not None and chunk.write.finished

    def _wait_for_write(self, chunk: Chunk) -> None:
        assert chunk.write is not None
        self._disk.queue.wait(chunk.write)

    def _order_reuse_after_last_read(self, chunk: Chunk) -> None:
        # A reload may still be copying out of this block on the inbound stream.
        if chunk.last_read is not None:
            self._outbound.stream.wait_on(chunk.last_read)
