"""The simulator itself: it is as late and as unforgiving as it claims, and accepts correct programs."""

import threading
import weakref

import pytest
import torch

import offload
from offload.devices import initialized_devices
from tests.offload.payloads import as_tensor, payload
from tests.simulated import RaceError, SimulatedAccelerator

CPU = torch.device("cpu")
N = 4096


def copy_out(device, slab, tensor, stream):
    stream.wait_on(device.current_stream().record())
    with device.use_stream(stream):
        device.start_copy(slab, 0, tensor.untyped_storage(), 0, N)
    return stream.record()


def test_it_stands_for_the_cpu_only_inside_its_block():
    real = offload.device_for(CPU)
    with SimulatedAccelerator() as device:
        assert offload.device_for(CPU) is device
        assert initialized_devices() == [device]
    assert offload.device_for(CPU) is real
    assert device not in initialized_devices()


def test_a_model_gets_its_plain_gradients_and_leaves_no_bytes():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.GELU())
    x = torch.randn(4, 8)
    expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    with SimulatedAccelerator() as device:
        device.adopt(x, *expected, *model.parameters())
        idle = device.used_bytes()
        actual = torch.autograd.grad(model(x).sum(), list(model.parameters()))
        assert all(map(torch.equal, actual, expected))
        del actual
        assert device.used_bytes() == idle < device.peak_bytes
        assert device.host_syncs == 0


def test_a_copy_runs_only_when_it_must():
    with SimulatedAccelerator(progress=0) as device:
        slab, x = device.pin(N), payload(N)
        copied = copy_out(device, slab, x, device.new_stream())
        assert not copied.query()
        assert bytes(slab.tolist()) == b"\xff" * N
        copied.synchronize()
        assert copied.query()
        assert slab.tolist() == x.tolist()
        assert device.host_syncs == 1


def test_a_seed_fixes_the_schedule():
    def answers(seed):
        with SimulatedAccelerator(seed) as device:
            return [(torch.ones(1), device.current_stream().record().query())[1] for _ in range(40)]

    assert answers(1) == answers(1) != answers(2)
    assert 0 < sum(answers(1)) < 30


@pytest.mark.parametrize("waits", [True, False])
def test_a_source_that_is_freed_early_is_poisoned_and_flagged(waits):
    device = SimulatedAccelerator(progress=0)
    with device.attributing():
        slab, x = device.pin(N), payload(N)
        copied = copy_out(device, slab, x, device.new_stream())
        if waits:
            device.current_stream().wait_on(copied)
        del x
        torch.zeros(1)
    copied.synchronize()
    assert slab.tolist() == (payload(N).tolist() if waits else [255] * N)
    assert bool(device.races) != waits


def test_a_late_copy_into_a_freed_block_lands_in_its_next_owner():
    with pytest.raises(RaceError, match="since freed"), SimulatedAccelerator(progress=0) as device:
        slab, target = device.pin(N), device.allocate(N)
        with device.use_stream(device.new_stream()):
            device.start_copy(target, 0, slab, 0, N)
        del target
        victim = torch.zeros(N, dtype=torch.uint8)
    assert victim.tolist() == [255] * N


def test_reading_a_buffer_without_waiting_gives_wrong_bytes():
    with pytest.raises(RaceError, match="copy to the device"), SimulatedAccelerator(progress=0) as device:
        slab, stream, x = device.pin(N), device.new_stream(), payload(N)
        target = device.allocate(N)
        copy_out(device, slab, x, stream)
        with device.use_stream(stream):
            device.start_copy(target, 0, slab, 0, N)
        seen = as_tensor(target).clone()
    assert not torch.equal(seen, x)
    assert torch.equal(as_tensor(target), x)


@pytest.mark.parametrize("missing", [None, "before the read", "before the reuse"])
def test_a_block_that_crosses_streams_needs_a_wait_each_way(missing):
    device = SimulatedAccelerator(progress=0)
    with device.attributing():
        main, side = device.current_stream(), device.new_stream()
        x = torch.ones(8)
        if missing != "before the read":
            side.wait_on(main.record())
        with device.use_stream(side):
            y = x + 1
        del x
        if missing != "before the reuse":
            main.wait_on(side.record())
        torch.zeros(8)
    assert len(device.races) == (missing is not None)
    assert y.tolist() == [2] * 8


def test_launched_ops_are_checked_and_views_are_not():
    device = SimulatedAccelerator(progress=0)
    x = device.launch(torch.ops.aten.ones.default, ([8],), {})
    with device.use_stream(device.new_stream()):
        device.launch(torch.ops.aten.view.default, (x, [2, 4]), {})
        assert not device.races
        device.launch(torch.ops.aten.equal.default, (x, x), {})
    assert len(device.races) == device.host_syncs == 1


def test_it_holds_no_reference_to_a_storage():
    def use_count(tensor):
        return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)

    plain = use_count(torch.ones(1) + 1)
    with SimulatedAccelerator(progress=0) as device:
        x = payload(N) + 1
        device.current_stream().wait_on(copy_out(device, device.pin(N), x, device.new_stream()))
        assert use_count(x) == plain
        assert x.untyped_storage().resizable()
        alive = weakref.ref(x.untyped_storage())
        assert alive() is not None
        del x
        assert alive() is None


def test_the_current_stream_is_per_thread():
    device, seen = SimulatedAccelerator(), []
    with device.use_stream(device.new_stream()):
        thread = threading.Thread(target=lambda: seen.append(device.current_stream()))
        thread.start()
        thread.join()
    assert seen == [device.default_stream]


def test_an_op_that_does_not_fit_has_no_effect():
    norm, x = torch.nn.BatchNorm1d(8), torch.randn(64, 8)
    state = torch.get_rng_state()
    with SimulatedAccelerator(capacity_bytes=3000) as device:
        device.adopt(x)
        for too_big in (lambda: torch.rand(1000), lambda: norm(x), lambda: device.allocate(4000)):
            with pytest.raises(torch.OutOfMemoryError):
                too_big()
        torch.empty(10)
        with device.capped(1), pytest.raises(torch.OutOfMemoryError):
            torch.empty(10)
    assert torch.equal(torch.get_rng_state(), state)
    assert not norm.running_mean.any()
