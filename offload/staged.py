"""An accelerator's route: through pinned memory, on a copy stream for each direction.

    compute     produce ─►│                          allocate ─►│                  │ use, or free
    outbound              │ copy to pinned ─►│                  │                  │
    inbound                                  └─────────────────►│ copy to device ─►│

The allocator reuses a freed block at once for the stream that it came from, and knows nothing of the copy
streams. So a storage is held until its copy has ended, or until the streams that could reuse it wait for it.
"""

from __future__ import annotations

import asyncio
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from offload.device import Accelerator, Event, Stream
from offload.disk_tier import DiskTier
from offload.errors import OffloadError
from offload.extents import PAGE
from offload.host_tier import Chunk, HostTier
from offload.link import Link
from offload.pinned import Arena, Block, power_of_two_within
from offload.read_back import Job, ReadBack
from offload.transfer import Parcel, Transfer

_CHUNK_BYTES = 16 << 20
_STAGING_BYTES = 128 << 20
# The disk is reached only through pinned memory, so a store that is given next to none takes this much.
_DISK_ONLY_HOST_BYTES = 16 << 20
_POLL_SECONDS = 0.0005


class StagedTransfer(Transfer):
    def __init__(self, route: StagedRoute, storage: torch.UntypedStorage, *, is_reload: bool) -> None:
        super().__init__(storage, is_reload=is_reload)
        self.job = Job()
        self._route = route
        self._home = route.device.current_stream()
        self._finished_at: float | None = None

    @property
    def started_at(self) -> float | None:
        return self.job.started_at

    @property
    def finished_at(self) -> float | None:
        return self._finished_at

    @property
    def _error(self) -> str | None:
        return self.job.error

    def has_ended(self) -> bool:
        if self._finished_at is None and self.job.is_issued and self._are_copies_over():
            self._finished_at = time.perf_counter()
        return self._finished_at is not None

    def _poll(self) -> bool:
        if not self._route.lock.acquire(blocking=False):
            return self._finished_at is not None
        try:
            self._route.advance()
            if not self.has_ended():
                return False
            self._route.let_go(self)
            return True
        finally:
            self._route.lock.release()

    def _order_before(self, streams: Iterable[Stream]) -> None:
        with self._route.lock:
            self._finish_issuing()
            self._hand_over(streams)

    def _abandon(self, streams: Iterable[Stream]) -> None:
        with self._route.lock:
            self._route.read_back.stop(self.job, "the transfer was cancelled")
            self._hand_over(streams)

    def _block(self) -> None:
        with self._route.lock:
            self._finish_issuing()
        self._wait_on_host()
        self._finished_at = self._finished_at or time.perf_counter()
        with self._route.lock:
            self._route.let_go(self)

    async def _progress(self) -> None:
        # Events have no callbacks, and the next stage must be issued from a caller's thread anyway.
        await asyncio.sleep(_POLL_SECONDS)

    def _hand_over(self, streams: Iterable[Stream]) -> None:
        if self.job.event is not None and self._finished_at is None:
            users = set(streams) or {self._route.device.current_stream()}
            self._make_users_wait(users, self.job.event)
            if self._home not in users:
                self._make_home_stream_wait(self.job.event)
        self._route.let_go(self)

    def _finish_issuing(self) -> None:
        # An event covers only the copies issued before it, and some chunks may still be on disk.
        if not self.job.is_issued:
            self._route.read_back.finish_issuing(self.job)

    def _make_users_wait(self, streams: Iterable[Stream], event: Event) -> None:
        # They would read a buffer that is still filling, or overwrite one that is still being copied.
        for stream in streams:
            stream.wait_on(event)

    def _make_home_stream_wait(self, event: Event) -> None:
        # Whoever drops the storage, its block goes back to this stream's pool.
        self._home.wait_on(event)

    def _are_copies_over(self) -> bool:
        return self.job.event is None or self.job.event.query()

    def _wait_on_host(self) -> None:
        if self.job.event is not None and self._finished_at is None:
            self.job.event.synchronize()


@dataclass(eq=False, slots=True)
class _Place:
    chunks: list[Chunk] = field(default_factory=list)
    reloads_from_disk: list[Job] = field(default_factory=list)


