"""A region that recorded ops can rebuild runs as plain code from its second step on."""

import contextlib
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

from recomputed import (
    checkpoint,
    clear_recompute_session,
    get_recompute_state,
    recompute_handle,
    recompute_handle_collector_ctx,
    recompute_session_ctx,
)
from recomputed._checkpoint.call import Call
from tests.regions.programs import TENSOR_BYTES, WIDTH, OpaqueSine, Tower, assert_as_plain, batch, train
from tests.scheduler.leftovers import assert_clean
from tests.support import assert_identical, recomputing, scheduler_with


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(0.1), nn.Linear(WIDTH, WIDTH))
            for _ in range(6)
        )

    def forward(self, call, after=torch.sin):
        x = batch(self.blocks[0][0].weight.device) * self.blocks[0][0].bias
        for block in self.blocks:
            x = call(lambda x, block=block: after(block(x)), x)
        return x.sum()


@contextlib.contextmanager
def counting_watched_regions():
    def counted(*args):
        calls.append(None)
        return run_forward(*args)

    calls, run_forward = [], Call.run_forward
    with mock.patch.object(Call, "run_forward", counted):
        yield lambda: len(calls)


@pytest.mark.parametrize("tensors", [12, 100])
def test_it_is_watched_once(device, tensors):
    model, scheduler = Layers().to(device), scheduler_with(tensors * TENSOR_BYTES)
    with counting_watched_regions() as count:
        for _ in range(5):
            assert_as_plain(model, train, scheduler, within=tensors * TENSOR_BYTES)
        assert count() == 6


def test_one_with_opaque_code_is_always_watched(device):
    with counting_watched_regions() as count:
        assert_as_plain(Tower().to(device), train, scheduler_with(), steps=3)
        assert count() == 3 * 4


def test_opaque_code_that_comes_late_costs_the_room_of_one_call(device):
    def with_opaque_code(model, call):
        model(call, lambda x: OpaqueSine.apply(OpaqueSine.apply(OpaqueSine.apply(x)))).backward()

    model, limit = Layers().to(device), 18 * TENSOR_BYTES
    scheduler = scheduler_with(limit)
    assert_as_plain(model, train, scheduler, steps=3)
    with counting_watched_regions() as count:
        assert_as_plain(model, with_opaque_code, scheduler, within=limit)
        assert count() == 5
        assert_as_plain(model, with_opaque_code, scheduler, within=limit)
        assert count() == 5 + 6


def test_its_handle_brings_its_tensors_back_and_its_session_frees_them(device):
    def program(model, call, clears):
        with recompute_handle_collector_ctx() as handles:
            loss = model(call)
        for handle in reversed(handles):
            recompute_handle(handle, "early")
        if clears:
            clear_recompute_session("early")
        with recompute_session_ctx("early"):
            loss.backward()

    model, scheduler, on_demand = Layers().to(device), recomputing(), {}
    assert_as_plain(model, train, scheduler)
    for clears in (False, True):
        with counting_watched_regions() as count:
            assert_as_plain(model, lambda model, call, c=clears: program(model, call, c), scheduler)
            assert count() == 0
        report = scheduler.report()
        assert report.replays_ahead
        on_demand[clears] = report.replays_on_demand
        assert_clean(scheduler)
    assert on_demand[False] == 0 < on_demand[True]


def test_its_resources_last_as_long_as_its_graph(device):
    class Resource:
        pass

    def with_resource(x):
        resources.append(weakref.ref(get_recompute_state().get_resource("key", Resource)))
        return x.sin()

    model, scheduler = Layers().to(device), scheduler_with()
    for _ in range(2):
        resources = []
        with scheduler:
            loss = model(checkpoint, with_resource)
            assert all(resource() for resource in resources)
            loss.backward()
        gc.collect()
        assert not any(resource() for resource in resources)


def test_a_function_that_overwrites_what_it_saved_gets_it_afresh_in_a_second_backward(device):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            return ctx.saved_tensors[0].data.cos_() * grad

    def gradients(block):
        torch.manual_seed(0)
        with block:
            loss = model(checkpoint, Sine.apply)
            return [torch.autograd.grad(loss, model.blocks[0][0].weight, retain_graph=True) for _ in range(2)]

    model, scheduler = Layers().to(device), scheduler_with()
    expected = gradients(contextlib.nullcontext())
    for _ in range(3):
        assert_identical(gradients(scheduler), expected)
