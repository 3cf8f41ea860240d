"""The disk tier: space in a spill file that is made on first use and grows up to a cap."""

from __future__ import annotations

import contextlib
import os

from offload import service
from offload.directory import StrPath, default_directory
from offload.disk_queue import DiskQueue, Lane
from offload.errors import OffloadError
from offload.extents import PAGE, Extents
from offload.spill_file import SpillFile, check_disk

_LEAST_GROWTH_BYTES = 16 << 20
_MOST_GROWTH_BYTES = 1 << 30


class DiskTier:
    def __init__(self, nbytes: int, directory: StrPath | None, bandwidth: float | None) -> None:
        self._limit_bytes = self._cap_bytes = nbytes // PAGE * PAGE
        self._directory = None if directory is None else os.path.abspath(directory)
        self._bandwidth = bandwidth
        self._extents = Extents(self._limit_bytes)
        self._file_bytes = 0
        #: The size that the file last had to reach, whether or not it could.
        self._needed_bytes = 0
        self._failure: str | None = None
        self._file: SpillFile | None = None
        self._lease: service.Lease | None = None
        self._queue: DiskQueue | None = None
        self._reads, self._writes = Lane(), Lane()

    @property
    def queue(self) -> DiskQueue:
        assert self._queue is not None, "a request needs space, and `take` opens the queue"
        return self._queue

    @property
    def failure(self) -> str | None:
        return (self._queue and self._queue.failure) or self._failure

    @property
    def capacity_bytes(self) -> int:
        """Zero after an I/O error: what is there can still be read, but nothing more is entrusted to it."""
        return 0 if self._queue is not None and self._queue.failure else self._limit_bytes

    @property
    def bytes_per_second(self) -> float:
        measured = 1 / max(self._reads.wall.seconds_per_byte, self._writes.wall.seconds_per_byte)
        return measured if self._bandwidth is None else min(measured, self._bandwidth)

    @property
    def busy_seconds_per_byte(self) -> float:
        return self._reads.busy.seconds_per_byte + self._writes.busy.seconds_per_byte

    @property
    def copy_seconds_per_byte(self) -> float:
        """The most that a round trip can spend copying, which is as much work one way as the other.

        The rest of the slower direction is waiting. First writes to fresh blocks wait long, and a plan that
        counted that as work would leave the disk alone, and never learn better.
        """
        return 2 * min(self._reads.wall.seconds_per_byte, self._writes.wall.seconds_per_byte)

    @property
    def written_bytes(self) -> int:
        return self._writes.moved_bytes

    def gathering(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._queue is None else self._queue.gathering()

    def has_room(self, span: int) -> bool:
        return self.capacity_bytes > 0 and self._extents.largest_bytes >= span

    def take(self, span: int) -> int:
        """The offset of `span` free bytes, a whole number of pages."""
        offset = self._extents.take(span) if self.capacity_bytes else None
        if offset is None:
            raise OffloadError(
                self.failure
                or f"no room for {span} bytes in a spill file of {self._limit_bytes}: raise disk_bytes"
            )
        if offset + span > self._file_bytes:
            self._needed_bytes = offset + span
            try:
                self._grow_to(offset + span)
            except (OSError, RuntimeError) as error:
                # A full disk lowers the cap: the space that the file already has is still good.
                self._extents.give_back(offset, span)
                self._extents.truncate(self._file_bytes)
                self._limit_bytes = self._file_bytes
                self._failure = (
                    f"could not extend the spill file in {self._directory} to {offset + span} bytes: {error}"
                )
                raise OffloadError(self._failure) from None
        return offset

    def give_back(self, offset: int, span: int) -> None:
        self._extents.give_back(offset, span)

    @property
    def unused_bytes(self) -> int:
        return max(self._limit_bytes - self._file_bytes, 0)

    def set_aside(self, nbytes: int) -> None:
        self._limit_bytes -= nbytes
        self._cap_bytes -= nbytes
        self._extents.truncate(self._limit_bytes)

    def retry(self) -> None:
        """After a failure, take the whole cap into use again if the disk now does what it was asked to."""
        if self.failure is None:
            return
        try:
            check_disk(self._directory or default_directory(), self._file_bytes, self._needed_bytes)
        except OSError:
            return
        lowered_bytes, self._limit_bytes = self._limit_bytes, self._cap_bytes
        if lowered_bytes < self._cap_bytes:
            self._extents.give_back(lowered_bytes, self._cap_bytes - lowered_bytes)
        self._failure = None
        if self._queue is not None:
            self._queue.failure = None

    def close(self) -> None:
        self._limit_bytes = 0
        if self._queue is not None:
            self._queue.close()
        if self._lease is not None:
            self._lease.close()

    def _grow_to(self, needed_bytes: int) -> None:
        file = self._file or self._open()
        step = min(max(self._file_bytes // 2 // PAGE * PAGE, _LEAST_GROWTH_BYTES), _MOST_GROWTH_BYTES)
        size = min(max(needed_bytes, self._file_bytes + step), self._limit_bytes)
        try:
            file.preallocate(self._file_bytes, size - self._file_bytes)
        except OSError:
            size = needed_bytes
            file.preallocate(self._file_bytes, size - self._file_bytes)
        self._file_bytes = size

    def _open(self) -> SpillFile:
        self._directory = self._directory or str(default_directory())
        self._lease = self._lease or service.acquire()
        file = SpillFile(self._directory)
        self._queue, self._file = DiskQueue(file, self._lease.loop, self._bandwidth), file
        self._reads, self._writes = self._queue.reads, self._queue.writes
        return file
