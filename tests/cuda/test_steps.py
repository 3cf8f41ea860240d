"""What the scheduler does on CUDA, beyond being exact."""

import contextlib
import os
import subprocess
import sys

import pytest
import torch

from recomputed import RecomputeScheduler
from tests import software_gpu
from tests.cuda.card import other_card
from tests.cuda.policies import by_op, in_turn
from tests.cuda.runs import Run
from tests.models import Blocks, Stack, train
from tests.support import MiB, assert_exact, saved_bytes, scheduler_with


@pytest.mark.software_gpu
@pytest.mark.parametrize("backward", ["inside", "outside", "prefetched"])
@pytest.mark.parametrize(("tier", "policy"), [("none", "planner"), ("host", "planner"), ("host", "offload")])
def test_a_steady_step_blocks_the_host_only_to_check_replays(tier, policy, backward):
    waits = []
    run = Run(share=0.4, tier=tier, policy=policy, backward=backward, steps=6)
    report = run.check(lambda _: waits.append(software_gpu.host_waits()))
    assert report.recomputed_bytes + report.offloaded_bytes > 0
    # Until the plan has settled it may drop a result for the first time, and that is compared on the host.
    # After the block the program may write a weight unseen, so that backward ends by comparing checksums.
    assert waits[5] - waits[3] == 2 * (backward == "outside" and report.recomputed_bytes > 0)


def test_torchs_own_watch_sees_no_wait_in_a_steady_step():
    model = Blocks(4).cuda()
    scheduler = scheduler_with(saved_bytes(model, lambda m: m(128)) // 2, host="64MiB", policy=in_turn())
    with contextlib.closing(scheduler):
        for mode in ["default"] * 6 + ["error"]:
            try:
                torch.cuda.set_sync_debug_mode(mode)
                with scheduler:
                    model(128).backward()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        report = scheduler.report()
    assert report.recomputed_bytes and report.offloaded_bytes


@pytest.mark.software_gpu
def test_the_host_waits_when_the_pinned_pool_is_full_and_the_disk_is_next():
    waits = []
    run = Run(share=0.3, tier="host and disk", policy="offload")
    run.check(lambda _: waits.append(software_gpu.host_waits()))
    assert waits[1] > waits[0]


def test_reloads_start_ahead_of_need():
    report = Run("stack", 0.4, "host", "offload").check()
    assert report.reloads_ahead > 3 * report.reloads_on_demand


@pytest.mark.software_gpu
@pytest.mark.usefixtures("stalls_ignored")
def test_a_host_that_runs_ahead_still_follows_the_plan(monkeypatch):
    # Without times the plan rests on sizes alone, so both runs get the same one.
    monkeypatch.setattr("offload.cuda._CudaStopwatch.seconds", lambda _: None)
    # On so slow a card a transfer beats a matmul.
    monkeypatch.setattr("offload.cuda.CudaDevice.flops_per_second", 1e11)
    model = Stack(8, width=512).cuda()
    budget = saved_bytes(model, train(256)) // 2

    def steady_step(lag_percent):
        scheduler = scheduler_with(budget, host=64 * MiB)
        with software_gpu.lagging(lag_percent), contextlib.closing(scheduler):
            report = assert_exact(model, train(256), scheduler, steps=3)
        return report.recomputed_bytes, report.offloaded_bytes

    recomputed_bytes, offloaded_bytes = steady_step(100)
    assert offloaded_bytes and (recomputed_bytes, offloaded_bytes) == steady_step(0)


@pytest.mark.usefixtures("late")
def test_a_model_on_a_card_that_is_not_the_current_one():
    current, model = torch.cuda.current_device(), Blocks().to(other_card())
    with contextlib.closing(scheduler_with(host="64MiB", policy=by_op)) as scheduler:
        report = assert_exact(model, train(32), scheduler, steps=4)
    assert report.recomputed_bytes and report.offloaded_bytes
    assert torch.cuda.current_device() == current
    assert torch.cuda.max_memory_allocated(current) == torch.cuda.memory_allocated(current)


def test_total_is_not_taken_for_the_host_when_a_step_begins_there():
    table, model = torch.nn.Embedding(8, 64), Stack(2, width=64).cuda()
    # Less than a process with CUDA has of the host's memory.
    scheduler = RecomputeScheduler(torch.cuda.memory_reserved() + 192 * MiB)
    for _ in range(2):
        with scheduler:
            model.layers(table(torch.arange(8)).tanh().sin().cuda()).sum().backward()
    assert table.weight.grad.any()


@pytest.mark.skipif(software_gpu.IS_PRESENT, reason="the software GPU has no cudaMallocAsync")
def test_cuda_malloc_async_goes_without_the_side_stream(device):
    program = f"""
from tests.cuda.test_steps import *
scheduler = scheduler_with(total="90%", host="64MiB", policy=by_op)
report = assert_exact(Blocks(8).to("{device}"), train(512), scheduler, steps=4)
assert report.recomputed_bytes and not report.replays_ahead
"""
    settings = {**os.environ, "PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    subprocess.run([sys.executable, "-c", program], env=settings, check=True)
