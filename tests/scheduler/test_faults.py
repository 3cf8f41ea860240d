"""A step under a failing disk, an exception or Ctrl-C: exact or loud, and the next one is exact."""

import collections
import contextlib
import ctypes
import errno
import gc
import os
import signal
import sys
import threading
import warnings
import weakref

import pytest
import torch

import recomputed
from offload import OffloadError
from recomputed import BudgetError
from recomputed import CheckpointPolicy as Policy
from recomputed._step.hooks import current_block
from tests.models import Decoder, Stack, train
from tests.offload.faults import failing, instant_disk, short
from tests.regions.programs import OpaqueSine
from tests.scheduler.leftovers import assert_clean
from tests.support import (
    always,
    assert_exact,
    assert_identical,
    offloading,
    outcome,
    recomputing,
    scheduler_with,
)

TENSOR = 128 * 64 * 4
WRITE_FAULTS = {
    "full disk": lambda: failing("grow", errno.ENOSPC),
    "failed write": lambda: failing("write"),
    "late failed write": lambda: failing("write", errno.ENOSPC, after=2),
    "short write": lambda: short("write"),
}
READ_FAULTS = {
    "failed read": lambda: failing("read"),
    "late failed read": lambda: failing("read", after=2),
    "short read": lambda: short("read"),
}


def opaque_step(model):
    x = torch.randn(128, 64)
    for layer in model.layers:
        x = OpaqueSine.apply(layer[0](x))
    x.sum().backward()


def spilling(disk="1GiB", policy=Policy.PREFER_CPU_OFFLOAD):
    return scheduler_with(8 * TENSOR, disk=disk, policy=always(policy))


@contextlib.contextmanager
def warned_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert [str(warning.message)[:28] for warning in caught] == ["Offloading has stopped short"]


@pytest.mark.parametrize("fault", WRITE_FAULTS)
def test_after_a_write_fault_the_step_goes_on_by_recomputing(fault):
    scheduler = spilling()
    with warned_once(), WRITE_FAULTS[fault]():
        report = assert_exact(Stack(layers=16), train(128), scheduler, steps=3, within=8 * TENSOR)
    assert report.recomputed_bytes
    assert_clean(scheduler)


def test_a_tier_at_its_cap():
    with warned_once():
        report = assert_exact(Stack(layers=16), train(128), spilling(disk=6 * TENSOR), steps=3)
    assert report.recomputed_bytes and 0 < report.offloaded_bytes <= 6 * TENSOR


@pytest.mark.filterwarnings("ignore:Offloading has stopped short")
@pytest.mark.parametrize("fault", WRITE_FAULTS)
def test_a_write_fault_with_nothing_else_that_fits(fault):
    scheduler = spilling()
    with WRITE_FAULTS[fault](), pytest.raises(BudgetError, match="Offloading has failed"):
        outcome(Stack(layers=16), opaque_step, scheduler)
    assert_clean(scheduler)
    assert_exact(Stack(layers=16), train(128), scheduler)


@pytest.mark.filterwarnings("ignore:Offloading has stopped short")
@pytest.mark.parametrize("fault", ["full disk", "failed write", "short write"])
@pytest.mark.parametrize("policy", [Policy.PREFER_CPU_OFFLOAD, None])
def test_a_step_that_needs_the_disk_fits_again_once_it_works(fault, policy):
    model, scheduler = Stack(layers=16), spilling(policy=policy)
    with WRITE_FAULTS[fault]():
        for _ in range(3):  # The disk is tried at the second step, and is due again at the fourth.
            with pytest.raises(BudgetError):
                outcome(model, opaque_step, scheduler)
    assert assert_exact(model, opaque_step, scheduler, steps=4).offloaded_bytes
    assert_clean(scheduler)


