"""The disk tier and `manage` on the systems that rented machines have."""

import errno
import os
import platform
import shutil
import subprocess
import types

import pytest

from offload import OffloadError, libc
from recomputed import BudgetError
from tests.managed import faults, systems
from tests.managed.loops import is_in_a_file, on_disk, start
from tests.managed.test_tensors import failing
from tests.scheduler import launch
from tests.support import assert_identical

pytestmark = pytest.mark.usefixtures("starved")


@pytest.mark.skipif(platform.machine() not in systems.MACHINES, reason="needs the numbers of system calls")
@pytest.mark.parametrize("system", ["gvisor", "nfs"])
def test_state_and_activations_reach_the_disk_and_the_loop_is_exact(system):
    has_moved_weights, has_offloaded, paged_in_mib = launch.result_of(system, module=systems.__name__)
    assert has_moved_weights and has_offloaded and paged_in_mib > 28


def lacking(monkeypatch, missing):
    call, fail = libc.call, failing(errno.ENOSYS)
    monkeypatch.setattr(libc, "call", lambda name, *args: (fail if name == missing else call)(name, *args))


def test_with_no_way_to_reserve_a_disk_that_is_too_full_is_still_refused_at_once(monkeypatch):
    lacking(monkeypatch, "fallocate")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=0))
    monkeypatch.setattr("offload.cpu.resident_bytes", lambda: 1 << 30)
    with pytest.raises(BudgetError, match="No space left"):
        start(on_disk(total=(1 << 30) + (1 << 20)))


def test_with_no_way_to_reserve_a_tensor_stays_until_the_server_has_it(monkeypatch):
    expected = start()
    expected.step(2)
    lacking(monkeypatch, "fallocate")
    loop = start(on_disk())
    loop.step()
    # The client takes each write, learns at the flush that the server is full, and drops the bytes.
    dropped, fail = [], failing(errno.ENOSPC)
    monkeypatch.setattr(os, "pwritev", lambda fd, buffers, offset: dropped.append(fd) or len(buffers[0]))
    monkeypatch.setattr(os, "fdatasync", lambda fd: dropped and fail(dropped.pop()))
    with pytest.warns(RuntimeWarning, match="No space left.*Nothing is lost"):
        loop.step()
    assert_identical(loop.model.state_dict(), expected.model.state_dict())


def test_without_sync_file_range_a_write_that_fails_later_is_still_loud(monkeypatch):
    lacking(monkeypatch, "sync_file_range")
    loop = start(on_disk())
    loop.step()
    assert is_in_a_file(loop.model.head.weight)
    monkeypatch.setattr(os, "fdatasync", failing(errno.EIO))
    with pytest.raises(OffloadError, match="has failed a write"):
        loop.step()


@pytest.fixture
def btrfs(tmp_path):
    if os.geteuid() or not shutil.which("mkfs.btrfs"):
        pytest.skip("needs root and mkfs.btrfs")
    image, folder = tmp_path / "image", tmp_path / "disk"
    folder.mkdir()
    with open(image, "wb") as file:
        file.truncate(128 << 20)
    subprocess.run(["mkfs.btrfs", "--quiet", image], check=True)
    if subprocess.run(["mount", "-o", "loop", image, folder]).returncode:
        pytest.skip("cannot mount an image")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_btrfs_disk_that_fills_up_leaves_the_reserved_space_usable(btrfs):
    assert launch.result_of("on_a_full_disk", btrfs, module=faults.__name__) == [True, ""]


def test_a_full_disk_that_has_to_copy_on_write_costs_only_room(btrfs):
    is_exact, warning = launch.result_of("on_a_full_disk", btrfs, "copying", module=faults.__name__)
    assert is_exact and "No space left" in warning
