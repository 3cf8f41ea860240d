"""The file behind the CPU's homes. It is cached and mapped, and holds the only copy of what is in it."""

from __future__ import annotations

import collections
import errno
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable

from offload import libc
from offload.directory import StrPath
from offload.extents import Extents
from offload.spill_file import memory_at

_SYNC_FILE_RANGE_WAIT_BEFORE = 1
# The system reads no more than about this much ahead for one request.
_READ_AHEAD_BYTES = 512 << 10


class HomeFile:
    """Every failure is an `OSError`."""

    def __init__(self, directory: StrPath) -> None:
        with tempfile.TemporaryFile(dir=directory, prefix="offload-") as file:
            self.fd = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.fd).atexit = False
        self.nbytes = 0
        self._directory = directory
        self._extents = Extents(sys.maxsize)
        self._vacated: collections.deque[tuple[int, int]] = collections.deque()
        self._is_reserved = True

    def take(self, span: int) -> int:
        """The offset of the lowest free range, which may lie past the file's end."""
        while self._vacated:
            self._extents.give_back(*self._vacated.popleft())
        offset = self._extents.take(span)
        assert offset is not None
        return offset

    def give_back(self, offset: int, span: int) -> None:
        """This can be called in a finalizer."""
        self._vacated.append((offset, span))

    def grow_to(self, nbytes: int) -> None:
        try:
            if not libc.fallocate(self.fd, self.nbytes, nbytes - self.nbytes):
                self._is_reserved = False
                if nbytes - self.nbytes > shutil.disk_usage(self._directory).free:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                os.ftruncate(self.fd, nbytes)
        except OSError:
            os.ftruncate(self.fd, self.nbytes)  # It keeps what it got, which a checkpoint needs.
            raise
        self.nbytes = nbytes

    def write(self, offset: int, address: int, nbytes: int) -> None:
        self._copy(os.pwritev, offset, address, nbytes)
        if not self._is_reserved:
            # NFS finds the disk full only now, and then drops the bytes. So far they are still in RAM too.
            os.fdatasync(self.fd)

    def read(self, offset: int, address: int, nbytes: int) -> None:
        self._copy(os.preadv, offset, address, nbytes)

    def read_ahead(self, offset: int, nbytes: int) -> None:
        for start in range(offset, offset + nbytes, _READ_AHEAD_BYTES):
            os.posix_fadvise(self.fd, start, _READ_AHEAD_BYTES, os.POSIX_FADV_WILLNEED)

    def check(self) -> None:
        """Raise if the system has failed to write any cached page, and so may have lost it."""
        # The first starts no write. gVisor lacks it, and tells of a failure only when it is made to flush.
        if not libc.call_if_supported("sync_file_range", self.fd, 0, 1, _SYNC_FILE_RANGE_WAIT_BEFORE):
            os.fdatasync(self.fd)

    def _copy(
        self, call: Callable[[int, list[memoryview], int], int], offset: int, address: int, nbytes: int
    ) -> None:
        memory, done = memory_at(address, nbytes), 0
        while done < nbytes:
            if not (moved := call(self.fd, [memory[done:]], offset + done)):
                raise OSError(errno.EIO, f"only {done} of {nbytes} bytes were transferred")
            done += moved
