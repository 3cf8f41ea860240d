"""Order, pacing, cancellation and faults on the way to disk."""

import asyncio
import errno
import math
import time
import types

import pytest

from offload import OffloadError, Store, service
from offload.cpu import CpuDevice
from tests.offload import faults
from tests.offload.payloads import KiB, MiB, assert_holds, assert_reloads, offload_payload

N = 16 * KiB


@pytest.fixture
def store(tmp_path):
    with Store(CpuDevice(), disk_bytes=64 * MiB, disk_dir=tmp_path) as store:
        yield store


def written(store, count):
    parcels = [offload_payload(store, N, seed) for seed in range(count)]
    for parcel in parcels:
        parcel.transfer.wait()
    return parcels


def occupy(store, disk):
    parcel = offload_payload(store, N)
    disk.wait_until_entered()
    return parcel


async def test_reads_go_by_priority_and_before_writes(store):
    parcels = written(store, 5)  # Every other one is read, so that none are neighbours.
    with faults.HeldDisk() as disk:
        occupy(store, disk)
        write = offload_payload(store, N).transfer
        late, early, middle = map(store.start_reload, parcels[::2], (3, 1, 2))
    await asyncio.gather(write, late, early, middle)
    assert early.started_at < middle.started_at < late.started_at < write.started_at


async def test_waiting_moves_a_transfer_to_the_front(store):
    parcels = written(store, 1)
    with faults.HeldDisk() as disk, disk.released_by_waiting():
        occupy(store, disk)
        read = store.start_reload(parcels[0])
        first, second = offload_payload(store, N), offload_payload(store, N)
        second.transfer.wait()
    await asyncio.gather(read, first.transfer)
    assert second.transfer.started_at < read.started_at < first.transfer.started_at


@pytest.mark.parametrize("priorities", [(5, 4, 3, 2, 1, 0), (2, 5, 0, 3, 1, 4)])
async def test_neighbours_share_a_system_call_in_any_order(store, priorities):
    with faults.HeldDisk() as disk:
        blocker = occupy(store, disk)
        parcels = [offload_payload(store, N + seed, seed) for seed in range(6)]
        disk.release()
        await asyncio.gather(*(parcel.transfer for parcel in parcels))
    assert len(disk.calls) == 2
    with faults.HeldDisk() as disk:
        store.start_reload(blocker)
        disk.wait_until_entered()
        reloads = list(map(store.start_reload, parcels, priorities))
        disk.release()
        await asyncio.gather(*reloads)
    assert len(disk.calls) == 2
    for seed, reload in enumerate(reloads):
        assert_holds(reload, seed)


def wait_until_idle(store):
    asyncio.run_coroutine_threadsafe(asyncio.sleep(0), store._disk.queue._loop).result()


async def test_a_batch_shares_a_system_call_and_can_be_waited_for_inside(store):
    first = offload_payload(store, N)
    first.transfer.wait()
    wait_until_idle(store)
    with faults.HeldDisk() as disk:
        disk.release()
        with store.batch():
            parcels = [offload_payload(store, N + seed, seed) for seed in range(6)]
        await asyncio.gather(*(parcel.transfer for parcel in parcels))
        with store.batch():
            assert_reloads(store, parcels[3], 3)
    assert [kind for kind, _, _ in disk.calls] == ["write", "read"]


def test_a_cancelled_write_never_runs_and_cannot_be_reloaded(store):
    with faults.HeldDisk() as disk:
        blocker = occupy(store, disk)
        parcel = offload_payload(store, N)
        parcel.transfer.cancel()
        assert parcel.transfer.done() and parcel.transfer.failed
    with pytest.raises(OffloadError, match=r"nothing to reload.*cancelled"):
        store.start_reload(parcel).wait()
    blocker.transfer.wait()
    assert store.disk_bytes_written == N
    assert store.has_room(N)


@pytest.mark.parametrize("end", ["cancel", "close"])
def test_work_that_waits_for_pacing_can_be_dropped(end):
    with Store(CpuDevice(), disk_bytes=MiB, disk_bandwidth=1e-3) as store:
        assert store.bytes_per_second == 1e-3
        transfer = offload_payload(store, N).transfer
        assert not transfer.done()
        transfer.cancel() if end == "cancel" else store.close()
        assert transfer.done() and transfer.started_at is None


