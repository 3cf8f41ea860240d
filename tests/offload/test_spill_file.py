import errno
import fcntl
import os
import stat

import pytest

from offload import Store, spill_file
from offload.cpu import CpuDevice
from tests.offload.payloads import KiB, MiB, assert_reloads, offload_payload


@pytest.fixture
def store(tmp_path):
    with Store(CpuDevice(), disk_bytes=40 * MiB, disk_dir=tmp_path) as store:
        yield store


def status(store):
    return os.fstat(store._disk._file.fileno())


def test_the_file_is_unnamed_private_and_not_inherited(store):
    offload_payload(store, KiB)
    assert status(store).st_nlink == 0
    assert stat.S_IMODE(status(store).st_mode) == 0o600
    assert not os.get_inheritable(store._disk._file.fileno())


def test_it_grows_in_steps_up_to_the_cap_and_reuses_its_space(store):
    for seed in range(20):
        assert_reloads(store, offload_payload(store, MiB, seed), seed)
    sizes, parcels = {status(store).st_size}, []
    for _ in range(7):
        parcels.append(offload_payload(store, 5 * MiB))
        sizes.add(status(store).st_size)
    assert sizes == {16 * MiB, 32 * MiB, 40 * MiB}


@pytest.mark.parametrize("missing", [["O_DIRECT"], ["O_DIRECT", "pwritev", "preadv", "posix_fadvise"]])
def test_it_works_where_the_system_lacks(store, monkeypatch, missing):
    for name in missing:
        monkeypatch.delattr(os, name)
    assert_reloads(store, offload_payload(store, 100_001))
    assert not store._disk._file.is_direct


def test_it_drops_the_cache_when_direct_requests_are_refused(store, monkeypatch):
    pwritev, dropped = os.pwritev, []

    def refuse_direct(fd, buffers, offset):
        if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return pwritev(fd, buffers, offset)

    monkeypatch.setattr(os, "pwritev", refuse_direct)
    monkeypatch.setattr(os, "posix_fadvise", lambda *args: dropped.append(args[-1]))
    assert_reloads(store, offload_payload(store, 100_001))
    assert dropped == [os.POSIX_FADV_DONTNEED] * 2


def test_a_request_too_large_for_one_call_is_split(store, monkeypatch):
    monkeypatch.setattr(spill_file, "_MAX_CALL_BYTES", 8 * KiB)
    assert_reloads(store, offload_payload(store, 100_001))


def test_a_read_that_overlaps_a_fork_is_repeated(store, monkeypatch):
    preadv, calls = os.preadv, []

    def lose_the_first_to_a_fork(fd, buffers, offset):
        calls.append(offset)
        if len(calls) > 1:
            return preadv(fd, buffers, offset)
        spill_file._before_fork()
        spill_file._after_fork_in_parent()
        return sum(map(len, buffers))

    monkeypatch.setattr(os, "preadv", lose_the_first_to_a_fork)
    assert_reloads(store, offload_payload(store, 100_001))
