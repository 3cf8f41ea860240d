"""The system calls that Python lacks. Linux only. Failures are `OSError`s."""

from __future__ import annotations

import ctypes
import errno
import functools
import os
from typing import Any

#: How a kernel, a sandbox or a file system says that it does not have a call.
UNSUPPORTED = frozenset({errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL, errno.EPERM})

_ADDRESS, _SIZE, _INT, _OFFSET = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int64
_SIGNATURES = {
    "mmap": (ctypes.c_ssize_t, _ADDRESS, _SIZE, _INT, _INT, _INT, _OFFSET),
    "mremap": (ctypes.c_ssize_t, _ADDRESS, _SIZE, _SIZE, _INT, _ADDRESS),
    "munmap": (_INT, _ADDRESS, _SIZE),
    "madvise": (_INT, _ADDRESS, _SIZE, _INT),
    "fallocate": (_INT, _INT, _INT, _OFFSET, _OFFSET),
    "sigaction": (_INT, _INT, _ADDRESS, _ADDRESS),
    "sync_file_range": (_INT, _INT, _OFFSET, _OFFSET, _INT),
}


@functools.cache
def _function(name: str) -> Any:
    return ctypes.CFUNCTYPE(*_SIGNATURES[name], use_errno=True)((name, ctypes.CDLL(None)))


def call(name: str, *args: int) -> int:
    while (result := _function(name)(*args)) == -1:
        if (code := ctypes.get_errno()) != errno.EINTR:
            raise OSError(code, os.strerror(code))
    return int(result)


def call_if_supported(name: str, *args: int) -> bool:
    try:
        call(name, *args)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        return False
    return True


def fallocate(fd: int, offset: int, nbytes: int) -> bool:
    """Reserve a range of a file. Returns false if its file system cannot, as NFS before 4.2 cannot.

    There `os.posix_fallocate` would write a byte to every block, each in a round trip of its own.
    """
    return call_if_supported("fallocate", fd, 0, offset, nbytes)
