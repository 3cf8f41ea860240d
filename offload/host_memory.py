"""How much RAM this process has, and how much more it may take."""

from __future__ import annotations

import contextlib
import mmap
import os

import psutil

from offload import cgroup
from offload.ranks import local_ranks

# By process id: in a forked child, the inherited descriptor still describes the parent.
_statm: dict[int, int] = {}


def resident_bytes() -> int:
    """This process's resident set. Takes about a microsecond on Linux."""
    pid = os.getpid()
    try:
        if pid not in _statm:
            _statm[pid] = os.open("/proc/self/statm", os.O_RDONLY)
        return int(os.pread(_statm[pid], 128, 0).split()[1]) * mmap.PAGESIZE
    except (OSError, ValueError, IndexError):
        return int(psutil.Process(pid).memory_info().rss)


def peak_resident_bytes() -> int:
    """The kernel's high-water mark, or 0 off Linux. `getrusage` has the parent's, if that was higher."""
    with contextlib.suppress(OSError, IndexError), open("/proc/self/status", "rb", buffering=0) as status:
        return int(status.read(4096).partition(b"VmHWM:")[2].split(maxsplit=1)[0]) * 1024
    return 0


def available_host_bytes() -> int:
    """This rank's share of the RAM that can be taken without swapping or passing a container's limit."""
    available = int(psutil.virtual_memory().available)
    headroom = cgroup.headroom_bytes()
    return (available if headroom is None else min(available, headroom)) // local_ranks()


def installed_bytes() -> int:
    """All the RAM that the machine has, or that the container may use."""
    installed = int(psutil.virtual_memory().total)
    return min(installed, cgroup.limit_bytes() or installed)


def _close_inherited() -> None:
    while _statm:
        with contextlib.suppress(OSError):
            os.close(_statm.popitem()[1])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