class StagedRoute:
    busy_seconds_per_byte = 0.0

    def __init__(self, device: Accelerator, host_bytes: int, disk: DiskTier) -> None:
        self._is_disk_only = disk.capacity_bytes > 0 and host_bytes < 8 * PAGE
        if self._is_disk_only:
            host_bytes = _DISK_ONLY_HOST_BYTES
        staging_bytes = (
            min(power_of_two_within(host_bytes // 4), _STAGING_BYTES) if disk.capacity_bytes else 0
        )
        chunk_bytes = min(staging_bytes // 2, disk.capacity_bytes // 8 // PAGE * PAGE) or PAGE
        self.device = device
        # Reentrant, because a caller's finalizer may cancel a transfer from inside a call.
        self.lock = threading.RLock()
        self._disk = disk
        self.outbound, self.inbound = Link(device), Link(device)
        self._arena = Arena(device, host_bytes - staging_bytes)
        self._staging = Arena(device, staging_bytes, slab_bytes=staging_bytes)
        self._host = HostTier(
            self._arena,
            disk,
            self.outbound,
            min(chunk_bytes, _CHUNK_BYTES) if staging_bytes else _CHUNK_BYTES,
        )
        self._host.overflows = staging_bytes > 0
        self.read_back = ReadBack(self._staging, disk, self.inbound)
        self._is_closed = False
        self._returns: deque[_Place] = deque()
        self._offloads: dict[StagedTransfer, None] = {}
        self._reloads: dict[StagedTransfer, None] = {}

    @property
    def capacity_bytes(self) -> int:
        if not self._arena.limit_bytes:
            return 0
        return self._arena.limit_bytes + (self._disk.capacity_bytes if self._host.overflows else 0)

    @property
    def bytes_per_second(self) -> float:
        with self.lock:
            link = 1 / max(self.outbound.seconds_per_byte(), self.inbound.seconds_per_byte())
        uses_disk = self._is_disk_only or self._disk.written_bytes > 0
        return min(link, self._disk.bytes_per_second) if uses_disk else link

    @property
    def pinned_bytes(self) -> int:
        return self._arena.pinned_bytes + self._staging.pinned_bytes

    @property
    def failure(self) -> str | None:
        return self._arena.failure or self._staging.failure or self._disk.failure

    @property
    def is_inside_call(self) -> bool:
        return bool(self.lock._is_owned())  # type: ignore[attr-defined]

    def has_room(self, nbytes: int) -> bool:
        with self.lock:
            self.advance()
            return self._host.has_room(nbytes)

    def start_offload(self, storage: torch.UntypedStorage, after: Sequence[Event]) -> Parcel:
        nbytes = storage.nbytes()
        with self.lock:
            # Nothing may go to disk unless the buffers to bring it back are certain.
            if self._host.overflows and not self._staging.pinned_bytes:
                self._host.overflows = self._staging.grow()
            if not self.has_room(nbytes):
                raise OffloadError(
                    self.failure
                    or f"no room for {nbytes} more bytes in a store of {self.capacity_bytes}: "
                    "raise host_bytes or disk_bytes"
                )
            transfer, place = StagedTransfer(self, storage, is_reload=False), _Place()
            parcel = Parcel(nbytes, transfer, place, self._returns)
            self._keep_until_ended(self._offloads, transfer)
            try:
                self._order_after_current_stream()
                self._order_after_producers(after)
                self._copy_out(storage, place, transfer.job)
            except BaseException:
                self._undo(transfer, self.outbound)
                parcel.release()
                raise
            self._host.write_ahead()
            return parcel

    def start_reload(self, parcel: Parcel, priority: float) -> Transfer:
        with self.lock:
            place: _Place = parcel._place_in(self._returns)
            target = self.device.allocate(parcel.nbytes)
            transfer = StagedTransfer(self, target, is_reload=True)
            job = transfer.job
            self._keep_until_ended(self._reloads, transfer)
            try:
                self._order_after_last_owner()
                self._copy_in(target, place, job)
                if job.unread:
                    job.target, job.priority = target, priority
                    place.reloads_from_disk = [*(j for j in place.reloads_from_disk if not j.is_issued), job]
                    self.read_back.add(job)
                self.advance()
            except BaseException:
                self._undo(transfer, self.inbound)
                raise
            return transfer

    def advance(self) -> None:
        """Take note of what has ended, and start what that allows. Never blocks."""
        if self._is_closed:
            return
        self.read_back.advance()
        for _ in range(len(self._returns)):
            place = self._returns.popleft()
            if self._is_being_read_back(place):
                self._returns.append(place)
            else:
                for chunk in place.chunks:
                    self._host.discard(chunk)
        self._host.collect_writes()
        self._host.write_ahead()
        for transfers in (self._offloads, self._reloads):
            while transfers and (oldest := next(iter(transfers))).has_ended():
                transfers.pop(oldest, None)

    def let_go(self, transfer: StagedTransfer) -> None:
        self._offloads.pop(transfer, None)
        self._reloads.pop(transfer, None)

    @property
    def unused_bytes(self) -> int:
        # The disk is reached only through the arena.
        kept_bytes = max(self._arena.taken_bytes, _DISK_ONLY_HOST_BYTES * self._host.overflows)
        return max(self._arena.limit_bytes - kept_bytes, 0)

    def set_aside(self, nbytes: int) -> None:
        with self.lock:
            self._arena.set_aside(nbytes)

    @property
    def lent_bytes(self) -> int:
        return self._arena.lent_bytes

    def lend(self, nbytes: int) -> Block:
        """One block, out of what has been set aside. It stays pinned until it is back, even after `close`."""
        with self.lock:
            self.advance()
            if (block := self._arena.lend(nbytes)) is None:
                # The slabs may have been cut for other sizes.
                self._wait_for_all_copies()
                self._arena.unpin_unused()
                block = self._arena.lend(nbytes)
            if block is None:
                raise OffloadError(self._arena.failure or "the budget's host is used up")
            return block

    def take_back(self, blocks: list[Block]) -> None:
        """The outbound stream has to be ordered after their last use."""
        for block in blocks:
            self._arena.take_back(block)
        if self._is_closed:
            self._wait_for_all_copies()
            self._arena.unpin_unused()

    def release_unused_memory(self) -> None:
        with self.lock:
            self.advance()
            copies = (link.last_copy for link in (self.outbound, self.inbound))
            self._arena.release_unused([event for event in copies if event is not None])

    def seconds_to_prepare(self, nbytes: int) -> float:
        return self._arena.seconds_to_pin(nbytes)

    def retry(self) -> None:
        with self.lock:
            self._arena.retry()
            if self._staging.retry():
                self._host.overflows = True
            self._disk.retry()

    def close(self) -> None:
        with self.lock:
            self._is_closed = True
            self.read_back.close()
            self._disk.close()
            self._wait_for_all_copies()
            self._offloads.clear()
            self._reloads.clear()
            self._host.close()
            self._arena.close()
            self._staging.close()

    def _copy_out(self, source: torch.UntypedStorage, place: _Place, job: Job) -> None:
        job.started_at = time.perf_counter()
        start, total = 0, source.nbytes()
        while start < total:
            block = self._host.take_block(total - start)
            nbytes = min(block.nbytes, total - start)
            try:
                job.event = self.outbound.start_copy(block.slab, block.offset, source, start, nbytes)
            except BaseException:
                self._arena.give_back(block)
                raise
            place.chunks.append(Chunk(start, nbytes, block, filled=job.event))
            self._host.add(place.chunks[-1])
            start += nbytes

    def _copy_in(self, target: torch.UntypedStorage, place: _Place, job: Job) -> None:
        for chunk in place.chunks:
            if chunk.block is None:
                job.unread.append(chunk)
                continue
            job.started_at = job.started_at or time.perf_counter()
            self._order_after_offload(chunk)
            slab, offset, _ = chunk.block
            job.event = chunk.last_read = self.inbound.start_copy(
                target, chunk.start, slab, offset, chunk.nbytes
            )

    def _undo(self, transfer: StagedTransfer, link: Link) -> None:
        # The caller gets no transfer to wait for, yet some copies may be on the stream already.
        transfer.job.event = link.last_copy = link.stream.record()
        transfer.cancel()

    def _keep_until_ended(self, transfers: dict[StagedTransfer, None], transfer: StagedTransfer) -> None:
        # A transfer that is dropped unfinished would otherwise free its storage under the copy.
        transfers[transfer] = None

    def _order_after_current_stream(self) -> None:
        # The kernel that fills the source may not have run yet.
        self.outbound.stream.wait_on(self.device.current_stream().record())

    def _order_after_producers(self, events: Sequence[Event]) -> None:
        for event in events:
            self.outbound.stream.wait_on(event)

    def _order_after_last_owner(self) -> None:
        # The new buffer's block may have just been freed by a tensor whose kernels have not run yet.
        self.inbound.stream.wait_on(self.device.current_stream().record())

    def _order_after_offload(self, chunk: Chunk) -> None:
        self.inbound.stream.wait_on(chunk.filled)

    def _is_being_read_back(self, place: _Place) -> bool:
        # Its place in the file would be written again before the reload has read it.
        return not all(job.is_issued for job in place.reloads_from_disk)

    def _wait_for_all_copies(self) -> None:
        # The slabs are about to be unpinned, or lent to another store.
        for link in (self.outbound, self.inbound):
            if link.last_copy is not None:
                link.last_copy.synchronize()
