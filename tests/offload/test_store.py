"""What a store promises on any device."""

import asyncio
import gc
import re
import threading
import weakref
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from offload import OffloadError, Store, device_for
from tests.offload.payloads import KiB, MiB, as_tensor, assert_holds, assert_reloads, offload_payload, payload


@pytest.fixture
def store(device, tmp_path):
    with Store(device_for(device), host_bytes=MiB, disk_bytes=16 * MiB, disk_dir=tmp_path) as store:
        yield store


@pytest.mark.parametrize("nbytes", [0, 1, 4095, 4096, 4097, 100_001, 3 * MiB])
def test_bytes_come_back_as_often_as_they_are_asked_for(store, nbytes):
    parcel = offload_payload(store, nbytes)
    assert parcel.nbytes == nbytes
    for reload in [store.start_reload(parcel) for _ in range(3)]:
        reload.wait()
        assert reload.storage.nbytes() == nbytes
        assert reload.storage.data_ptr() % 64 == 0
        assert_holds(reload)


@pytest.mark.parametrize("lead", [0, 1, 63, 64, 4000, 4095])
@pytest.mark.parametrize("nbytes", [1, 96, 4096, 12_345])
def test_any_place_in_a_page_will_do(store, device, lead, nbytes):
    whole = payload(32 * KiB, device=device)
    start = (lead - whole.data_ptr()) % 4096
    reload = store.start_reload(store.start_offload(whole.untyped_storage()[start : start + nbytes]))
    reload.wait()
    assert reload.storage.data_ptr() % 64 == 0
    assert torch.equal(as_tensor(reload.storage), whole[start : start + nbytes])


def poll(transfer):
    while not transfer.done():
        pass


@pytest.mark.parametrize("end", ["wait", "cancel", "synchronize", poll])
def test_the_source_is_held_until_the_transfer_is_settled_and_no_longer(store, device, end):
    storage = payload(64 * KiB, device=device).untyped_storage()
    parcel, source = store.start_offload(storage), weakref.ref(storage)
    del storage
    assert source() is not None
    end(parcel.transfer) if callable(end) else getattr(parcel.transfer, end)()
    assert source() is None


def test_a_full_store_refuses_until_a_parcel_is_released_or_dropped(store):
    parcels = []
    while store.has_room(MiB):
        parcels.append(offload_payload(store, MiB, len(parcels)))
        parcels[-1].transfer.synchronize()
    assert 14 <= len(parcels) <= store.capacity_bytes // MiB
    with pytest.raises(OffloadError, match="no room"):
        offload_payload(store, 2 * MiB)
    parcels[0].release()
    parcels[0].release()
    del parcels[1]
    assert store.has_room(MiB)
    assert_reloads(store, offload_payload(store, MiB, 99), 99)
    assert_reloads(store, parcels[1], 2)


def test_a_store_with_no_tier_has_no_room(device):
    store = Store(device_for(device))
    assert not store.has_room(0)
    assert store.capacity_bytes == 0
    with pytest.raises(OffloadError, match="no room"):
        offload_payload(store, 1)


@pytest.mark.parametrize("end", ["close", "drop"])
def test_it_takes_nothing_before_first_use_and_keeps_nothing_after(device, tmp_path, end):
    def resources():
        return threading.active_count(), psutil.Process().num_fds()

    with Store(device_for(device), host_bytes=MiB) as warm_up:  # The driver has threads and files of its own.
        warm_up.has_room(1) and offload_payload(warm_up, 1)
    gc.collect()
    before = resources()
    store = Store(device_for(device), host_bytes=MiB, disk_bytes=16 * MiB, disk_dir=tmp_path)
    assert store.has_room(1) and store.bytes_per_second > 0
    assert (resources(), store.pinned_bytes) == (before, 0)
    parcel = offload_payload(store, 2 * MiB)
    assert not list(tmp_path.iterdir())
    if end == "close":
        store.close()
        store.close()
        assert not store.has_room(1) and store.pinned_bytes == 0
        with pytest.raises(OffloadError, match="closed"):
            store.start_reload(parcel)
    del store
    assert resources() == before
    assert parcel.transfer.done()


def test_it_measures_what_it_moves(store):
    prior = store.bytes_per_second
    parcel = offload_payload(store, 4 * MiB)
    assert_reloads(store, parcel)
    parcel.transfer.synchronize()
    assert 3 * MiB <= store.disk_bytes_written <= 4 * MiB
    assert store.bytes_per_second != prior
    assert parcel.transfer.started_at <= parcel.transfer.finished_at


def test_transfers_can_be_awaited_from_any_loop(store):
    parcel = offload_payload(store, 2 * MiB)

    async def reload_twice():
        reloads = [store.start_reload(parcel) for _ in range(2)]
        await asyncio.gather(parcel.transfer, *reloads)
        for reload in reloads:
            assert_holds(reload)

    for _ in range(2):
        loop = asyncio.new_event_loop()
        try:
            loop.run_until_complete(reload_twice())
        finally:
            loop.close()


def test_dispatch_modes_see_nothing(store, device):
    class Refuse(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            raise AssertionError(func)

    storage = payload(2 * MiB, device=device).untyped_storage()
    with Refuse():
        store.start_reload(store.start_offload(storage)).wait()


@pytest.mark.filterwarnings("ignore::UserWarning")  # Some releases warn about every profile's first cycle.
def test_the_profiler_shows_transfers(store):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert_reloads(store, offload_payload(store, KiB))
    names = {event.name for event in profile.events()}
    assert {"offload::start_offload", "offload::start_reload", "offload::wait"} <= names


def test_misuse_is_named(store, device):
    parcel = offload_payload(store, KiB)
    with pytest.raises(ValueError, match="another store"):
        Store(device_for(device)).start_reload(parcel)
    with pytest.raises(TypeError, match="untyped_storage"):
        store.start_offload(torch.ones(1))
    with pytest.raises(ValueError, match="is on meta"):
        store.start_offload(torch.ones(1, device="meta").untyped_storage())
    parcel.release()
    with pytest.raises(OffloadError, match="released"):
        store.start_reload(parcel)


@pytest.mark.parametrize(
    ("field", "value", "error"),
    [
        ("host_bytes", -1, ValueError),
        ("disk_bytes", "1GiB", TypeError),
        ("disk_bandwidth", 0, ValueError),
        ("disk_bandwidth", float("nan"), ValueError),
        ("disk_dir", "no/such/directory", ValueError),
    ],
)
def test_a_bad_argument_is_named(device, field, value, error):
    with pytest.raises(error, match=field):
        Store(device_for(device), **{"disk_bytes": MiB, field: value})


def test_the_examples_in_the_docs_run():
    text = (Path(__file__).parents[2] / "docs/offload.md").read_text()
    examples, scope = re.findall(r"```python\n(.*?)```", text, re.DOTALL), {}
    assert examples
    for example in examples:
        exec(example, scope)
