"""What one `with scheduler:` covers, and what it leaves behind."""

import concurrent.futures
import contextlib
import pickle
import threading
import weakref

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from recomputed import BudgetError, RecomputeScheduler, Report
from tests.models import Decoder, Stack, train
from tests.scheduler.leftovers import assert_clean
from tests.support import (
    KiB,
    assert_exact,
    assert_identical,
    assert_same_outcome,
    offloading,
    outcome,
    recomputing,
    saved_bytes,
    scheduler_with,
)

WAYS = {"recompute": recomputing, "offload": offloading, "planner": lambda: scheduler_with(200 * KiB)}


@pytest.fixture(params=WAYS)
def scheduler(request):
    with contextlib.closing(WAYS[request.param]()) as scheduler:
        yield scheduler
        assert_clean(scheduler)


@pytest.fixture
def model(device):
    return Stack().to(device)


def evicted_bytes(report):
    return report.recomputed_bytes + report.offloaded_bytes


def test_with_room_to_spare_nothing_is_evicted(model):
    report = assert_exact(model, train(128), scheduler_with(disk="1GiB"), steps=2)
    assert evicted_bytes(report) == report.disk_written_bytes == 0
    assert report.kept_bytes == saved_bytes(model, train(128))


def test_backward_after_the_block(model, scheduler):
    def step(model):
        with scheduler:
            loss = model()
        loss.backward()

    expected = outcome(model, train(128), contextlib.nullcontext())
    for _ in range(3):
        assert_identical(outcome(model, step, contextlib.nullcontext()), expected)
        assert evicted_bytes(scheduler.report())


def test_the_graphs_of_two_blocks_share_one_budget(model):
    scheduler = scheduler_with(200 * KiB)

    def step(model, context):
        with context:
            first = model()
        with context:
            second = model()
        (first * second).backward()

    plain = contextlib.nullcontext()
    assert_same_outcome(
        model, lambda model: step(model, plain), lambda model: step(model, scheduler), plain, 3, 200 * KiB
    )


def test_gradient_accumulation_in_one_block(model, scheduler):
    def step(model):
        for rows in (128, 64, 128):
            model(rows).backward()

    assert evicted_bytes(assert_exact(model, step, scheduler, steps=3))


def test_a_whole_training_loop_in_one_block(model, scheduler):
    def step(model):
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            model().backward()
            optimizer.step()

    assert evicted_bytes(assert_exact(model, step, scheduler, steps=2))


def test_two_models_in_one_step(device, scheduler):
    def step(pair):
        (pair[0]() * pair[1](96)).backward()

    pair = torch.nn.ModuleList([Stack(4), Stack(5)]).to(device)
    assert evicted_bytes(assert_exact(pair, step, scheduler, steps=3))


@pytest.mark.parametrize("no_graph", [torch.no_grad, torch.inference_mode])
def test_evaluation_between_steps_adds_nothing_and_costs_no_plan(model, no_graph):
    scheduler = scheduler_with(200 * KiB)
    for _ in range(3):
        report = assert_exact(model, train(128), scheduler)
        with scheduler, no_graph():
            model()
        assert scheduler.report() == Report()
    assert report.predicted_peak_bytes is not None


def test_a_forward_with_no_backward_frees_everything(model, scheduler):
    with scheduler:
        loss = model()
    assert evicted_bytes(scheduler.report())
    del loss
    assert_clean(scheduler)
    assert_exact(model, train(128), scheduler, steps=2)


def test_entering_again_changes_nothing(model, scheduler):
    def step(model):
        with scheduler:
            first = model()
        (first + model()).backward()

    expected = outcome(model, lambda model: (model() + model()).backward(), contextlib.nullcontext())
    assert_identical(outcome(model, step, scheduler), expected)
    report = scheduler.report()
    total = evicted_bytes(report) + report.kept_bytes + report.shared_bytes
    assert total == 2 * saved_bytes(model, train(128))


def test_another_scheduler_inside_is_refused(model, scheduler):
    def step(model):
        with pytest.raises(RuntimeError, match="inside another one's block"), scheduler_with():
            pass
        model().backward()

    assert_identical(outcome(model, step, scheduler), outcome(model, train(128), contextlib.nullcontext()))


