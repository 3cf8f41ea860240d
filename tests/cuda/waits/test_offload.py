"""Every wait and held reference of `offload` is needed: a scenario passes with it, and fails without it."""

import contextlib
from unittest import mock

import pytest
import torch

from offload import Store, Transfer, device_for
from offload.host_tier import HostTier
from offload.pinned import Arena
from offload.read_back import ReadBack
from offload.staged import StagedRoute, StagedTransfer
from tests.cuda.card import registered_bytes, reuse_freed_blocks
from tests.offload.faults import HeldDisk, instant_disk
from tests.offload.payloads import KiB, MiB, assert_holds, assert_reloads, offload_payload, payload
from tests.software_gpu import take_races

pytestmark = [pytest.mark.software_gpu, pytest.mark.usefixtures("late")]

N = 16 * KiB
# With these, 48 KiB hold chunks of 8 KiB, and 16 KiB stage reads.
OVERFLOWING = {"host_bytes": 64 * KiB, "disk_bytes": MiB}


def a_store(**limits):
    return Store(device_for(torch.device("cuda")), **limits or {"host_bytes": N})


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
    with a_store() as store:
        assert_reloads(store, offload_payload(store, N))


def source_made_on_another_stream():
    with a_store() as store:
        with torch.cuda.stream(side := torch.cuda.Stream()):
            x = payload(N, device="cuda")
        assert_reloads(store, store.start_offload(x.untyped_storage(), after=[side.record_event()]))


def reload_into_a_block_just_freed():
    with a_store() as store:
        parcel = settled(store)
        payload(N, 1, "cuda").sum()
        assert_reloads(store, parcel)


def source_freed_after_wait():
    with a_store() as store:
        parcel = offload_payload(store, N)
        parcel.transfer.wait()
        reuse_freed_blocks()
        assert_reloads(store, parcel)


def source_freed_after_waiting_on_another_stream():
    with a_store() as store:
        parcel = offload_payload(store, N)
        with torch.cuda.stream(torch.cuda.Stream()):
            parcel.transfer.wait()
        reuse_freed_blocks()


def source_freed_when_done():
    with a_store() as store:
        parcel = offload_payload(store, N)
        parcel.transfer.done()
        reuse_freed_blocks()


def source_freed_after_synchronize():
    with a_store() as store:
        settled(store)
        reuse_freed_blocks()


def source_dropped_at_once():
    with a_store() as store:
        parcel = offload_payload(store, N)
        reuse_freed_blocks()
        assert_reloads(store, parcel)


def reload_dropped_unfinished():
    with a_store() as store:
        store.start_reload(settled(store))
        reuse_freed_blocks()


def reload_cancelled():
    with a_store() as store:
        store.start_reload(settled(store)).cancel()
        reuse_freed_blocks()


def pinned_block_reused_during_a_reload():
    with a_store() as store:
        first = settled(store)
        reload = store.start_reload(first)
        first.release()
        settled(store, seed=1)
        reload.wait()
        assert_holds(reload)


def closed_during_a_copy():
    with a_store() as store:
        offload_payload(store, N)


def copy_fails_halfway():
    with a_store(**OVERFLOWING) as store:
        start_copy, allowed = store.device.start_copy, [None]

        def fail_second(*args):
            allowed.pop()
            start_copy(*args)

        x = payload(N, device="cuda")
        with mock.patch.object(store.device, "start_copy", fail_second), contextlib.suppress(IndexError):
            store.start_offload(x.untyped_storage())
        x.zero_()


@instant_disk()
def overflow_ahead_of_need():
    with a_store(**OVERFLOWING) as store:
        assert_reloads(store, offload_payload(store, 48 * KiB))


@instant_disk()
def storage_larger_than_the_pool():
    with a_store(**OVERFLOWING) as store:
        assert_reloads(store, offload_payload(store, 128 * KiB))


def block_needed_while_the_disk_writes_it():
    with a_store(**OVERFLOWING) as store, HeldDisk("write") as disk, disk.released_by_waiting():
        parcel = settled(store, 48 * KiB)
        store.has_room(0)
        disk.wait_until_entered()
        other = offload_payload(store, 8 * KiB, seed=1)
        disk.release()
        assert_reloads(store, parcel)
        assert_reloads(store, other, seed=1)


def polled_while_the_disk_reads():
    with a_store(**OVERFLOWING) as store:
        parcel = on_disk(store, N)
        with HeldDisk("read") as disk:
            reload = store.start_reload(parcel)
            disk.wait_until_entered()
            assert not reload.done()
        reload.wait()
        assert_holds(reload)


@instant_disk()
def reload_larger_than_the_staging_buffers():
    with a_store(**OVERFLOWING) as store:
        assert_reloads(store, on_disk(store, 64 * KiB))


@instant_disk()
def released_while_being_read_back():
    with a_store(**OVERFLOWING) as store:
        parcel = on_disk(store, 64 * KiB)
        reload = store.start_reload(parcel)
        parcel.release()
        other = settled(store, 128 * KiB, seed=1)
        reload.wait()
        assert_holds(reload)
        assert_reloads(store, other, seed=1)


def unpinned_during_a_reload():
    with a_store(host_bytes=64 * KiB) as store:
        store._route._arena._slab_bytes = N
        parcels = [settled(store, seed=seed) for seed in range(4)]
        reloads = [store.start_reload(parcel) for parcel in parcels]
        for parcel in parcels:
            parcel.release()
        for _ in range(6):
            store.release_unused_memory()
        torch.cuda.synchronize()
        for seed, reload in enumerate(reloads):
            reload.wait()
            assert_holds(reload, seed)
        store.release_unused_memory()
        assert registered_bytes() <= N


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
    with (
        mock.patch.object(owner, name, replacement),
        # The store's own assertions have no message.
        pytest.raises(AssertionError, match=r"it races|wrong bytes|^$"),
    ):
        try:
            scenario()
        finally:
            assert not take_races(), "it races"
