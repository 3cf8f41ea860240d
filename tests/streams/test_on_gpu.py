"""The scheduler on a real GPU. A stalled stream turns a missing wait into wrong bytes."""

import contextlib
import gc
import os
import subprocess
import sys

import pytest
import torch

from offload import device_for
from recomputed import CheckpointPolicy, MemoryBudget, RecomputeScheduler
from tests.models import Stack
from tests.streams.runs import Blocks
from tests.support import MiB, assert_exact, assert_identical, outcome, saved_bytes, scheduler_with

pytestmark = pytest.mark.cuda

STALL_CYCLES = 4_000_000  # About 2 ms, which is longer than the host takes to issue a layer.


def alternating():
    """A policy that keeps, drops and offloads in turn."""
    answers = [
        CheckpointPolicy.PREFER_SAVE,
        CheckpointPolicy.PREFER_RECOMPUTE,
        CheckpointPolicy.PREFER_CPU_OFFLOAD,
    ]

    def policy(saved):
        answers.append(answers.pop(0))
        return answers[0]

    return policy


def by_op(saved):
    """The same answers in every step, so that those can be native."""
    is_product = saved.op is torch.ops.aten.addmm.default
    return CheckpointPolicy.PREFER_CPU_OFFLOAD if is_product else CheckpointPolicy.PREFER_RECOMPUTE


def stream_of(scheduler, name, device):
    """`None` until the scheduler has made it."""
    if name == "compute":
        return device_for(device).current_stream()
    step = scheduler._steps.last
    if step is None:
        return None
    if name == "side":
        return step.table.streams._side
    return getattr(step.runtime.store._route, f"_{name}").stream


@pytest.mark.usefixtures("stalls_ignored")
def test_a_step_that_repeats_is_native(device):
    with contextlib.closing(scheduler_with(host="64MiB", policy=by_op)) as scheduler:
        report = assert_exact(Blocks(8).to(device), lambda model: model(512).backward(), scheduler, steps=4)
    assert report.path == "native" and report.recomputed_bytes and report.offloaded_bytes


@pytest.mark.parametrize("stalled", ["compute", "side", "outbound", "inbound"])
@pytest.mark.parametrize(
    "tiers", [{"host": "64MiB"}, {"host": "2MiB", "disk": "256MiB"}], ids=["host", "disk"]
)
@pytest.mark.parametrize("own_stream", [False, True], ids=["default stream", "own stream"])
def test_gradients_survive_a_stalled_stream(device, stalled, tiers, own_stream):
    gpu, model, stalls = device_for(device), Blocks(8).to(device), []
    budget = saved_bytes(model, lambda model: model(512)) // 2
    scheduler = scheduler_with(budget, policy=alternating(), **tiers)

    def stall(*_):
        if (stream := stream_of(scheduler, stalled, device)) is not None:
            stalls.append(stream)
            with gpu.use_stream(stream):
                torch.cuda._sleep(STALL_CYCLES)

    def stall_both_ways(module, args, result):
        stall()
        result.register_hook(stall)

    for layer in (*model.ups, *model.downs):
        layer.register_forward_hook(stall_both_ways)
    torch.cuda.synchronize(device)
    with (
        contextlib.closing(scheduler),
        gpu.use_stream(gpu.new_stream() if own_stream else gpu.current_stream()),
    ):
        report = assert_exact(model, lambda model: model(512).backward(), scheduler, steps=3)
    assert stalls and report.replays_ahead and report.reloads_ahead
    assert report.peak_activation_bytes <= budget


@pytest.mark.parametrize("side_stream", [True, False])
@pytest.mark.parametrize("host", [0, "1GiB"])
def test_reserved_memory_stays_within_total(device, host, side_stream):
    model = Stack(32, width=1024).to(device)

    def step(model):
        model(8192).backward()

    gc.collect()
    expected = outcome(model, step, contextlib.nullcontext())
    torch.cuda.empty_cache()
    # The step saves 2 GiB.
    total = torch.cuda.memory_reserved(device) + 1280 * MiB
    torch.empty(2 * total, dtype=torch.uint8, device=device)  # A cache that is over the limit from the start.
    scheduler = RecomputeScheduler(MemoryBudget(total=total, host=host), side_stream=side_stream)
    with contextlib.closing(scheduler):
        for _ in range(4):
            model.zero_grad()
            with scheduler:
                model(1)  # The scheduler learns its device from the first op.
                torch.cuda.reset_peak_memory_stats(device)
                torch.manual_seed(0)
                step(model)
            assert torch.cuda.max_memory_reserved(device) <= total
            assert_identical({name: p.grad for name, p in model.named_parameters()}, expected["gradients"])
    assert torch.cuda.get_per_process_memory_fraction(device) == 1


def test_a_steady_step_does_not_wait_for_the_device(device):
    model = Blocks(4).to(device)
    scheduler = scheduler_with(saved_bytes(model, lambda m: m(512)) // 2, host="64MiB", policy=alternating())
    with contextlib.closing(scheduler):
        for steady in [False] * 6 + [True]:
            try:
                if steady:
                    torch.cuda.synchronize(device)
                    torch.cuda.set_sync_debug_mode("error")
                with scheduler:
                    model(512).backward()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        report = scheduler.report()
    assert report.recomputed_bytes and report.offloaded_bytes


def test_a_model_on_a_device_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    current = torch.cuda.current_device()
    model = Blocks().to(torch.device("cuda", 1 - min(current, 1)))
    scheduler = scheduler_with(host="64MiB", policy=alternating())
    report = assert_exact(model, lambda model: model(512).backward(), scheduler, steps=2)
    assert report.recomputed_bytes and report.offloaded_bytes
    assert torch.cuda.current_device() == current


@pytest.mark.parametrize("setting", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_other_allocators_go_without_the_side_stream(device, setting):
    program = f"""
from tests.streams.test_on_gpu import *
scheduler = scheduler_with(host="64MiB", policy=by_op)
report = assert_exact(Blocks(8).to("{device}"), lambda model: model(512).backward(), scheduler, steps=4)
assert report.recomputed_bytes and not report.replays_ahead
"""
    subprocess.run(
        [sys.executable, "-c", program], env={**os.environ, "PYTORCH_CUDA_ALLOC_CONF": setting}, check=True
    )


def test_total_is_not_taken_for_the_host_when_a_step_begins_there(device):
    table, model = torch.nn.Embedding(8, 64), Stack(2, width=64).to(device)
    gc.collect()
    torch.cuda.empty_cache()
    # Less than a process with CUDA has of the host's memory.
    scheduler = RecomputeScheduler(torch.cuda.memory_reserved(device) + 192 * MiB)
    for _ in range(2):
        with scheduler:
            model.layers(table(torch.arange(8)).tanh().sin().to(device)).sum().backward()
    assert table.weight.grad.any()
