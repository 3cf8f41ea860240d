"""How often the monitor measures, by a clock that the tests move."""

from types import SimpleNamespace

import pytest

from recomputed._budget import monitor as monitor_module
from recomputed._budget.monitor import Monitor
from tests.support import MiB

GiB = 1024 * MiB
TICK_SECONDS = 4e-4


class Machine:
    def __init__(self):
        self.is_accelerator = False
        self.seconds, self.nbytes, self.measurements = 0.0, GiB, 0

    def used_bytes(self):
        self.measurements += 1
        return self.nbytes

    def trim(self):
        pass

    def watched(self, spare_bytes):
        monitor = Monitor(self)
        monitor.begin_step(self.nbytes + spare_bytes, 0, was_short=False)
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
    assert monitor.look(0, GiB)
    assert monitor.room_bytes == room_bytes - 3 * GiB
    assert not monitor.look(0, GiB)
