"""Steps with room to spare are not recorded, and the budget still holds when one of them grows."""

import contextlib
import weakref
from unittest import mock

import pytest
import torch

from recomputed import BudgetError, CheckpointError, MemoryBudget, RecomputeScheduler, checkpoint
from recomputed._record.recorder import Recorder
from tests.models import ConvNet, Decoder, EncoderDecoder, Stack, train
from tests.scheduler.leftovers import assert_clean
from tests.simulated import SimulatedAccelerator
from tests.streams.runs import move_to
from tests.support import MiB, always, assert_exact, assert_identical, outcome, saved_bytes, scheduler_with

ROWS = 128
SETTLING_STEPS = 4


@pytest.fixture
def model(device):
    return Stack().to(device)


def ops_recorded_in(model, step, scheduler):
    """Also checks that the step is exact."""
    count, run = [0], Recorder.run

    def counting(*args):
        count[0] += 1
        return run(*args)

    with mock.patch.object(Recorder, "run", counting):
        assert_exact(model, step, scheduler)
    return count[0]


def settled(model, step, times_saved=2.5, **options):
    scheduler = scheduler_with(int(times_saved * saved_bytes(model, step)), **options)
    assert_exact(model, step, scheduler, SETTLING_STEPS)
    return scheduler


def forwards(count):
    return lambda model: sum(model(ROWS) for _ in range(count)).backward()


@pytest.mark.parametrize("kind", [Decoder, EncoderDecoder, ConvNet])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_steady_step_with_room_is_not_recorded_and_reports_the_same(device, kind, autocast):
    def step(model):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            loss = model(16)
        loss.backward()

    model = kind().to(device)
    scheduler = settled(model, step, disk="64MiB" if autocast else 0)
    recorded = scheduler.report()
    assert ops_recorded_in(model, step, scheduler) == 0
    report = scheduler.report()
    for field in ("kept_bytes", "shared_bytes", "modules", "floor_bytes", "floor_cause"):
        assert getattr(report, field) == getattr(recorded, field)
    assert report.peak_activation_bytes == pytest.approx(recorded.peak_activation_bytes, rel=0.05)
    assert report.predicted_peak_bytes == pytest.approx(report.peak_activation_bytes, rel=0.05)
    assert max(nbytes for _, nbytes in report.memory) == report.peak_activation_bytes
    assert report.memory[-1][1] == 0
    assert_clean(scheduler)


