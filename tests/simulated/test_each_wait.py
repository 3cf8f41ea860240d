"""Every wait and held reference in `offload` is needed: a scenario passes with it, and fails without it."""

import contextlib
import weakref
from unittest import mock

import pytest
import torch

from offload import Store, Transfer
from offload.cpu import CpuDevice
from offload.direct import DirectRoute, DirectTransfer
from offload.disk_queue import DiskQueue
from offload.host_tier import HostTier
from offload.pinned import Arena
from offload.read_back import ReadBack
from offload.request import Request
from offload.staged import StagedRoute, StagedTransfer
from tests.offload.faults import HeldDisk
from tests.offload.payloads import KiB, MiB, assert_holds, assert_reloads, offload_payload, payload
from tests.simulated import SimulatedAccelerator

N = 16 * KiB
# With these, 48 KiB hold chunks of 8 KiB, and 16 KiB stage reads.
OVERFLOWING = {"host_bytes": 64 * KiB, "disk_bytes": MiB}


@contextlib.contextmanager
def simulated(**limits):
    """Nothing ends until it must, so every missing wait shows."""
    with SimulatedAccelerator(progress=0) as device, Store(device, **limits or {"host_bytes": N}) as store:
        yield device, store


def settled(store, nbytes=N, seed=0):
    parcel = offload_payload(store, nbytes, seed)
    parcel.transfer.synchronize()
    return parcel


def on_disk(store, nbytes):
    """A parcel that has been pushed out of host memory, which is then empty."""
    parcel = settled(store, nbytes)
    settled(store, 48 * KiB, seed=9)
    return parcel


def round_trip():
    with simulated() as (_, store):
        assert_reloads(store, offload_payload(store, N))


def source_made_on_another_stream():
    with simulated() as (device, store):
        with device.use_stream(side := device.new_stream()):
            x = payload(N)
        assert_reloads(store, store.start_offload(x.untyped_storage(), after=[side.record()]))


def reload_into_a_block_just_freed():
    with simulated() as (_, store):
        parcel = settled(store)
        payload(N, 1).sum()
        assert_reloads(store, parcel)


def source_freed_after_wait():
    with simulated() as (_, store):
        parcel = offload_payload(store, N)
        parcel.transfer.wait()
        torch.zeros(N)
        assert_reloads(store, parcel)


def source_freed_after_waiting_on_another_stream():
    with simulated() as (device, store):
        parcel = offload_payload(store, N)
        with device.use_stream(device.new_stream()):
            parcel.transfer.wait()
        torch.zeros(N)


def source_freed_when_done():
    with simulated() as (_, store):
        parcel = offload_payload(store, N)
        parcel.transfer.done()
        torch.zeros(N)


def source_freed_after_synchronize():
    with simulated() as (_, store):
        settled(store)
        torch.zeros(N)


def source_dropped_at_once():
    with simulated() as (_, store):
        parcel = offload_payload(store, N)
        torch.zeros(N)
        assert_reloads(store, parcel)


def reload_dropped_unfinished():
    with simulated() as (_, store):
        store.start_reload(settled(store))
        torch.zeros(N)


def reload_cancelled():
    with simulated() as (_, store):
        store.start_reload(settled(store)).cancel()
        torch.zeros(N)


def pinned_block_reused_during_a_reload():
    with simulated() as (_, store):
        first = settled(store)
        reload = store.start_reload(first)
        first.release()
        settled(store, seed=1)
        reload.wait()
        assert_holds(reload)


def closed_during_a_copy():
    with simulated() as (_, store):
        offload_payload(store, N)


def copy_fails_halfway():
    with simulated(**OVERFLOWING) as (device, store):
        start_copy, allowed = device.start_copy, [None]

        def fail_second(*args):
            allowed.pop()
            start_copy(*args)

        x = payload(N)
        with mock.patch.object(device, "start_copy", fail_second), contextlib.suppress(IndexError):
            store.start_offload(x.untyped_storage())
        x.zero_()


def overflow_ahead_of_need():
    with simulated(**OVERFLOWING) as (_, store):
        assert_reloads(store, offload_payload(store, 48 * KiB))


def storage_larger_than_the_pool():
    with simulated(**OVERFLOWING) as (_, store):
        assert_reloads(store, offload_payload(store, 128 * KiB))


def block_needed_while_the_disk_writes_it():
    with simulated(**OVERFLOWING) as (device, store), HeldDisk("write") as disk, disk.released_by_waiting():
        parcel = settled(store, 48 * KiB)
        store.has_room(0)
        disk.wait_until_entered()
        other = offload_payload(store, 8 * KiB, seed=1)
        disk.release()
        assert not device.races
        assert_reloads(store, parcel)
        assert_reloads(store, other, seed=1)


def polled_while_the_disk_reads():
    with simulated(**OVERFLOWING) as (_, store):
        parcel = on_disk(store, N)
        with HeldDisk("read") as disk:
            reload = store.start_reload(parcel)
            disk.wait_until_entered()
            assert not reload.done()
        reload.wait()
        assert_holds(reload)


def reload_larger_than_the_staging_buffers():
    with simulated(**OVERFLOWING) as (_, store):
        assert_reloads(store, on_disk(store, 64 * KiB))


