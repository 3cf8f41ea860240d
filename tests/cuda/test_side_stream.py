"""When replays go ahead on the side stream, and what that may cost."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from recomputed import CheckpointPolicy
from recomputed._plan.side_stream import SideStreamTrial
from recomputed._step.host import Host
from tests.cuda.card import has_side_stream, skip_without_side_stream
from tests.cuda.waits import moves
from tests.cuda.waits.programs import NBYTES
from tests.models import Blocks, Stack, train
from tests.support import always, assert_exact, saved_bytes, scheduler_with

pytestmark = pytest.mark.usefixtures("late")

ROWS = 256
VALUE_BYTES = ROWS * 64 * 4
RECOMPUTE = always(CheckpointPolicy.PREFER_RECOMPUTE)


class Gates(Stack):
    """A stack with no matmul, as none runs on the side stream."""

    def __init__(self, layers=8):
        super().__init__(0)
        self.layers.extend(nn.Sequential(nn.LayerNorm(64), nn.GELU()) for _ in range(layers))

    def forward(self, length):
        return self.layers(torch.randn(length, 64, device="cuda")).square().mean()


def segments_of_other_streams():
    own = torch.cuda.current_stream().cuda_stream
    return [segment for segment in torch.cuda.memory_snapshot() if segment["stream"] != own]


@pytest.mark.parametrize("side_stream", [True, False])
def test_replays_go_ahead_on_it_where_the_allocator_allows(side_stream):
    model = Gates(16).cuda()
    scheduler = scheduler_with(saved_bytes(model, train(ROWS)) * 2 // 3, side_stream=side_stream)
    report = assert_exact(model, train(ROWS), scheduler, steps=2)
    if side_stream and has_side_stream():
        assert segments_of_other_streams() and report.replays_ahead > report.replays_on_demand
    else:
        assert not segments_of_other_streams() and report.replays_on_demand > report.replays_ahead == 0


@pytest.mark.parametrize(("seconds_with_it", "is_kept"), [(0.5, True), (1.0, False)])
@pytest.mark.usefixtures("stalls_ignored")
def test_steady_steps_use_it_only_if_it_was_faster(seconds_with_it, is_kept, monkeypatch):
    skip_without_side_stream()
    add = SideStreamTrial.add

    def add_a_made_up_time(trial, has_used_it, _, nbytes):
        stopwatch = SimpleNamespace(seconds=lambda: seconds_with_it if has_used_it else 1.0)
        add(trial, has_used_it, stopwatch, nbytes)

    monkeypatch.setattr(SideStreamTrial, "add", add_a_made_up_time)
    model = Gates(16).cuda()
    scheduler = scheduler_with(saved_bytes(model, train(ROWS)) * 2 // 3)
    report = assert_exact(model, train(ROWS), scheduler, steps=14)
    assert report.recomputed_bytes
    assert bool(report.replays_ahead) == is_kept


@pytest.mark.parametrize("retain_graph", [False, True])
def test_its_tensors_stay_a_small_part_of_the_budget(retain_graph):
    skip_without_side_stream()
    model, budget, sizes = Gates(32).cuda(), 40 * VALUE_BYTES, []
    scheduler = scheduler_with(budget, policy=RECOMPUTE)

    def look(_):
        sizes.append(sum(segment["allocated_size"] for segment in segments_of_other_streams()))

    for layer in model.layers:
        layer.register_forward_hook(lambda _, __, result: result.register_hook(look) and None)
    with scheduler:
        loss = model(ROWS)
        scheduler.prefetch().wait()
        loss.backward(retain_graph=retain_graph)
    # A retained graph frees nothing, so that a replay ahead may never find room.
    assert max(sizes) <= budget // 8 and (max(sizes) or retain_graph)


def test_closed_schedulers_leave_nothing_on_the_card():
    model, allocated = Stack(16).cuda(), []
    for side_stream in (False, True, True):
        budget = saved_bytes(model, train(ROWS)) * 2 // 3
        with contextlib.closing(scheduler_with(budget, side_stream=side_stream)) as scheduler:
            report = assert_exact(model, train(ROWS), scheduler, steps=2)
        assert bool(report.replays_ahead) == (side_stream and has_side_stream())
        assert not segments_of_other_streams()
        allocated.append(torch.cuda.memory_allocated())
    assert len(set(allocated)) == 1


def test_a_region_replays_on_the_programs_stream():
    model, seen = Blocks(regions=True).cuda(), []
    for layer in model.ups:
        layer.register_forward_pre_hook(lambda *_: seen.append(torch.cuda.current_stream()))
    with scheduler_with(policy=RECOMPUTE):
        model(8).backward()
    assert len(seen) > len(model.ups) and set(seen) == {torch.cuda.default_stream()}


def test_a_replay_ahead_that_is_refused_memory_is_done_on_demand(monkeypatch):
    skip_without_side_stream()
    timing, refused = Host.timing_replay, []

    def refuse_on_side(host):
        if torch.cuda.current_stream() != torch.cuda.default_stream():
            refused.append(host)
            raise torch.OutOfMemoryError
        return timing(host)

    monkeypatch.setattr(Host, "timing_replay", refuse_on_side)
    with contextlib.closing(scheduler_with(10 * VALUE_BYTES)) as scheduler:
        report = assert_exact(Gates().cuda(), train(ROWS), scheduler)
    assert refused and report.replays_on_demand > report.replays_ahead == 0


def test_a_reload_under_way_counts_once():
    before = torch.cuda.memory_allocated()
    with moves.a_table() as (table, engine):
        value = moves.make(table)
        table.start_offload(value)
        table.finish_offload(value)
        table.start_reload(value)
        assert engine.measured_bytes == torch.cuda.memory_allocated() - before == NBYTES
