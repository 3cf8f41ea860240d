"""Under a scheduler a region is a permission to replay, and the way to a budget for opaque code."""

import contextlib

import pytest
import torch
import torch.distributed

from recomputed import (
    BudgetError,
    CheckpointError,
    checkpoint,
    clear_recompute_session,
    is_recomputing,
    recompute_handle,
    recompute_handle_collector_ctx,
    recompute_session_ctx,
)
from tests import models
from tests.regions.programs import (
    TENSOR_BYTES,
    Block,
    OpaqueSine,
    Tower,
    assert_as_plain,
    batch,
    directly,
    train,
)
from tests.support import offloading, recomputing, scheduler_with


def test_with_room_to_spare_no_region_replays(device):
    scheduler = scheduler_with()
    assert assert_as_plain(Tower().to(device), train, scheduler, steps=3).replays() == [0, 0, 0, 0]
    assert scheduler.report().recomputed_bytes == 0


def test_a_region_whose_tensors_are_offloaded_does_not_replay(device):
    with contextlib.closing(offloading()) as scheduler:
        assert assert_as_plain(Tower().to(device), train, scheduler).replays() == [0, 0, 0, 0]
        assert scheduler.report().offloaded_bytes >= 12 * TENSOR_BYTES


def test_recorded_ops_are_rebuilt_without_calling_the_function(device):
    calls = []

    def program(model, call):
        calls.clear()
        model.register_forward_pre_hook(lambda *_: calls.append(None))
        call(model).backward()

    scheduler = recomputing()
    assert_as_plain(models.Stack().to(device), program, scheduler)
    assert len(calls) == 1
    assert scheduler.report().recomputed_bytes > 0


def test_regions_are_how_opaque_code_meets_a_budget(device):
    model, budget = Tower(6, depth=4, dropout=0.1).to(device), 24 * TENSOR_BYTES
    with pytest.raises(BudgetError, match=r"recomputed\.checkpoint\(\) region"), scheduler_with(budget):
        train(model, directly)
    scheduler = scheduler_with(budget)
    assert max(assert_as_plain(model, train, scheduler, within=budget).replays()) == 1
    assert_as_plain(model, train, scheduler, steps=3, within=budget)