def test_one_scheduler_on_two_threads_is_refused():
    scheduler = scheduler_with()
    with scheduler, concurrent.futures.ThreadPoolExecutor(1) as pool:
        error = pool.submit(scheduler.__enter__).exception()
    assert isinstance(error, RuntimeError) and "in use by another thread" in str(error)
    assert_clean(scheduler)


@pytest.mark.parametrize("way", WAYS)
def test_two_schedulers_on_two_threads(device, way):
    models = [Stack().to(device) for _ in range(2)]
    batch = torch.randn(128, 64, device=device)
    expected = [torch.autograd.grad(m.layers(batch).sum(), list(m.parameters())) for m in models]
    together = threading.Barrier(2, timeout=60)

    def work(model):
        with contextlib.closing(WAYS[way]()) as scheduler:
            for _ in range(5):
                with scheduler:
                    x = batch
                    for layer in model.layers:
                        together.wait()
                        x = layer(x)
                    gradients = torch.autograd.grad(x.sum(), list(model.parameters()))
            assert evicted_bytes(scheduler.report())
            return gradients

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert_identical(list(pool.map(work, models)), expected)


class Rows(Dataset):
    """Saves and unpacks a tensor in the worker, which has inherited the parent's hooks."""

    def __len__(self):
        return 4

    def __getitem__(self, index):
        x = torch.full((64,), float(index), requires_grad=True)
        # torch refuses a backward here, once the parent's engine has started a thread.
        y = x.sin().exp()
        return y.grad_fn._saved_result.detach()


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_data_loader_workers_forked_in_the_middle_of_a_step(scheduler):
    def step(model):
        loss = model()
        for batch in DataLoader(Rows(), 2, num_workers=2, multiprocessing_context="fork", timeout=60):
            loss = loss + model.layers(batch).sum()
        loss.backward()

    assert evicted_bytes(assert_exact(Stack(), step, scheduler, steps=2))


def test_a_saved_tensor_modified_in_place_raises(model, scheduler):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"), scheduler:
        y = model.layers(torch.randn(128, 64, device=model.layers[0][0].weight.device)).exp()
        y.add_(1).sum().backward()
    del y


def test_a_budget_that_cannot_be_met_says_what_would_do(device):
    model, small = Decoder().to(device), scheduler_with(4 * KiB)
    with pytest.raises(
        BudgetError, match=r"needs .* at once, but activations=4 KiB.*shrink the batch"
    ) as caught:
        assert_exact(model, train(32), small)
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.needed_bytes > 4 * KiB
    assert_clean(small)
    assert_exact(Stack(2, 8).to(device), train(8), small)


def test_following_the_errors_leads_to_a_budget_that_fits(device):
    model, tried = Decoder().to(device), [4 * KiB]
    while True:
        try:
            assert_exact(model, train(32), scheduler_with(tried[-1]), steps=3)
            break
        except BudgetError as error:
            assert error.needed_bytes > tried[-1]
            tried.append(error.needed_bytes)
    assert len(tried) <= 6
    assert tried[-1] < saved_bytes(model, train(32)) / 3


def test_a_copy_has_the_same_settings_and_no_history(model):
    scheduler = scheduler_with(200 * KiB)
    assert_exact(model, train(128), scheduler)
    copied = pickle.loads(pickle.dumps(scheduler))
    assert (copied.budget, copied.report()) == (scheduler.budget, Report())
    assert evicted_bytes(assert_exact(model, train(128), copied))


def test_a_closed_scheduler_says_so():
    scheduler = scheduler_with()
    scheduler.close()
    scheduler.close()
    with pytest.raises(RuntimeError, match="has been closed"), scheduler:
        pass


def test_a_dropped_scheduler_goes_without_the_cycle_collector(model):
    scheduler = offloading()
    assert_exact(model, train(128), scheduler, steps=2)
    store = weakref.ref(scheduler._steps.last.runtime.store)
    del scheduler
    assert store() is None


def test_the_default_budget_trains(model):
    report = assert_exact(model, train(128), RecomputeScheduler(), steps=2)
    assert report.kept_bytes and not evicted_bytes(report)
