"""Has the kernel refuse what gVisor and NFS refuse, for the rest of this process, and trains there."""

import ctypes
import errno
import json
import mmap
import os
import platform
import struct
import sys
import tempfile
import warnings

import torch

from examples.benchmarks.peak import resident_bytes
from offload import pages
from recomputed import CheckpointPolicy, RecomputeScheduler
from tests.managed.loops import is_in_a_file, on_disk, start, starving
from tests.support import MiB, always, assert_identical

MACHINES = ("x86_64", "aarch64")
_NUMBERS = {
    "fallocate": (285, 47),
    "fcntl": (72, 25),
    "madvise": (28, 233),
    "openat": (257, 56),
    "pwrite": (18, 68),
    "sync_file_range": (277, 84),
}
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _FAIL = 0x7FFF0000, 0x50000
_SET_NO_NEW_PRIVILEGES, _SET_SECCOMP, _FILTER = 38, 22, 2


def refuse(call, code, test=_IF_ANY_BIT, third_argument=None):
    number = _NUMBERS[call][MACHINES.index(platform.machine())]
    only = [] if third_argument is None else [(_LOAD, 0, 0, 32), (test, 0, 1, third_argument)]
    program = [(_LOAD, 0, 0, 0), (_IF_EQUAL, 0, len(only) + 1, number), *only]
    program += [(_RETURN, 0, 0, _FAIL | code), (_RETURN, 0, 0, _ALLOW)]
    lines = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    prctl, zero = ctypes.CDLL(None).prctl, ctypes.c_long(0)
    assert prctl(_SET_NO_NEW_PRIVILEGES, ctypes.c_long(1), zero, zero, zero) == 0
    header = struct.pack("HP", len(program), ctypes.addressof(lines))
    assert prctl(_SET_SECCOMP, ctypes.c_long(_FILTER), header) == 0


def gvisor():
    refuse("sync_file_range", errno.ENOSYS)
    for populate in (22, 23):
        refuse("madvise", errno.EINVAL, _IF_EQUAL, populate)


def nfs():
    refuse("fallocate", errno.EOPNOTSUPP)
    # glibc's stand-in for it writes a byte to each block, which there would take minutes.
    refuse("pwrite", errno.ETIMEDOUT)
    refuse("fcntl", errno.EINVAL, third_argument=os.O_DIRECT)


def train():
    expected, loop = start(rows=256), start(rows=256)
    loop.block = RecomputeScheduler(on_disk(), policy=always(CheckpointPolicy.MUST_CPU_OFFLOAD))
    with starving():
        loop.block.manage(loop.model, loop.optimizer)
        for each in (expected, loop):
            torch.manual_seed(0)
            each.step(3)
    assert_identical(loop.model.state_dict(), expected.model.state_dict())
    return all(map(is_in_a_file, loop.model.parameters())), loop.block.report().offloaded_bytes > 0


def paged_in_mib():
    with tempfile.TemporaryFile() as file:
        file.write(bytes(32 * MiB))
        memory = mmap.mmap(file.fileno(), 0)
    before = resident_bytes()
    pages.page_in(ctypes.addressof(ctypes.c_char.from_buffer(memory)), len(memory))
    return (resident_bytes() - before) / MiB


if __name__ == "__main__":
    warnings.simplefilter("error", RuntimeWarning)
    warnings.filterwarnings("ignore", "The budget slows")
    refuse("openat", errno.EOPNOTSUPP, third_argument=os.O_TMPFILE & ~os.O_DIRECTORY)
    globals()[sys.argv[1]]()
    print(json.dumps([*train(), paged_in_mib()]))
