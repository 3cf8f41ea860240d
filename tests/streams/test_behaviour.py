"""What the scheduler does on an accelerator, beyond being exact."""

import asyncio
import contextlib
import threading
from unittest import mock

import pytest
import torch

from recomputed import BudgetError, CheckpointPolicy, MemoryBudget, RecomputeScheduler
from recomputed._demo.decoder import DecoderSize, build_decoder
from tests.models import Stack, train
from tests.simulated import SimulatedAccelerator
from tests.streams import moves
from tests.streams.runs import Blocks, Run
from tests.support import (
    KiB,
    MiB,
    always,
    assert_exact,
    assert_identical,
    outcome,
    saved_bytes,
    scheduler_with,
)

ROWS = 256
VALUE_BYTES = ROWS * 64 * 4


@contextlib.contextmanager
def streams_made_by(device):
    made, new_stream = [], device.new_stream
    with mock.patch.object(device, "new_stream", lambda: made.append(new_stream()) or made[-1]):
        yield made


def kernels_on(stream):
    return stream.clock.get(stream, 0)


@pytest.mark.parametrize("backward", ["inside", "outside", "prefetched"])
@pytest.mark.parametrize(("tier", "policy"), [("none", "planner"), ("host", "planner"), ("host", "offload")])
def test_a_steady_step_never_blocks_the_host(tier, policy, backward):
    syncs = []
    run = Run(share=0.4, tier=tier, policy=policy, backward=backward, steps=6)
    report = run.check(lambda device, _: syncs.append(device.host_syncs))
    assert report.recomputed_bytes + report.offloaded_bytes > 0
    # Until the plan has settled it may drop a result for the first time, and that is compared on the host.
    assert syncs[5] == syncs[3]


def test_the_host_waits_when_the_pinned_pool_is_full_and_the_disk_is_next():
    syncs = []
    Run(share=0.3, tier="host and disk", policy="offload").check(
        lambda device, _: syncs.append(device.host_syncs)
    )
    assert syncs[1] > syncs[0]


@pytest.mark.parametrize("side_stream", [True, False])
def test_replays_go_ahead_on_the_side_stream(side_stream):
    model = Stack(16)
    budget = saved_bytes(model, train(ROWS)) * 2 // 3
    with SimulatedAccelerator(progress=0) as device, streams_made_by(device) as made:
        report = assert_exact(model, train(ROWS), scheduler_with(budget, side_stream=side_stream), steps=2)
    if side_stream:
        (side,) = made
        assert kernels_on(side) >= report.replays_ahead > report.replays_on_demand
    else:
        assert not made and report.replays_on_demand > report.replays_ahead == 0


@pytest.mark.parametrize("retain_graph", [False, True])
def test_the_side_streams_pool_stays_a_small_part_of_the_budget(retain_graph):
    model, budget = Stack(32), 40 * VALUE_BYTES
    scheduler = scheduler_with(budget, policy=always(CheckpointPolicy.PREFER_RECOMPUTE))

    def step(model):
        loss = model(ROWS)
        scheduler.prefetch().wait()
        loss.backward(retain_graph=retain_graph)

    with SimulatedAccelerator(progress=0) as device, streams_made_by(device) as made, scheduler:
        step(model)
    assert scheduler.report().replays_ahead
    assert sum(map(device.pool_peak_bytes, made)) <= budget // 8


def test_a_region_replays_on_the_programs_stream():
    model, seen = Blocks(regions=True), []
    scheduler = scheduler_with(policy=always(CheckpointPolicy.PREFER_RECOMPUTE))
    with SimulatedAccelerator(progress=0) as device:
        for layer in model.ups:
            layer.register_forward_pre_hook(lambda *_: seen.append(device.current_stream()))
        with scheduler:
            model(8).backward()
    assert len(seen) > len(model.ups) and set(seen) == {device.default_stream}


def test_reloads_start_ahead_of_need():
    report = Run("stack", 0.4, "host", "offload").check()
    assert report.reloads_ahead > 3 * report.reloads_on_demand


def test_when_pinning_fails_the_step_recomputes_and_warns_once():
    model = Stack()
    budget = saved_bytes(model, train(ROWS)) // 2
    scheduler = scheduler_with(budget, host=4 * MiB, policy=always(CheckpointPolicy.PREFER_CPU_OFFLOAD))
    with (
        SimulatedAccelerator(fail_pinning=True),
        pytest.warns(RuntimeWarning, match="could not pin") as caught,
    ):
        report = assert_exact(model, train(ROWS), scheduler, steps=3)
    assert len(caught) == 1
    assert report.offloaded_bytes == report.pinned_bytes == 0
    assert report.recomputed_bytes >= budget >= report.peak_activation_bytes


def plain_peak_bytes(model, step):
    with SimulatedAccelerator() as device:
        outcome(model, step, contextlib.nullcontext())
    return device.peak_bytes