@pytest.mark.parametrize("fault", READ_FAULTS)
def test_after_a_read_fault_the_value_is_rebuilt(fault):
    def policy(saved):
        return Policy.MUST_SAVE if saved.op is None else Policy.PREFER_CPU_OFFLOAD

    def step(model):
        x = model.layers[0][0].weight.repeat(2, 1)
        model.layers(x).sum().backward()

    scheduler = scheduler_with(8 * TENSOR, disk="1GiB", policy=policy)
    with warned_once(), READ_FAULTS[fault]():
        report = assert_exact(Stack(layers=16), step, scheduler, steps=2, within=8 * TENSOR)
    assert report.replays_on_demand
    assert_clean(scheduler)


@pytest.mark.filterwarnings("ignore:Offloading has stopped short")
@pytest.mark.parametrize("fault", READ_FAULTS)
def test_a_value_that_is_lost_for_good_is_an_error(fault):
    scheduler = spilling()
    with READ_FAULTS[fault](), pytest.raises(OffloadError, match="could not be read back"):
        outcome(Stack(layers=16), opaque_step, scheduler)
    assert_clean(scheduler)
    assert_exact(Stack(layers=16), train(128), scheduler)


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("place", ["forward", "backward"])
@pytest.mark.parametrize("policy", [Policy.PREFER_RECOMPUTE, Policy.PREFER_CPU_OFFLOAD, None])
def test_an_exception_leaves_nothing_even_while_its_traceback_lives(device, error, place, policy):
    def fail(*args):
        raise error

    def step(model):
        middle = model.layers[4]
        (middle.register_forward_hook if place == "forward" else middle.register_full_backward_hook)(fail)
        model().backward()

    model, scheduler = Stack().to(device), spilling(policy=policy)
    with pytest.raises(error) as caught:
        outcome(model, step, scheduler)
    assert_clean(scheduler)
    assert_exact(model, train(128), scheduler, steps=2)
    del caught


def test_a_graph_from_a_failed_step_is_loud():
    scheduler = spilling()
    with contextlib.suppress(ZeroDivisionError), scheduler:
        loss = Stack()()
        raise ZeroDivisionError
    with pytest.raises(recomputed.CheckpointError, match="Run the forward again"):
        loss.backward()


@pytest.mark.parametrize("policy", [Policy.PREFER_RECOMPUTE, Policy.PREFER_CPU_OFFLOAD, None])
def test_ctrl_c_during_a_kernel_of_backward(policy):
    # A hook written in C, so that the next Python code to run is the library's own.
    send_ctrl_c = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.py_object)(
        ("PyErr_SetInterrupt", ctypes.pythonapi)
    )

    def step(model):
        middle = model.layers[:4](torch.randn(128, 64))
        middle.grad_fn.register_hook(send_ctrl_c)
        model.layers[4:](middle).sum().backward()

    model, scheduler = Stack(), spilling(policy=policy)
    with pytest.raises(KeyboardInterrupt):
        outcome(model, step, scheduler)
    assert_clean(scheduler)
    assert_exact(model, train(128), scheduler)


class CtrlC:
    """Raises on entry to a function of the library, where Python would run a signal handler."""

    def __init__(self, site=None, visit=0):
        #: How often each function was entered from each line.
        self.visits = collections.Counter()
        self._at = site, visit

    def __call__(self, frame, event, argument):
        # Nothing can guard the very entry of a `with` statement's exit. A tracer that raises as a generator
        # is closed skips its `try`, which a signal does not.
        is_ours = frame.f_globals["__name__"].startswith(("recomputed", "offload"))
        if is_ours and frame.f_code.co_name not in ("__exit__", "_finalize"):
            caller = frame.f_back
            site = frame.f_code.co_qualname, frame.f_lineno, caller.f_code.co_qualname, caller.f_lineno
            self.visits[site] += 1
            if (site, self.visits[site]) == self._at:
                raise KeyboardInterrupt

    def during(self, step, scheduler):
        sys.settrace(self)
        try:
            with scheduler:
                step()
        finally:
            sys.settrace(None)


