"""The monitor's looks, margins and memory, on a machine and a clock that the tests move."""

from types import SimpleNamespace
from unittest import mock

import pytest

from recomputed import BudgetError, RecomputeScheduler
from recomputed._budget import monitor as monitor_module
from recomputed._budget.lesson import Lesson
from recomputed._budget.monitor import Monitor
from recomputed._budget.outlook import Outlook
from tests.models import Stack
from tests.support import MiB

GiB = 1024 * MiB
TICK_SECONDS = 4e-4


class Machine:
    def __init__(self):
        self.is_accelerator = self.enforces_cap = False
        self.seconds, self.nbytes, self.measurements = 0.0, GiB, 0

    def used_bytes(self):
        self.measurements += 1
        return self.nbytes

    def trim(self):
        pass

    def watched(self, spare_bytes):
        monitor = Monitor(self)
        self.outlook = Outlook()
        monitor.begin_step(self.nbytes + spare_bytes, 0, self.outlook, None, was_short=False)
        self.measurements = 0
        return monitor


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(monitor_module, "time", SimpleNamespace(perf_counter=lambda: machine.seconds))
    return machine


@pytest.mark.parametrize(
    ("is_accelerator", "spare_bytes", "measurements"),
    [(False, 20 * GiB, 1), (False, 200 * MiB, 100), (True, 20 * GiB, 100)],
)
def test_only_a_host_with_much_to_spare_is_measured_less_often(
    machine, is_accelerator, spare_bytes, measurements
):
    machine.is_accelerator = is_accelerator
    monitor = machine.watched(spare_bytes)
    reported = 0
    for _ in range(100):
        machine.seconds += TICK_SECONDS
        reported += monitor.look(0, 0)
    assert machine.measurements == reported == measurements


@pytest.mark.parametrize("bytes_per_second", [1e10, 1e11, 9e11])
def test_the_first_look_after_the_limit_is_passed_sees_it(machine, bytes_per_second):
    monitor = machine.watched(20 * GiB)
    while machine.nbytes <= monitor.total_bytes:
        machine.seconds += TICK_SECONDS
        machine.nbytes += int(bytes_per_second * TICK_SECONDS)
        monitor.look(0, 0)
    assert monitor.other_bytes == machine.nbytes


def test_a_larger_tensor_widens_the_margin_at_once(machine):
    monitor = machine.watched(20 * GiB)
    room_bytes = monitor.room_bytes
    machine.outlook.note(GiB)
    assert monitor.look(0, 1)
    assert monitor.room_bytes == room_bytes - 3 * GiB
    assert not monitor.look(0, 1)


def test_logits_count_once_at_the_turn_and_not_in_the_layers_before_them(machine):
    machine.is_accelerator = machine.enforces_cap = True
    monitor = machine.watched(59 * GiB)
    for tick in range(100):
        machine.outlook.note(16 * GiB if tick == 99 else 64 * MiB)
        monitor.look(0, tick, force=True)
    in_forward = monitor.room_bytes
    assert in_forward > 55 * GiB

    machine.outlook.enter_backward(100)
    monitor.look(0, 100)
    monitor.look(0, 101, force=True)
    assert monitor.room_bytes == in_forward - 16 * GiB
    monitor.look(0, 130, force=True)
    assert monitor.room_bytes == in_forward - 64 * MiB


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