def test_a_budget_that_holds_some_regions_replays_the_oldest(device):
    model = assert_as_plain(Tower(8, depth=4).to(device), train, scheduler_with(40 * TENSOR_BYTES))
    assert model.replays() == [1, 1, 1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize("tensors", [3, 6, 8, 10, 14, 20])
@pytest.mark.parametrize("disk", [0, "64MiB"])
def test_any_budget_is_met_exactly_or_refused(device, tensors, disk):
    with contextlib.closing(scheduler_with(tensors * TENSOR_BYTES, disk=disk)) as scheduler:
        try:
            model = Tower(depth=3, dropout=0.1).to(device)
            assert_as_plain(model, train, scheduler, steps=3, within=tensors * TENSOR_BYTES)
        except BudgetError:
            assert tensors < 8 and not disk


def test_an_outer_region_can_make_the_inputs_of_inner_ones(device):
    def program(model, call):
        def group(blocks, x):
            for block in blocks:
                x = call(block, x)
            return x

        x = batch(device)
        for start in range(0, 24, 6):
            x = call(group, model.blocks[start : start + 6], x)
        loss = x.sum()
        del x
        loss.backward()

    model, budget = Tower(24, dropout=0.1).to(device), 18 * TENSOR_BYTES
    with pytest.raises(BudgetError), scheduler_with(budget):
        train(model, checkpoint)
    scheduler = scheduler_with(budget)
    assert_as_plain(model, program, scheduler, steps=3, within=budget)


@pytest.mark.parametrize(
    "prelude",
    [
        lambda x, call: OpaqueSine.apply(OpaqueSine.apply(x * 2).exp().detach()),
        lambda x, call: call(torch.neg, x),
    ],
    ids=["a saved tensor that is let go", "an inner region that saves nothing"],
)
def test_a_region_stays_replayable_whatever_it_begins_with(device, prelude):
    def program(block, call):
        def function(x):
            prelude(x, call)
            return block(x)

        call(function, OpaqueSine.apply(batch(device))).sum().backward()

    assert assert_as_plain(Block().to(device), program, recomputing()).replays == 1


def test_an_inner_region_that_takes_a_slice(device, context):
    def program(block, call):
        def outer(x):
            return block(call(block, block(x)[41:49]) + call(block, x[9:17]))

        call(outer, block(batch(device))[32:].repeat(2, 1)[3:]).sum().backward()
        call(lambda x: call(block, x[2:5]), block(batch(device))[41:49]).sum().backward()

    assert_as_plain(Block().to(device), program, context)


def test_after_a_prefetch_backward_replays_no_region(device):
    scheduler = recomputing()

    def program(model, call):
        loss = model(call)
        if call is checkpoint:
            assert model.replays() == [0, 0, 0, 0]
            scheduler.prefetch().wait()
            assert model.replays() == [1, 1, 1, 1]
        loss.backward()

    assert assert_as_plain(Tower(dropout=0.2).to(device), program, scheduler, steps=2).replays() == [1] * 4
    report = scheduler.report()
    assert report.replays_on_demand == 0 and report.replays_ahead >= 4


def test_handles_replay_only_as_far_as_the_budget_allows(device):
    def program(model, call):
        with recompute_handle_collector_ctx() as handles:
            loss = model(call)
        for handle in handles:
            recompute_handle(handle, "s")
        for retains in (True, False):
            with recompute_session_ctx("s", retain_on_unpack=retains):
                loss.backward(retain_graph=retains)

    scheduler = scheduler_with(16 * TENSOR_BYTES)
    assert_as_plain(Tower(6, depth=4).to(device), program, scheduler, steps=2, within=16 * TENSOR_BYTES)


async def test_an_awaited_backward_replays_regions(device):
    scheduler, model = recomputing(), Tower(dropout=0.2).to(device)
    torch.manual_seed(1)
    expected = torch.autograd.grad(model(directly), list(model.parameters()))
    torch.manual_seed(1)
    async with scheduler:
        await scheduler.backward(model())
    assert all(map(torch.equal, (p.grad for p in model.parameters()), expected))
    assert model.replays() == [1, 1, 1, 1]
    scheduler.close()


@pytest.mark.parametrize("writes_input", [False, True])
def test_a_region_with_a_collective_always_replays(writes_input):
    class Reducing(Block):
        def forward(self, x):
            total = x.detach().sum()
            torch.distributed.all_reduce(total)
            return super().forward(x.add_(total) if writes_input else x + total) * 2

    def program(block, call):
        call(block, call(block, call(block, batch("cpu")))).sum().backward()

    fake = pytest.importorskip("torch.testing._internal.distributed.fake_pg")

    torch.distributed.init_process_group("fake", store=fake.FakeStore(), rank=0, world_size=2)
    try:
        for scheduler in (scheduler_with(), recomputing(), scheduler_with(7 * TENSOR_BYTES)):
            assert assert_as_plain(Reducing(), program, scheduler, steps=4).replays == 3
    finally:
        torch.distributed.destroy_process_group()


def test_a_replay_that_fails_half_way_leaves_no_tensor_unfilled(device):
    def region(x):
        factor = OpaqueSine.apply(x).detach()
        y = x * factor
        if is_recomputing() and failures:
            raise failures.pop()
        factor.data.add_(2)  # As RReLU fills its noise, after it has been saved.
        return OpaqueSine.apply(y)

    def program(model, call):
        loss = call(region, model.layers(torch.randn(128, 64, device=device))).sum()
        with contextlib.suppress(ValueError):
            torch.autograd.grad(loss, model.layers[0][0].weight, retain_graph=True)
        loss.backward()

    failures = [ValueError("once")]
    assert_as_plain(models.Stack().to(device), program, recomputing())
    assert not failures


def test_what_a_session_gives_up_is_not_rebuilt_from_a_weight_that_was_written_unseen():
    model, scheduler = models.Stack(), recomputing()
    for _ in range(3):
        with scheduler:
            checkpoint(model).backward()
    with pytest.raises(CheckpointError), scheduler:
        with recompute_handle_collector_ctx() as handles:
            loss = checkpoint(model)
        recompute_handle(handles[0], "early")
        model.layers[0][0].bias.detach().numpy()[:] += 1
        clear_recompute_session("early")
        loss.backward()