def released_while_being_read_back():
    with simulated(**OVERFLOWING) as (_, store):
        parcel = on_disk(store, 64 * KiB)
        reload = store.start_reload(parcel)
        parcel.release()
        other = settled(store, 128 * KiB, seed=1)
        reload.wait()
        assert_holds(reload)
        assert_reloads(store, other, seed=1)


def unpinned_during_a_reload():
    with simulated(host_bytes=64 * KiB) as (device, store):
        store._route._arena._slab_bytes = N
        parcels = [settled(store, seed=seed) for seed in range(4)]
        reloads = [store.start_reload(parcel) for parcel in parcels]
        for parcel in parcels:
            parcel.release()
        for _ in range(6):
            store.release_unused_memory()
        device.synchronize()
        for seed, reload in enumerate(reloads):
            reload.wait()
            assert_holds(reload, seed)
        store.release_unused_memory()
        assert device.pinned_bytes <= N


@contextlib.contextmanager
def cpu_with_busy_disk():
    """A store whose service thread is held in another parcel's write."""
    with Store(CpuDevice(), disk_bytes=MiB) as store, HeldDisk() as disk:
        blocker = offload_payload(store, N, seed=9)
        disk.wait_until_entered()
        with disk.released_by_waiting():
            yield store, disk
        blocker.release()


def cpu_reload_before_its_offload():
    with cpu_with_busy_disk() as (store, _):
        assert_reloads(store, offload_payload(store, N))


def cpu_wait_for_a_reload():
    with Store(CpuDevice(), disk_bytes=MiB) as store, HeldDisk("read") as disk, disk.released_by_waiting():
        reload = store.start_reload(offload_payload(store, N))
        reload.wait()
        assert reload.done()


def cpu_transfer_dropped():
    with cpu_with_busy_disk() as (store, _):
        storage = payload(N).untyped_storage()
        alive, write = weakref.ref(storage), store.start_offload(storage).transfer._request
        del storage
        was_alive = alive() is not None
        store._disk.queue.cancel(write)  # Without the reference, running it would read freed memory.
        assert was_alive


def cpu_cancelled_while_running():
    with Store(CpuDevice(), disk_bytes=MiB) as store, HeldDisk() as disk, disk.released_by_waiting():
        transfer = offload_payload(store, N).transfer
        disk.wait_until_entered()
        transfer.cancel()
        assert transfer.done()


def cpu_space_reused_under_a_queued_write():
    with cpu_with_busy_disk() as (store, disk):
        old = offload_payload(store, N, seed=1).transfer
        parcel = offload_payload(store, N // 2)
        parcel.transfer.wait()  # Overtakes the old write.
        disk.release()
        old.wait()
        assert_reloads(store, parcel)


def nothing(*_):
    return None


def always(*_):
    return True


def never(*_):
    return False


REMOVALS = [
    (StagedRoute, "_order_after_current_stream", nothing, round_trip),
    (StagedRoute, "_order_after_producers", nothing, source_made_on_another_stream),
    (StagedRoute, "_order_after_offload", nothing, round_trip),
    (StagedRoute, "_order_after_last_owner", nothing, reload_into_a_block_just_freed),
    (StagedRoute, "_keep_until_ended", nothing, reload_dropped_unfinished),
    (StagedRoute, "_is_being_read_back", never, released_while_being_read_back),
    (StagedRoute, "_wait_for_all_copies", nothing, closed_during_a_copy),
    (StagedRoute, "_undo", nothing, copy_fails_halfway),
    (StagedTransfer, "_make_users_wait", nothing, round_trip),
    (StagedTransfer, "_make_users_wait", nothing, source_freed_after_wait),
    (StagedTransfer, "_make_users_wait", nothing, reload_cancelled),
    (StagedTransfer, "_make_users_wait", nothing, copy_fails_halfway),
    (StagedTransfer, "_make_home_stream_wait", nothing, source_freed_after_waiting_on_another_stream),
    (StagedTransfer, "_are_copies_over", always, source_freed_when_done),
    (StagedTransfer, "_wait_on_host", nothing, source_freed_after_synchronize),
    (StagedTransfer, "_finish_issuing", nothing, reload_larger_than_the_staging_buffers),
    (Transfer, "_hold", nothing, source_dropped_at_once),
    (Arena, "_have_ended", always, unpinned_during_a_reload),
    (HostTier, "_order_reuse_after_last_read", nothing, pinned_block_reused_during_a_reload),
    (HostTier, "_is_filled", always, overflow_ahead_of_need),
    (HostTier, "_wait_until_filled", nothing, storage_larger_than_the_pool),
    (HostTier, "_is_write_over", always, block_needed_while_the_disk_writes_it),
    (ReadBack, "_is_read_over", always, polled_while_the_disk_reads),
    (ReadBack, "_is_copy_over", always, reload_larger_than_the_staging_buffers),
    (ReadBack, "_wait_for_copy", nothing, reload_larger_than_the_staging_buffers),
    (DiskQueue, "_write_to_wait_for", nothing, cpu_reload_before_its_offload),
    (DirectTransfer, "_block", nothing, cpu_wait_for_a_reload),
    (DirectTransfer, "_wait_for_running_call", nothing, cpu_cancelled_while_running),
    (DirectRoute, "_is_in_use", never, cpu_space_reused_under_a_queued_write),
    (Request, "_hold_memory", nothing, cpu_transfer_dropped),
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
