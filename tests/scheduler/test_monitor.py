"""The monitor's looks, margins and memory, on a machine that the tests move."""

import math
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from recomputed import BudgetError, RecomputeScheduler
from recomputed._budget.lesson import Lesson
from recomputed._budget.monitor import Monitor
from tests.models import Stack
from tests.support import MiB, scheduler_with

GiB = 1024 * MiB


class Machine:
    def __init__(self, *, is_accelerator=False):
        self.is_accelerator = self.enforces_cap = is_accelerator
        self.outlook = SimpleNamespace(largest_bytes=0, in_backward=False)

    def used_bytes(self):
        return GiB

    def trim(self):
        pass

    def watched(self, spare_bytes):
        monitor = Monitor(self, self.outlook)
        monitor.begin_step(GiB + spare_bytes, 0, self.outlook, None, was_short=False)
        return monitor


def test_a_host_with_much_to_spare_is_measured_less_often_but_before_it_could_fill_that():
    (tight, _), (roomy, _) = (Machine().watched(nbytes).next_look() for nbytes in (200 * MiB, 20 * GiB))
    assert 50 * tight < roomy < 20 * GiB / 9e11


def test_an_accelerator_is_measured_before_the_margin_is_used_up_and_never_by_the_clock():
    monitor = Machine(is_accelerator=True).watched(20 * GiB)
    seconds, nbytes = monitor.next_look()
    assert seconds == math.inf and 0 < nbytes <= monitor.margin_bytes


def test_a_larger_tensor_widens_the_margin():
    machine = Machine()
    monitor = machine.watched(20 * GiB)
    room_bytes, machine.outlook.largest_bytes = monitor.room_bytes, GiB
    monitor.look(0, 1)
    assert monitor.room_bytes == room_bytes - 3 * GiB


def test_logits_count_at_the_turn_and_not_in_the_layers_before_them():
    x, expected = torch.ones(256, requires_grad=True), {}

    def note(name):
        return lambda _: expected.update({name: step.runtime.limit.outlook.gradient_bytes(step.log.clock)})

    with scheduler_with() as scheduler:
        for layer in range(100):
            x = x.sin()
            if layer == 50:
                x.register_hook(note("a layer"))
        step, logits = scheduler._steps.last, x.repeat(1024)
        logits.register_hook(note("the logits"))
        logits.sin().sum().backward()
    assert expected == {"the logits": logits.nbytes, "a layer": x.nbytes}


def test_a_lesson_lapses_within_ten_steps_and_lasts_longer_if_the_trouble_comes_back():
    lesson, lifetimes = Lesson(), []
    for quiet_steps in (0, 0, 100):
        for _ in range(quiet_steps):
            lesson.count_step()
        lesson.learn(GiB)
        lifetimes.append(0)
        while lesson.nbytes is not None:
            lesson.count_step()
            lifetimes[-1] += 1
    assert lifetimes == [9, 33, 9]


def test_total_binds_the_host_only_once_a_step_has_stayed_there():
    model, scheduler = Stack(), RecomputeScheduler("1MiB")
    with mock.patch("recomputed._step.steps.initialized_devices", lambda: ["a GPU"]):
        with scheduler:
            model(256).backward()
        with pytest.raises(BudgetError, match="total="), scheduler:
            model(256).backward()
