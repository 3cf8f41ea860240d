"""The store on CUDA: pinned memory and the disk behind it, under seeded schedules."""

import errno
import gc
import random
import weakref

import pytest
import torch

from offload import OffloadError, Store, device_for
from tests.cuda.card import other_card, registered_bytes
from tests.offload import faults
from tests.offload.payloads import KiB, MiB, assert_holds, assert_reloads, offload_payload, payload
from tests.software_gpu import host_waits, lagging, pinning_at_most


def a_store(**limits):
    return Store(device_for(torch.device("cuda")), **limits)


def run_random_program(seed, steps=80):
    choose = random.Random(seed)
    host_bytes, disk_bytes = choose.choice([32, 100, 256]) * KiB, choose.choice([0, 64, 300, 4096]) * KiB
    with (
        lagging(choose.choice([100, 90, 40]), seed),
        a_store(host_bytes=host_bytes, disk_bytes=disk_bytes) as store,
    ):
        streams, parcels, reloads = [torch.cuda.current_stream(), torch.cuda.Stream()], [], []
        for step in range(steps):
            with torch.cuda.stream(choose.choice(streams)):
                action = choose.choice(
                    ["offload", "offload", "reload", "reload", "settle", "finish", "release"]
                )
                if action == "offload":
                    nbytes = choose.choice([0, 1, 5000, 16 * KiB, 70_001, 150_000])
                    if store.has_room(nbytes):
                        parcels.append((offload_payload(store, nbytes, step), step))
                elif action == "finish" and reloads:
                    reload, content, stream = reloads.pop(choose.randrange(len(reloads)))
                    ending = choose.choice(["wait", "wait", "poll", "cancel", "drop"])
                    if ending == "cancel":
                        reload.cancel()
                    elif ending == "wait" or (ending == "poll" and reload.done()):
                        if ending == "wait":
                            reload.wait()
                        assert_holds(reload, content)
                        stream.wait_stream(torch.cuda.current_stream())
                    del reload
                elif parcels:
                    parcel, content = choose.choice(parcels)
                    if action == "reload":
                        reloads.append(
                            (
                                store.start_reload(parcel, choose.random()),
                                content,
                                torch.cuda.current_stream(),
                            )
                        )
                    elif action == "settle":
                        choose.choice([parcel.transfer.wait, parcel.transfer.done, parcel.transfer.cancel])()
                    elif action == "release":
                        parcels.remove((parcel, content))
                        parcel.release()
            assert store.pinned_bytes <= host_bytes
        for parcel, content in parcels:
            assert_reloads(store, parcel, content)


@pytest.mark.parametrize("seed", range(30))
def test_random_programs_get_their_bytes_back_with_no_race(seed):
    run_random_program(seed)


@pytest.mark.software_gpu
def test_steady_steps_never_block_the_host_even_when_the_pool_is_reused():
    with lagging(), a_store(host_bytes=64 * KiB) as store:
        waits = host_waits()
        for _ in range(4):
            parcels = [offload_payload(store, 16 * KiB, seed) for seed in range(4)]
            assert not store.has_room(1)
            reloads = [store.start_reload(parcel) for parcel in parcels]
            for parcel, reload in zip(parcels, reloads, strict=True):
                parcel.transfer.wait()
                reload.wait()
                parcel.release()
        assert host_waits() == waits
        for seed, reload in enumerate(reloads):
            assert_holds(reload, seed)


@pytest.mark.software_gpu
def test_slabs_are_pinned_late_shared_and_returned_on_the_last_close():
    with lagging(50):
        first, second, third = (a_store(host_bytes=64 * KiB) for _ in range(3))
        assert first.has_room(KiB) and registered_bytes() == 0
        offload_payload(first, KiB)
        offload_payload(second, KiB)
        first.close()
        assert_reloads(third, offload_payload(third, KiB))
        assert registered_bytes() == 128 * KiB
        second.close()
        del third
        assert registered_bytes() == 0


def test_fragments_of_the_pool_are_not_lost():
    with a_store(host_bytes=32 * KiB) as store:
        kept = [offload_payload(store, 4 * KiB, seed) for seed in range(8)][::2]
        assert_reloads(store, offload_payload(store, 16 * KiB, 9), 9)
        assert_reloads(store, kept[1], 2)


@pytest.mark.software_gpu
@pytest.mark.parametrize("disk_bytes", [0, MiB])
def test_a_refusal_to_pin_closes_the_tier(disk_bytes):
    with (
        pinning_at_most(0),
        a_store(host_bytes=MiB, disk_bytes=disk_bytes) as store,
    ):
        with pytest.raises(OffloadError, match="could not pin"):
            offload_payload(store, KiB)
        assert not store.has_room(KiB)
        assert store.capacity_bytes == 0


@pytest.mark.software_gpu
def test_what_was_pinned_before_a_refusal_stays_in_use():
    with a_store(host_bytes=48 * KiB) as store:
        parcel = offload_payload(store, 16 * KiB)
        with pinning_at_most(0), pytest.raises(OffloadError, match="could not pin"):
            offload_payload(store, 32 * KiB)
        assert store.has_room(16 * KiB) and not store.has_room(32 * KiB)
        assert_reloads(store, parcel)


