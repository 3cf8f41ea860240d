"""The disk tier and `manage` on the systems that rented machines have."""

import errno
import os
import platform
import shutil
import types

import pytest

from offload import OffloadError, libc
from recomputed import BudgetError
from tests.managed import systems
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
    monkeypatch.setattr(os, "pwritev", lambda fd, buffers, offset: len(buffers[0]))
    monkeypatch.setattr(os, "fdatasync", failing(errno.ENOSPC))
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
