"""The file behind the CPU's homes. It is cached and mapped, and holds the only copy of what is in it."""

from __future__ import annotations

import collections
import contextlib
import errno
import os
import shutil
import struct
import sys
import tempfile
import weakref
from collections.abc import Callable

from offload import libc
from offload.directory import StrPath
from offload.extents import Extents
from offload.spill_file import memory_at

if sys.platform != "win32":
    import fcntl

_SYNC_FILE_RANGE_WAIT_BEFORE = 1
_GET_FLAGS, _SET_FLAGS, _NO_COPY_ON_WRITE = 0x80086601, 0x40086602, 0x800000
# The system reads no more than about this much ahead for one request.
_READ_AHEAD_BYTES = 512 << 10


class HomeFile:
    """Every failure is an `OSError`."""

    def __init__(self, directory: StrPath) -> None:
        with tempfile.TemporaryFile(dir=directory, prefix="offload-") as file:
            self.fd = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.fd).atexit = False
        _overwrite_in_place(self.fd)
        self.nbytes = 0
        #: Whether a forked child reads it, so that it must never change again.
        self.is_sealed = False
        #: Whether it is worth keeping after that, for weights that are unlikely to be written.
        self.is_mostly_frozen = False
        self._directory = directory
        self._extents = Extents(sys.maxsize)
        self._vacated: collections.deque[tuple[int, int]] = collections.deque()
        self._is_reserved = True
        self._loss: OSError | None = None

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
        # NFS tells of an earlier failure once, to whatever call is next. It must not pass for this one's.
        self._look_for_loss(flushes=not self._is_reserved)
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
        # gVisor lacks the call that only asks, and tells of a failure when it is made to flush.
        if not self._look_for_loss(flushes=False):
            self._look_for_loss(flushes=True)
        loss, self._loss = self._loss, None
        if loss is not None:
            raise loss

    def flush(self) -> None:
        """After this and `check`, all that has been written so far is safe."""
        self._look_for_loss(flushes=True)

    def _look_for_loss(self, *, flushes: bool) -> bool:
        """Returns whether the system has that call."""
        try:
            if not flushes:
                return libc.call_if_supported("sync_file_range", self.fd, 0, 1, _SYNC_FILE_RANGE_WAIT_BEFORE)
            os.fdatasync(self.fd)
        except OSError as error:
            self._loss = error.with_traceback(None)
        return True

    def _copy(
        self, call: Callable[[int, list[memoryview], int], int], offset: int, address: int, nbytes: int
    ) -> None:
        memory, done = memory_at(address, nbytes), 0
        while done < nbytes:
            if not (moved := call(self.fd, [memory[done:]], offset + done)):
                raise OSError(errno.EIO, f"only {done} of {nbytes} bytes were transferred")
            done += moved


def _overwrite_in_place(fd: int) -> None:
    """On btrfs, space that is reserved would otherwise serve one write. Other file systems refuse this."""
    with contextlib.suppress(OSError):
        (flags,) = struct.unpack_from("i", fcntl.ioctl(fd, _GET_FLAGS, bytes(8)))
        fcntl.ioctl(fd, _SET_FLAGS, struct.pack("ii", flags | _NO_COPY_ON_WRITE, 0))