@pytest.mark.software_gpu
@pytest.mark.parametrize("disk_bytes", [0, MiB])
def test_pinning_is_tried_again_after_a_refusal(disk_bytes):
    with a_store(host_bytes=64 * KiB, disk_bytes=disk_bytes) as store:
        whole_bytes = store.capacity_bytes
        with pinning_at_most(0):
            with pytest.raises(OffloadError, match="could not pin"):
                offload_payload(store, KiB)
            store.retry_failed_tiers()
        assert store.capacity_bytes == 0 and "could not pin" in store.failure
        for _ in range(2):
            store.retry_failed_tiers()
        assert (store.failure, store.capacity_bytes) == (None, whole_bytes)
        assert_reloads(store, offload_payload(store, 64 * KiB + disk_bytes // 2))
    assert registered_bytes() == 0


@pytest.mark.software_gpu
def test_the_oldest_chunks_go_to_disk_before_the_pool_is_full():
    with (
        a_store(host_bytes=64 * KiB, disk_bytes=MiB) as store,
    ):
        waits = host_waits()
        with faults.HeldDisk() as disk:
            parcels = [offload_payload(store, 8 * KiB, seed) for seed in range(5)]
            disk.wait_until_entered()
            assert host_waits() == waits
        parcels += [offload_payload(store, 8 * KiB, seed) for seed in range(5, 7)]
        with faults.failing("read"):
            assert_reloads(store, parcels[6], 6)
            with pytest.raises(OffloadError, match="could not read"):
                store.start_reload(parcels[0]).wait()


@pytest.mark.parametrize("kind", ["write", "grow"])
def test_a_failed_write_leaves_the_chunk_in_host_memory(kind):
    with (
        a_store(host_bytes=64 * KiB, disk_bytes=MiB) as store,
        faults.failing(kind, errno.ENOSPC),
    ):
        parcel = offload_payload(store, 48 * KiB)
        with pytest.raises(OffloadError, match="No space"):
            offload_payload(store, 16 * KiB)
        assert not store.has_room(16 * KiB)
        assert "No space" in store.failure
        assert_reloads(store, parcel)


@pytest.mark.parametrize("kind", ["write", "grow"])
def test_overflow_resumes_when_the_disk_recovers(kind):
    with a_store(host_bytes=64 * KiB, disk_bytes=MiB) as store:
        with faults.failing(kind, errno.ENOSPC):
            parcel = offload_payload(store, 48 * KiB)
            with pytest.raises(OffloadError, match="No space"):
                offload_payload(store, 16 * KiB)
        for _ in range(3):  # A write that was in flight may fail after the first.
            store.has_room(0)
            store.retry_failed_tiers()
        assert store.failure is None
        assert_reloads(store, offload_payload(store, 256 * KiB, 1), 1)
        assert_reloads(store, parcel)


def test_a_disk_alone_gets_pinned_buffers_to_pass_through():
    with a_store(disk_bytes=64 * MiB) as store:
        assert_reloads(store, offload_payload(store, 13 * MiB))
        assert store.disk_bytes_written > 0
        assert store.pinned_bytes == 16 * MiB


def test_closing_fails_a_reload_that_is_still_on_disk():
    with lagging(50):
        with a_store(host_bytes=64 * KiB, disk_bytes=MiB) as store:
            reload = store.start_reload(offload_payload(store, 256 * KiB))
        assert reload.done()
        with pytest.raises(OffloadError, match="closed"):
            reload.wait()


@pytest.mark.software_gpu
def test_the_link_is_measured_without_waiting():
    with a_store(host_bytes=8 * MiB) as store:
        guess, waits = store.bytes_per_second, host_waits()
        for _ in range(4):
            store.start_reload(offload_payload(store, 4 * MiB)).wait()
        assert store.bytes_per_second != guess
        assert store.busy_seconds_per_byte == 0 and host_waits() == waits


@pytest.mark.software_gpu
def test_pinned_memory_follows_what_recent_steps_used():
    with a_store(host_bytes=8 * MiB) as store:
        store._route._arena._slab_bytes = MiB
        pinned = []
        for count in (8, 2, 2, 2, 2, 2, 2, 8):
            store.release_unused_memory()
            parcels = [offload_payload(store, MiB) for _ in range(count)]
            for parcel in parcels:
                parcel.transfer.synchronize()
                parcel.release()
            pinned.append(registered_bytes() // MiB)
    assert pinned[:4] == [8] * 4 and pinned[-2] <= 4 and pinned[-1] == 8


def test_a_card_that_is_not_the_current_one():
    current = torch.cuda.current_device()
    with Store(device_for(other_card()), host_bytes=8 * MiB) as store:
        assert_reloads(store, offload_payload(store, 4 * MiB))
    assert torch.cuda.current_device() == current


def test_sources_and_buffers_are_freed_without_the_cycle_collector():
    gc.disable()
    try:
        before = torch.cuda.memory_allocated()
        with a_store(host_bytes=64 * KiB, disk_bytes=MiB) as store:
            storage = payload(128 * KiB, device="cuda").untyped_storage()
            parcel, source = store.start_offload(storage), weakref.ref(storage)
            del storage
            parcel.transfer.wait()
            assert source() is None
            for end in ("wait", "cancel", "synchronize"):
                getattr(store.start_reload(parcel), end)()
                assert torch.cuda.memory_allocated() == before
    finally:
        gc.enable()


def test_buffers_made_under_inference_mode_stay_writable():
    with a_store(host_bytes=16 * KiB) as store:
        with torch.inference_mode():
            offload_payload(store, 16 * KiB)
        assert_reloads(store, offload_payload(store, 16 * KiB, 1), 1)


@pytest.mark.software_gpu
async def test_awaiting_drives_a_reload_through_the_disk():
    with lagging(70), a_store(host_bytes=64 * KiB, disk_bytes=MiB) as store:
        reload = store.start_reload(offload_payload(store, 128 * KiB))
        waits = host_waits()
        await reload
        assert host_waits() == waits
        assert reload.started_at <= reload.finished_at
        assert_holds(reload)