async def test_a_paced_read_does_not_wait_for_the_turn_of_a_less_urgent_one(monkeypatch):
    with Store(CpuDevice(), disk_bytes=64 * MiB, disk_bandwidth=math.inf) as store:
        large, small = offload_payload(store, 16 * MiB), offload_payload(store, 1)
        await asyncio.gather(large.transfer, small.transfer)
        monkeypatch.setattr(store._disk.queue, "_bandwidth", 32 * 1024)
        late = store.start_reload(large, 10)
        wait_until_idle(store)
        await store.start_reload(small, 0)
        assert not late.done()


def test_each_direction_is_paced_on_its_own_and_what_is_due_shares_a_call(monkeypatch):
    now = [0.0]
    clock = types.SimpleNamespace(perf_counter=lambda: now[0], thread_time=time.thread_time)
    monkeypatch.setattr("offload.request.time", clock)
    monkeypatch.setattr("offload.disk_queue.time", clock)

    with Store(CpuDevice(), disk_bytes=MiB, disk_bandwidth=N / 1000) as store:

        def done_at(seconds, *transfers):
            now[0] = seconds
            store._disk.queue._wake()
            store._disk._lease.run_coroutine(asyncio.sleep(0)).result()
            return [transfer.done() for transfer in transfers]

        first, second = offload_payload(store, N), offload_payload(store, N)
        assert done_at(999, first.transfer, second.transfer) == [False, False]
        assert done_at(1001, first.transfer, second.transfer) == [True, False]
        reload = store.start_reload(first)
        assert done_at(1999, second.transfer, reload) == [False, False]
        assert done_at(2300, second.transfer, reload) == [True, True]  # A read pays for whole pages.

        *paid, unpaid = [offload_payload(store, N).transfer for _ in range(4)]
        assert done_at(2300, *paid) == [False, False, False]
        with faults.HeldDisk() as disk:
            disk.release()
            assert done_at(5301, *paid, unpaid) == [True, True, True, False]
        assert len(disk.calls) == 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: faults.failing("write", errno.ENOSPC), "No space left"),
        (lambda: faults.failing("write", errno.EIO), "Input/output error"),
        (lambda: faults.short("write"), r"only \d+ of \d+ bytes"),
    ],
)
def test_a_failed_write_ends_the_tier_but_not_what_it_holds(store, fault, message):
    (good,) = written(store, 1)
    with fault():
        bad = offload_payload(store, N)
        for transfer in (store.start_reload(bad), bad.transfer):
            with pytest.raises(OffloadError, match=message):
                transfer.wait()
    assert bad.transfer.done()
    bad.transfer.cancel()
    assert not store.has_room(1)
    with pytest.raises(OffloadError, match=message):
        offload_payload(store, N)
    assert_reloads(store, good)


@pytest.mark.parametrize("fault", [faults.failing, faults.short])
async def test_a_failed_read_raises_and_can_be_tried_again(store, fault):
    (parcel,) = written(store, 1)
    with fault("read"), pytest.raises(OffloadError, match="could not read"):
        await store.start_reload(parcel)
    assert_reloads(store, parcel)


def test_a_full_disk_lowers_the_cap(store):
    (parcel,) = written(store, 1)
    with faults.failing("grow", errno.ENOSPC), pytest.raises(OffloadError, match="No space left"):
        offload_payload(store, 17 * MiB)
    assert not store.has_room(17 * MiB)
    assert store.capacity_bytes == 16 * MiB
    assert_reloads(store, offload_payload(store, MiB))
    assert_reloads(store, parcel)


def test_a_directory_that_has_gone_ends_the_tier(store, tmp_path):
    tmp_path.rmdir()
    with pytest.raises(OffloadError, match=tmp_path.name):
        offload_payload(store, N)
    assert not store.has_room(1)


async def test_awaiting_leaves_the_loop_free_and_can_be_cancelled(store):
    with faults.HeldDisk():
        transfer = offload_payload(store, N).transfer
        task = asyncio.ensure_future(transfer)
        await asyncio.sleep(0)
        assert not task.done()
        task.cancel()
    await transfer
    assert not transfer.failed


def test_on_the_service_thread_waiting_raises_and_awaiting_works(store):
    async def use():
        reload = store.start_reload(offload_payload(store, N))
        with pytest.raises(RuntimeError, match="await"):
            reload.wait()
        await reload
        store.close()
        return reload

    lease = service.acquire()
    assert_holds(lease.run_coroutine(use()).result())
    store._disk.close()  # The close above runs on a thread of its own: see it through.
    lease.close()
