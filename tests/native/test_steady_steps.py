"""A step that repeats runs in C++, and does what the ledger did."""

import asyncio
import contextlib
import logging
import random
import weakref
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from recomputed import CheckpointPolicy, RecomputeScheduler
from recomputed._compat import settings
from recomputed._graph.rows import ROW_LENGTH, Row
from recomputed._plan.pattern import Pattern
from recomputed._record.ops import describe
from recomputed._record.recorder import Recorder
from recomputed._step.native_run import NativeRun
from tests.models import ConvNet, Decoder, Stack, train
from tests.native.programs import CASES, SETTLING_STEPS, assert_step_is_exact
from tests.scheduler.leftovers import assert_clean
from tests.support import always, assert_exact, assert_identical, outcome, saved_bytes, scheduler_with

RECOMPUTE = always(CheckpointPolicy.PREFER_RECOMPUTE)


@pytest.mark.parametrize("name", CASES)
def test_no_op_reaches_python_and_the_report_is_the_same(name, device):
    case = CASES[name]
    with case.settled(device) as (model, scheduler):
        with mock.patch.object(Recorder, "run", side_effect=AssertionError):
            native = assert_step_is_exact(model, case.step, scheduler)
        assert_clean(scheduler)
        with mock.patch.object(NativeRun, "begin", return_value=None):
            python = assert_step_is_exact(model, case.step, scheduler)
    assert (native.path, python.path) == ("native", "python")
    assert native.memory[-1][1] == 0
    fields = ["shared_bytes", "limit_bytes"]
    if not case.disk:  # What the ledger does with a disk depends on when the writes end.
        fields += [
            "predicted_peak_bytes",
            "kept_bytes",
            "recomputed_bytes",
            "modules",
            "replays_on_demand",
            "floor_bytes",
            "floor_cause",
        ]
    assert [getattr(native, field) for field in fields] == [getattr(python, field) for field in fields]


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        op = describe(func)
        if not (op.is_view or op.wraps_memory):
            self.ops.append(op.index)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", [Decoder, ConvNet])
def test_both_paths_write_the_same_log_and_it_has_every_op(kind, device):
    def events(log):
        rows = [tuple(log.rows[at : at + ROW_LENGTH]) for at in range(0, len(log.rows), ROW_LENGTH)]
        return [row for row in rows if row[0] <= Row.TENSOR]

    model, scheduler = kind().to(device), scheduler_with()
    assert assert_exact(model, train(16), scheduler, 3).path == "native"
    native = scheduler._steps.last
    native.hand_over()
    with mock.patch.object(NativeRun, "begin", return_value=None):
        assert_exact(model, train(16), scheduler)
    assert events(native.log) == events(scheduler._steps.last.log)

    with Counting() as mode:
        model(16)
    logged = [row[1] for row in events(native.log) if row[0] == Row.CALL]
    # Backward begins with one more, and the step with its first tensor that needs a gradient.
    assert len(mode.ops) - 4 <= len(logged) and logged[:-1] == mode.ops[-len(logged) + 1 :]


def test_under_a_mode_of_the_users(device):
    def step(model):
        with Counting():
            loss = model(16)
        loss.backward()

    assert assert_exact(Decoder().to(device), step, scheduler_with(policy=RECOMPUTE), 3).path == "native"


def test_under_total(device):
    assert assert_exact(Stack().to(device), train(128), RecomputeScheduler(), 3).path == "native"


def test_in_a_task_while_another_runs_ops(device):
    model, scheduler = Stack().to(device), scheduler_with(policy=RECOMPUTE)

    async def train_once(model):
        async with scheduler:
            x = model.layers[:4](torch.ones(8, 64, device=device))
            await asyncio.sleep(0)
            model.layers[4:](x).sum().backward()

    async def both(model):
        async def other():
            torch.ones(3, requires_grad=True).exp().sum().backward()

        await asyncio.gather(train_once(model), other())

    plain = contextlib.nullcontext()
    expected = outcome(model, lambda m: m.layers(torch.ones(8, 64, device=device)).sum().backward(), plain)
    for _ in range(3):
        assert_identical(outcome(model, lambda model: asyncio.run(both(model)), plain), expected)
    assert scheduler.report().path == "native"