def offload_matmuls(saved):
    return Policy.PREFER_CPU_OFFLOAD if "mm" in str(saved.op) else Policy.PREFER_RECOMPUTE


@pytest.mark.parametrize(
    ("activations", "policy"), [("100KiB", offload_matmuls), ("100KiB", None), ("1GiB", None)]
)
def test_ctrl_c_at_every_call_site(activations, policy, monkeypatch):
    # Python drops what a finalizer raises. pytest would keep it, and with it the frames' saved tensors.
    monkeypatch.setattr(sys, "unraisablehook", lambda unraisable: None)
    model = Decoder(layers=1)
    scheduler = scheduler_with(activations, disk="1GiB", policy=policy)
    expected = outcome(model, train(16), contextlib.nullcontext())
    for _ in range(5):
        survey = CtrlC()
        survey.during(lambda: model(16).backward(), scheduler)
    interrupted = 0
    for site, visits in survey.visits.items():
        try:
            CtrlC(site, (visits + 1) // 2).during(lambda: model(16).backward(), scheduler)
        except KeyboardInterrupt:
            interrupted += 1
        assert_clean(scheduler)
        model.zero_grad()
        assert_identical(outcome(model, train(16), scheduler), expected)
    assert interrupted > len(survey.visits) / 2


def test_ctrl_c_inside_the_engine_leaks_no_weight():
    def policy(saved):
        if next(answers, None) is None:
            raise KeyboardInterrupt
        return Policy.PREFER_RECOMPUTE

    model, answers = Stack(), iter(range(1, 9))
    weight = weakref.ref(model.layers[0][0].weight)
    with contextlib.suppress(KeyboardInterrupt), scheduler_with(policy=policy):
        model(128)
    del model
    gc.collect()
    assert weight() is None


def test_a_hook_that_leads_to_its_scheduler_does_not_keep_it_alive():
    class Trainer:
        def __init__(self):
            self.scheduler = recomputing()
            self.scheduler.register_prefetch_hook(lambda event: self)

    trainer = Trainer()
    assert_exact(Stack(), train(128), trainer.scheduler)
    trainer = weakref.ref(trainer)
    gc.collect()
    assert trainer() is None


def test_a_step_that_has_failed_saves_nothing_more():
    model, scheduler = Stack(), recomputing()
    with scheduler:
        model(128)
        current_block().abandon()  # As after a mismatch on a GPU, whose error the program has caught.
        with pytest.raises(recomputed.CheckpointError, match="Leave the `with` block"):
            model(128)
    assert_clean(scheduler)
    assert_exact(model, train(128), scheduler)


def test_a_value_whose_read_fails_is_not_rebuilt_from_a_weight_that_was_written_unseen():
    model = Stack()
    with (
        contextlib.closing(offloading()) as scheduler,
        instant_disk(),
        warnings.catch_warnings(action="ignore"),
        pytest.raises(OffloadError, match="could not be read back"),
        scheduler,
    ):
        loss = model(128)
        model.layers[0][0].bias.detach().numpy()[:] += 1
        with failing("read"):
            loss.backward()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_while_another_thread_is_in_the_engine_can_leave_the_block():
    def hold_lock():
        is_held.set()
        may_end.wait()

    is_held, may_end, child = threading.Event(), threading.Event(), None
    model, scheduler = Stack(), recomputing()
    try:
        with scheduler:
            model(128)
            holder = threading.Thread(target=current_block().step.engine.run, args=[hold_lock])
            holder.start()
            is_held.wait()
            if child := os.fork():
                may_end.set()
            else:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(60)  # A hang ends in another status.
        scheduler.prefetch().wait()
        scheduler.report()
    finally:
        if child == 0:
            os._exit(int(sys.exc_info()[0] is not None))
    holder.join()
    assert os.waitpid(child, 0)[1] == 0