def under_autocast(count):
    def step(model):
        with torch.autocast(next(model.parameters()).device.type, torch.bfloat16):
            loss = sum(model(ROWS // 4).float() for _ in range(count))
            step.limit_bytes = step.scheduler and step.scheduler._steps.last.ledger.limit_bytes
        loss.backward()

    step.scheduler = None
    return step


def test_under_autocast_a_step_with_no_tier_is_recorded(model):
    scheduler = settled(model, under_autocast(1))
    assert ops_recorded_in(model, under_autocast(1), scheduler) > 0


def test_the_weight_copies_in_autocasts_cache_count_after_a_hand_over(model):
    scheduler = settled(model, under_autocast(1), disk="64MiB")
    longer = under_autocast(2)
    longer.scheduler = scheduler
    outcome(model, longer, scheduler)
    cached_bytes = sum(2 * layer[0].weight.numel() for layer in model.layers[1:])
    assert longer.limit_bytes == scheduler.budget.activations - cached_bytes


def test_under_total_too(model):
    scheduler = RecomputeScheduler()
    assert_exact(model, train(ROWS), scheduler, SETTLING_STEPS)
    assert ops_recorded_in(model, train(ROWS), scheduler) == 0


@pytest.mark.parametrize(("times_saved", "disk", "coasts"), [(1.9, 0, False), (1.2, "64MiB", True)])
def test_what_cannot_be_offloaded_may_take_half_of_the_budget(model, times_saved, disk, coasts):
    scheduler = settled(model, train(ROWS), times_saved, disk=disk)
    assert (ops_recorded_in(model, train(ROWS), scheduler) == 0) == coasts


def test_other_lengths_coast_if_they_fit_and_report_their_own_sizes(model):
    scheduler = settled(model, train(ROWS), 4)
    kept_bytes = scheduler.report().kept_bytes
    for share in (0.5, 1.5):
        assert ops_recorded_in(model, train(int(share * ROWS)), scheduler) == 0
        assert scheduler.report().kept_bytes == share * kept_bytes


def test_a_larger_batch_is_recorded_from_its_first_saved_tensor(model):
    scheduler = settled(model, train(ROWS))
    report = assert_exact(model, train(8 * ROWS), scheduler)
    assert report.peak_activation_bytes <= scheduler.budget.activations
    assert report.recomputed_bytes > scheduler.budget.activations * 2


@pytest.mark.parametrize(("times_saved", "disk"), [(2.5, 0), (1.2, "64MiB")])
def test_a_step_that_goes_on_for_longer_stays_in_the_budget(model, times_saved, disk):
    scheduler = settled(model, train(ROWS), times_saved, disk=disk)
    report = assert_exact(model, forwards(6), scheduler)
    assert report.peak_activation_bytes <= scheduler.budget.activations
    moved_bytes = report.recomputed_bytes + report.offloaded_bytes
    assert report.kept_bytes + moved_bytes == saved_bytes(model, forwards(6))
    assert_clean(scheduler)


def test_once_a_step_has_needed_more_every_step_is_recorded(model):
    scheduler = settled(model, train(ROWS))
    assert_exact(model, forwards(6), scheduler)
    assert all(ops_recorded_in(model, train(ROWS), scheduler) for _ in range(12))


def test_after_a_harmless_surprise_it_coasts_again(model):
    scheduler = settled(model, train(ROWS), 10)
    assert ops_recorded_in(model, forwards(2), scheduler) > 0
    counts = [ops_recorded_in(model, train(ROWS), scheduler) for _ in range(8)]
    assert counts[0] > counts[-1] == 0


def test_a_step_that_fails_for_want_of_recipes_says_so_and_fits_when_run_again(model):
    def step(model):
        loss = model(ROWS)
        with torch.no_grad():
            opaque = torch.ones(budget_bytes * 3 // 4 // 4, device=loss.device)
        loss = loss + (loss * opaque).sum()
        del opaque
        loss.backward()

    scheduler = settled(model, train(ROWS), 2.1)
    budget_bytes = scheduler.budget.activations
    with pytest.raises(BudgetError) as caught:
        outcome(model, step, scheduler)
    assert "run it again" in caught.value.__notes__[0]
    assert assert_exact(model, step, scheduler).recomputed_bytes > 0


def test_a_graph_that_outlives_its_step_shares_the_budget_with_the_next(model):
    def step(model, context):
        losses = []
        for _ in range(6):
            with context:
                losses.append(model(ROWS))
        sum(losses).backward()

    scheduler = settled(model, train(ROWS))
    expected = outcome(model, lambda model: step(model, contextlib.nullcontext()), contextlib.nullcontext())
    assert_identical(outcome(model, lambda model: step(model, scheduler), contextlib.nullcontext()), expected)
    assert scheduler.report().peak_activation_bytes == pytest.approx(scheduler.budget.activations, rel=0.1)
    assert_clean(scheduler)


@pytest.mark.parametrize("kind", [Stack, ConvNet])
def test_many_forwards_and_backwards_in_one_step(device, kind):
    def accumulate(model):
        for _ in range(3):
            model(16).backward()

    model = kind().to(device)
    scheduler = scheduler_with(3 * saved_bytes(model, train(16)))
    assert_exact(model, accumulate, scheduler, SETTLING_STEPS)
    assert ops_recorded_in(model, accumulate, scheduler) == 0


def test_backward_after_the_block(model):
    scheduler = settled(model, train(ROWS))

    def step(model):
        with scheduler:
            loss = model(ROWS)
        loss.backward()

    expected = outcome(model, train(ROWS), contextlib.nullcontext())
    with mock.patch.object(Recorder, "run", side_effect=AssertionError):
        for _ in range(2):
            assert_identical(outcome(model, step, contextlib.nullcontext()), expected)
    assert scheduler.report().memory[-1][1] == 0


def test_a_policy_is_always_asked(model):
    scheduler = settled(model, train(ROWS), policy=always(None))
    assert ops_recorded_in(model, train(ROWS), scheduler) > 0


def test_a_region_that_turns_up_is_collected(model):
    def step(model):
        (model(ROWS) + sum(checkpoint(model, ROWS) for _ in range(4))).backward()

    scheduler = settled(model, train(ROWS))
    report = assert_exact(model, step, scheduler)
    assert 0 < report.peak_activation_bytes <= scheduler.budget.activations


@pytest.mark.parametrize("hands_over", [False, True])
def test_a_saved_tensor_modified_in_place_raises(model, hands_over):
    scheduler = settled(model, train(ROWS))
    seen = []
    model.layers[3].register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"), scheduler:
        loss = model(ROWS)
        with torch.no_grad():
            seen.pop().add_(1)
        (loss + model(ROWS) if hands_over else loss).backward()


def test_an_exception_frees_the_graph(model):
    scheduler = settled(model, train(ROWS))
    storages = []
    model.layers[3].register_forward_pre_hook(
        lambda _, x: storages.append(weakref.ref(x[0].untyped_storage()))
    )
    with pytest.raises(KeyError), scheduler:
        loss = model(ROWS)
        assert storages[0]() is not None
        raise KeyError
    assert storages[0]() is None
    with pytest.raises(CheckpointError, match="saved tensors are gone"):
        loss.backward()


def test_on_an_accelerator_a_hand_over_is_ordered_after_every_stream():
    model = Stack()
    expected = outcome(model, forwards(4), contextlib.nullcontext())
    with SimulatedAccelerator(progress=0) as device:
        scheduler = settled(model, train(ROWS), 1.2, host="64MiB")
        model.layers[3].register_forward_pre_hook(lambda *_: move_to(device, device.new_stream()))
        actual = outcome(model, forwards(4), scheduler)
        assert scheduler.report().offloaded_bytes > 0
    assert_identical(actual, expected)


def test_a_prefetch_hands_over_when_memory_has_been_taken(monkeypatch):
    monkeypatch.setattr("recomputed._budget.monitor._LOOK_EVERY_SECONDS", -1)

    def step(model):
        loss = model(1024)
        taken = torch.ones(10 * MiB, dtype=torch.uint8)
        scheduler.prefetch().wait()
        del taken
        loss.backward()

    model = Stack(layers=16)
    expected = outcome(model, train(1024), contextlib.nullcontext())
    with SimulatedAccelerator(progress=0):
        scheduler = RecomputeScheduler(MemoryBudget(total=18 * MiB, host="64MiB"))
        assert_exact(model, train(1024), scheduler, SETTLING_STEPS + 1)
        assert ops_recorded_in(model, train(1024), scheduler) == 0
        actual = outcome(model, step, scheduler)
        assert scheduler.report().offloaded_bytes > 0
    assert_identical(actual, expected)


def test_on_an_accelerator_that_runs_out_of_memory_it_offloads():
    model = Stack(layers=16)
    expected = outcome(model, train(1024), contextlib.nullcontext())
    with SimulatedAccelerator(progress=0, capacity_bytes=16 * MiB):
        scheduler = settled(model, train(1024), host="64MiB")
        assert ops_recorded_in(model, train(1024), scheduler) == 0
        taken = torch.ones(10 * MiB, dtype=torch.uint8)
        actual = outcome(model, train(1024), scheduler)
        assert scheduler.report().offloaded_bytes > 0
        del taken
    assert_identical(actual, expected)