def test_with_backward_after_the_block_and_a_branch_that_outlives_its_step(device):
    model, scheduler, kept = Stack().to(device), scheduler_with(policy=RECOMPUTE), []

    def step(model, scope):
        with scope:
            loss, unused = model(32), model.layers[0](torch.ones(4, 64, device=device))
        kept[:] = [unused]
        loss.backward()

    plain = contextlib.nullcontext()
    for _ in range(4):
        actual, survivor = outcome(model, lambda model: step(model, scheduler), plain), kept.pop()
        assert_identical(actual, outcome(model, lambda model: step(model, plain), plain))
        kept[:] = [survivor]
        del survivor
    assert scheduler.report().path == "native"


def test_lengths_that_vary_stay_native_and_are_not_planned_again(device, caplog):
    model, lengths = Decoder(3).to(device), random.Random(0)
    scheduler = scheduler_with(saved_bytes(model, train(16)) // 2)
    for length in [16] * 4 + [*range(16, 8, -1)] * 2:
        assert_step_is_exact(model, train(length), scheduler)
    with caplog.at_level(logging.DEBUG, "recomputed"):
        reports = [assert_step_is_exact(model, train(lengths.randint(9, 16)), scheduler) for _ in range(12)]
    assert {report.path for report in reports} == {"native"}
    assert len({report.kept_bytes + report.recomputed_bytes for report in reports}) > 3
    assert not caplog.records


def test_a_short_batch_does_not_recompute_for_a_long_one(device):
    model = Stack().to(device)
    scheduler = scheduler_with(saved_bytes(model, train(128)) // 2)
    assert assert_exact(model, train(128), scheduler, SETTLING_STEPS).recomputed_bytes
    for rows in (32, 128, 32):
        assert bool(assert_step_is_exact(model, train(rows), scheduler).recomputed_bytes) == (rows == 128)
    assert scheduler.report().path == "native"


def test_a_plan_that_stalled_is_replaced_in_one_python_step(device):
    case = CASES["writes and disk"]
    with case.settled(device) as (model, scheduler):
        # A step is learned from when the next one begins.
        with mock.patch.object(Pattern, "take_stalls", return_value=True):
            assert assert_step_is_exact(model, case.step, scheduler).path == "python"
        assert assert_step_is_exact(model, case.step, scheduler).path == "native"


def test_a_late_long_branch_does_not_slow_the_steps_after_it(device):
    def towers(rows):
        return lambda model: (model(128) + model(rows)).backward()

    model = Stack().to(device)
    scheduler = scheduler_with(int(1.5 * saved_bytes(model, train(128))))
    assert assert_exact(model, towers(256), scheduler, SETTLING_STEPS).recomputed_bytes
    report = assert_exact(model, towers(8), scheduler, 8)
    assert (report.path, report.recomputed_bytes) == ("native", 0)


def test_what_is_dropped_is_really_freed(device):
    model, storages = Stack().to(device), []
    scheduler = scheduler_with(policy=RECOMPUTE)
    for layer in model.layers:
        layer[0].register_forward_hook(lambda *call: storages.append(weakref.ref(call[2].untyped_storage())))
    for _ in range(3):
        storages.clear()
        with scheduler:
            loss = model(128)
            alive = sum(storage() is not None for storage in storages)
            loss.backward()
    # The program lets go of the last one after the last tensor is saved.
    assert (scheduler.report().path, alive) == ("native", 1)


@pytest.mark.parametrize("setting", range(len(settings.GENERAL_SETTINGS + settings.HOST_SETTINGS)))
def test_every_setting_is_noticed(setting):
    read, write = (settings.GENERAL_SETTINGS + settings.HOST_SETTINGS)[setting]
    before = read()
    others = {torch.float32: torch.float64, "highest": "medium", "none": "bf16", "ieee": "bf16"}
    other = not before if isinstance(before, bool) else others.get(before) or before + 1
    model, scheduler, seen = Stack(), scheduler_with(policy=RECOMPUTE), []
    everything = settings.Settings(settings.GENERAL_SETTINGS + settings.HOST_SETTINGS)
    assert_exact(model, train(8), scheduler, 2)
    run_as_before = NativeRun.run_as_before

    def spy(native, op, values, *rest):
        seen.append(values[setting])
        run_as_before(native, op, values, *rest)

    with mock.patch.object(NativeRun, "run_as_before", spy), everything.applied(everything.read()), scheduler:
        loss = model(8)
        gradient = torch.ones_like(loss)
        try:
            write(other)
        except RuntimeError as error:
            pytest.skip(str(error))
        loss.backward(gradient)
    assert set(seen) == {before}
