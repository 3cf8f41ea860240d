"""Every wait and held reference on a CPU is needed: a scenario passes with it, and fails without it.

`tests/cuda/waits` does the same for CUDA's.
"""

import contextlib
import weakref
from unittest import mock

import pytest

from offload import Store
from offload.cpu import CpuDevice
from offload.direct import DirectRoute, DirectTransfer
from offload.disk_queue import DiskQueue
from offload.request import Request
from tests.offload.faults import HeldDisk
from tests.offload.payloads import KiB, MiB, assert_reloads, offload_payload, payload

N = 16 * KiB


@contextlib.contextmanager
def with_busy_disk():
    """A store whose service thread is held in another parcel's write."""
    with Store(CpuDevice(), disk_bytes=MiB) as store, HeldDisk() as disk:
        blocker = offload_payload(store, N, seed=9)
        disk.wait_until_entered()
        with disk.released_by_waiting():
            yield store, disk
        blocker.release()


def reload_before_its_offload():
    with with_busy_disk() as (store, _):
        assert_reloads(store, offload_payload(store, N))


def wait_for_a_reload():
    with Store(CpuDevice(), disk_bytes=MiB) as store, HeldDisk("read") as disk, disk.released_by_waiting():
        reload = store.start_reload(offload_payload(store, N))
        reload.wait()
        assert reload.done()


def transfer_dropped():
    with with_busy_disk() as (store, _):
        storage = payload(N).untyped_storage()
        alive, write = weakref.ref(storage), store.start_offload(storage).transfer._request
        del storage
        was_alive = alive() is not None
        store._disk.queue.cancel(write)  # Without the reference, running it would read freed memory.
        assert was_alive


def cancelled_while_running():
    with Store(CpuDevice(), disk_bytes=MiB) as store, HeldDisk() as disk, disk.released_by_waiting():
        transfer = offload_payload(store, N).transfer
        disk.wait_until_entered()
        transfer.cancel()
        assert transfer.done()


def space_reused_under_a_queued_write():
    with with_busy_disk() as (store, disk):
        old = offload_payload(store, N, seed=1).transfer
        parcel = offload_payload(store, N // 2)
        parcel.transfer.wait()  # Overtakes the old write.
        disk.release()
        old.wait()
        assert_reloads(store, parcel)


def nothing(*_):
    return None


def never(*_):
    return False


REMOVALS = [
    (DiskQueue, "_write_to_wait_for", nothing, reload_before_its_offload),
    (DirectTransfer, "_block", nothing, wait_for_a_reload),
    (DirectTransfer, "_wait_for_running_call", nothing, cancelled_while_running),
    (DirectRoute, "_is_in_use", never, space_reused_under_a_queued_write),
    (Request, "_hold_memory", nothing, transfer_dropped),
]


@pytest.mark.parametrize("scenario", dict.fromkeys(row[3] for row in REMOVALS), ids=lambda f: f.__name__)
def test_the_scenario_passes(scenario):
    scenario()


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "scenario"),
    REMOVALS,
    ids=[f"{owner.__name__}.{name}-{scenario.__name__}" for owner, name, _, scenario in REMOVALS],
)
def test_the_scenario_fails_without(owner, name, replacement, scenario):
    with mock.patch.object(owner, name, replacement), pytest.raises(AssertionError):
        scenario()