@pytest.mark.parametrize("host", [0, 16 * MiB])
@pytest.mark.parametrize("kind", [Stack, Blocks])
def test_an_op_that_runs_out_of_memory_is_tried_again_after_evicting(kind, host):
    model, step = kind(12), train(ROWS)
    with SimulatedAccelerator():
        expected = outcome(model, step, contextlib.nullcontext())
    capacity_bytes = plain_peak_bytes(model, step) * 3 // 4
    with SimulatedAccelerator(capacity_bytes=capacity_bytes), pytest.raises(torch.OutOfMemoryError):
        outcome(model, step, contextlib.nullcontext())
    with SimulatedAccelerator(progress=0, capacity_bytes=capacity_bytes):
        scheduler = scheduler_with("1GiB", host=host)
        for _ in range(2):
            actual = outcome(model, step, scheduler)
            report = scheduler.report()
            assert report.recomputed_bytes + report.offloaded_bytes > 0
    assert_identical(actual, expected)


def test_an_op_that_can_never_fit_raises_torchs_own_error():
    model = Stack()
    with (
        SimulatedAccelerator(capacity_bytes=4 * MiB),
        pytest.raises(torch.OutOfMemoryError),
        scheduler_with(),
    ):
        model(ROWS).expand(4 * MiB).sin()


def test_a_replay_ahead_that_is_refused_memory_is_done_on_demand():
    model, scheduler = Stack(), scheduler_with(10 * VALUE_BYTES)
    with SimulatedAccelerator(progress=0) as device:
        launch, refused = device.launch, []

        def launch_unless_on_side(*args):
            if device.current_stream() is not device.default_stream:
                refused.append(args[0])
                raise torch.OutOfMemoryError
            return launch(*args)

        with mock.patch.object(device, "launch", launch_unless_on_side):
            report = assert_exact(model, train(ROWS), scheduler)
    assert refused and report.replays_on_demand > report.replays_ahead == 0


@pytest.mark.parametrize("policy", [None, CheckpointPolicy.PREFER_CPU_OFFLOAD])
@pytest.mark.parametrize("host", [0, 16 * MiB])
def test_total_covers_the_pools_of_all_streams(host, policy, monkeypatch):
    monkeypatch.setattr("recomputed._budget.monitor._LOOK_EVERY_SECONDS", 0)
    model, plain = Stack(24), Stack(24)
    plain.load_state_dict(model.state_dict())
    total = plain_peak_bytes(model, train(ROWS)) * 2 // 3
    scheduler = RecomputeScheduler(MemoryBudget(total=total, host=host), policy=always(policy))
    with SimulatedAccelerator(progress=0) as device, streams_made_by(device) as made:
        for _ in range(5):
            torch.manual_seed(0)
            with scheduler:
                model(ROWS).backward()
    report = scheduler.report()
    assert report.peak_activation_bytes > total // 3 or policy
    assert sum(map(device.pool_peak_bytes, [device.default_stream, *made])) <= total
    for _ in range(5):
        torch.manual_seed(0)
        plain(ROWS).backward()
    assert_identical([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])


def test_reloads_under_way_count_once_and_the_side_streams_idle_pool_counts_too():
    with moves.simulated_table() as (device, table):
        value = moves.make(table)
        table.start_offload(value)
        table.finish_offload(value)
        table.start_reload(value, 0, ahead=True)
        assert table.measured_bytes == device.used_bytes() == value.nbytes
        with table.streams.on_side():
            ahead = moves.make(table)
        table.free(ahead)
        assert device.used_bytes() - table.measured_bytes == ahead.nbytes
        table.give_up_side_pool()
        assert table.measured_bytes == device.used_bytes()


def test_a_host_that_runs_ahead_still_follows_the_plan():
    workload = build_decoder(DecoderSize(3, 256, 704, heads=4, vocabulary=64, sequences=2, length=256))
    budget = workload.saved_bytes() // 2

    def steady_step(progress):
        scheduler = scheduler_with(budget, host=64 * MiB)
        with SimulatedAccelerator(progress=progress) as device, contextlib.closing(scheduler):
            for _ in range(3):
                with scheduler:
                    workload.forward().backward()
                device.synchronize()
        report = scheduler.report()
        return report.recomputed_bytes, report.offloaded_bytes

    recomputed_bytes, offloaded_bytes = steady_step(progress=0)
    assert offloaded_bytes and (recomputed_bytes, offloaded_bytes) == steady_step(progress=1)


def test_a_total_that_the_weights_fill_is_a_budget_error():
    model = Stack()
    with SimulatedAccelerator() as device, pytest.raises(BudgetError, match="total="):
        device.adopt(*model.parameters())
        with RecomputeScheduler(f"{device.used_bytes() + VALUE_BYTES} bytes"):
            model(ROWS).backward()


def test_an_async_backward_leaves_the_devices_autograd_thread_to_other_tasks():
    weight, shares_threads = torch.ones(4, requires_grad=True), []
    scheduler = scheduler_with()

    async def step():
        async with scheduler:
            y = weight.exp()
            y.register_hook(lambda _: shares_threads.append(torch.autograd.is_multithreading_enabled()))
            await scheduler.backward(y.sum())

    asyncio.run(step())
    assert shares_threads == [False]


def test_an_async_hook_that_blocks_does_not_hold_up_the_disk():
    scheduler = scheduler_with(100 * KiB, disk="64MiB", policy=always(CheckpointPolicy.PREFER_CPU_OFFLOAD))
    backward_is_over, waits = threading.Event(), []

    async def hook(event):
        waits.append(backward_is_over.wait(60))

    scheduler.register_prefetch_hook(hook)
    with scheduler:
        Stack()().backward()
        backward_is_over.set()
    assert len(waits) > 4 and all(waits)
