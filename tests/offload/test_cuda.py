"""The CUDA device: its logic against a stand-in for torch.cuda, and the rest on a GPU."""

import contextlib
import pathlib
import re
import sys
import types
from unittest import mock

import pytest
import torch

from offload import OffloadError, Store, device_for
from offload.cuda import CudaDevice
from offload.devices import initialized_devices
from tests.offload.payloads import MiB, as_tensor, assert_reloads, offload_payload, payload

STALL_CYCLES = 200_000_000  # About a tenth of a second.


def test_overlapping_caps_never_loosen_each_other_or_the_users(monkeypatch):
    fractions = {1: 0.5}
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", fractions.__getitem__)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda f, i: fractions.update({i: f}))
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda i: types.SimpleNamespace(total_memory=100)
    )
    device = CudaDevice(1)
    loose, tight, middle = device.capped(900), device.capped(20), device.capped(30)
    for cap, fraction in [(loose, 0.5), (tight, 0.2), (middle, 0.2)]:
        cap.__enter__()
        assert fractions == {1: fraction}
    for cap, fraction in [(tight, 0.3), (loose, 0.3), (middle, 0.5)]:
        cap.__exit__(None, None, None)
        assert fractions == {1: fraction}


@pytest.mark.parametrize(("reserved_bytes", "emptied"), [(20, 0), (21, 1)])
def test_a_cap_empties_a_cache_that_is_over_it(reserved_bytes, emptied, monkeypatch):
    stand_in = mock.Mock()
    stand_in.get_per_process_memory_fraction.return_value = 1.0
    stand_in.get_device_properties.return_value.total_memory = 100
    stand_in.memory_stats_as_nested_dict.return_value = {
        "reserved_bytes": {"all": {"current": reserved_bytes}}
    }
    monkeypatch.setattr(torch, "cuda", stand_in)
    with CudaDevice(0).capped(20):
        assert stand_in.empty_cache.call_count == emptied


def test_the_current_stream_follows_the_programs_changes(monkeypatch):
    current = [0]
    monkeypatch.setattr("offload.cuda.current_cuda_stream_handle", lambda index: current[0])
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: (index, current[0]))
    device = CudaDevice(1)
    for current[0] in (0, 7, 0):
        assert device.current_stream().raw == (1, current[0])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_forked_child_does_not_get_the_slabs(monkeypatch):
    monkeypatch.setattr(torch.cuda, "cudart", lambda: types.SimpleNamespace(cudaHostRegister=lambda *_: 0))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    slab = CudaDevice(0).pin(MiB)
    mappings = pathlib.Path("/proc/self/smaps").read_text()
    flags = re.search(rf"^0*{slab.data_ptr():x}-.*?^VmFlags:(.*?)$", mappings, re.MULTILINE | re.DOTALL)[1]
    assert "dc" in flags.split()


def test_slabs_are_registered_whole_and_copied_in_part(monkeypatch):
    registered, status = {}, [0]

    def register(address, nbytes, flags):
        registered[address] = nbytes
        return status[0]

    monkeypatch.setattr(torch.cuda, "cudart", lambda: types.SimpleNamespace(cudaHostRegister=register))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    device, x = CudaDevice(0), payload(100)
    device.torch_device = torch.device("cpu")
    with torch.inference_mode():
        slab = device.pin(MiB)
    assert registered == {slab.data_ptr(): MiB} and slab.data_ptr() % 4096 == 0
    device.start_copy(slab, 4096, x.untyped_storage(), 10, 50)
    assert as_tensor(slab)[4095:4147].tolist() == [0, *x[10:60].tolist(), 0]
    status[0] = 2
    with pytest.raises(OffloadError, match="CUDA error 2"):
        device.pin(MiB)


@pytest.mark.cuda
@pytest.mark.parametrize("stalled", ["compute", "outbound", "inbound"])
@pytest.mark.parametrize("disk_bytes", [0, 256 * MiB])
@pytest.mark.parametrize("own_stream", [False, True])
def test_bytes_survive_a_stalled_stream(device, stalled, disk_bytes, own_stream):
    gpu, originals = device_for(device), [payload(4 * MiB, seed, device) for seed in range(6)]
    torch.cuda.synchronize(device)
    compute = gpu.new_stream() if own_stream else gpu.current_stream()
    store = Store(gpu, host_bytes=(8 if disk_bytes else 32) * MiB, disk_bytes=disk_bytes)
    streams = {
        "compute": compute,
        "outbound": store._route._outbound.stream,
        "inbound": store._route._inbound.stream,
    }

    def stall():
        with gpu.use_stream(streams[stalled]):
            torch.cuda._sleep(STALL_CYCLES)

    results = []
    with store, gpu.use_stream(compute):
        for round_ in range(2):  # The second reuses the pinned blocks of the first.
            stall()
            parcels = [store.start_offload((x + round_).untyped_storage()) for x in originals]
            for parcel in parcels:
                parcel.transfer.wait()
                torch.zeros_like(originals[0])  # Takes the block that was just freed.
            stall()
            for parcel in parcels:
                reload = store.start_reload(parcel)
                parcel.release()
                reload.wait()
                results.append(as_tensor(reload.storage) - round_)
    torch.cuda.synchronize(device)
    assert all(map(torch.equal, results, originals * 2))


@pytest.mark.cuda
def test_a_round_trip_does_not_block_the_host(device):
    gpu, x = device_for(device), payload(4 * MiB, device=device)
    with Store(gpu, host_bytes=16 * MiB) as store:
        store.start_reload(store.start_offload(x.untyped_storage())).synchronize()
        torch.cuda._sleep(10 * STALL_CYCLES)
        stall_over = gpu.current_stream().record()
        store.start_reload(store.start_offload(x.untyped_storage())).wait()
        assert not stall_over.query()


@pytest.mark.cuda
def test_slabs_are_pinned(device):
    gpu = device_for(device)
    slab = gpu.pin(MiB)
    assert as_tensor(slab).is_pinned()
    gpu.unpin(slab)
    assert not as_tensor(slab).is_pinned()


@pytest.mark.cuda
def test_a_cap_binds_the_allocator(device):
    gpu = device_for(device)
    torch.cuda.empty_cache()
    with gpu.capped(torch.cuda.memory_reserved(device) + 64 * MiB), pytest.raises(torch.OutOfMemoryError):
        gpu.allocate(1024 * MiB)
    gpu.allocate(1024 * MiB)
    assert gpu in initialized_devices()


@pytest.mark.cuda
def test_a_device_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    current = torch.cuda.current_device()
    with Store(device_for(torch.device("cuda", 1 - min(current, 1))), host_bytes=8 * MiB) as store:
        assert_reloads(store, offload_payload(store, 4 * MiB))
    assert torch.cuda.current_device() == current
