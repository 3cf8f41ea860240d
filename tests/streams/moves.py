"""Orders of events that only memory pressure at an unlucky moment brings about, played on the table."""

import contextlib

import torch

from offload import Store
from recomputed._graph.log import ValueInfo
from recomputed._memory.table import Table
from recomputed._memory.values import Value
from tests.simulated import SimulatedAccelerator
from tests.streams.programs import NBYTES, SIDE, reuse_freed_blocks
from tests.support import MiB


@contextlib.contextmanager
def simulated_table():
    with SimulatedAccelerator(progress=0) as device, Store(device, host_bytes=MiB) as store:
        table = Table(device, store, side_stream=True)
        table.streams.note_current()
        yield device, table


def make(table):
    value = Value.new(table.log, ValueInfo(0, "a value", NBYTES))
    table.hold_replayed(value, torch.ones(SIDE, SIDE).untyped_storage(), 0)
    value.saves = 1
    return value


def read(table, value):
    torch.empty(0).set_(value.storage).sum()
    value.read_by = table.streams.fence or value.read_by


def hold_one_back(table):
    value = make(table)
    with table.streams.on_side():
        read(table, value)
    table.free(value)


def change_stream(device, table):
    device.set_stream(device.new_stream())
    table.streams.note_current()


def held_back_and_reaped():
    with simulated_table() as (_, table):
        hold_one_back(table)
        table.reap()
        reuse_freed_blocks()


def held_back_and_needed():
    with simulated_table() as (_, table):
        hold_one_back(table)
        assert table.free_held_back() and not table.used_bytes
        reuse_freed_blocks()


def held_back_before_a_step_on_another_stream():
    with simulated_table() as (device, table):
        hold_one_back(table)
        table.streams.forget()
        change_stream(device, table)
        table.free_held_back()
        with device.use_stream(device.default_stream):
            reuse_freed_blocks()


def side_block_read_before_a_step_on_another_stream():
    with simulated_table() as (device, table):
        with table.streams.on_side():
            value = make(table)
        table.wait_until_readable(value)
        read(table, value)
        table.free(value)
        table.streams.forget()
        change_stream(device, table)
        with table.streams.on_side():
            reuse_freed_blocks()


def side_block_reused_while_backward_reads_it():
    with simulated_table() as (_, table):
        with table.streams.on_side():
            value = make(table)
        table.wait_until_readable(value)
        read(table, value)
        table.free(value)
        with table.streams.on_side():
            reuse_freed_blocks()


def waited_for_half_a_replay():
    with simulated_table() as (_, table):
        with table.streams.on_side():
            table.wait_until_readable(make(table))
            later = make(table)
        table.wait_until_readable(later)
        read(table, later)


def offloaded_after_a_replay_ahead():
    with simulated_table() as (_, table):
        with table.streams.on_side():
            value = make(table)
        table.start_offload(value)


def _evicted_during_a_replay(end):
    with simulated_table() as (device, table):
        value = make(table)
        with table.streams.on_side():
            table.start_offload(value)
            end(table, value)
        assert not device.used_bytes(), "the source is still on the device"
        reuse_freed_blocks()


def offloaded_during_a_replay():
    _evicted_during_a_replay(Table.finish_offload)


def offload_cancelled_during_a_replay():
    _evicted_during_a_replay(Table.free)


def reloaded_during_a_replay():
    with simulated_table() as (_, table):
        value = make(table)
        table.start_offload(value)
        table.finish_offload(value)
        with table.streams.on_side():
            table.start_reload(value, 0, ahead=True)
            table.finish_reload(value)
        table.wait_until_readable(value)
        read(table, value)


def interrupted_after_a_replay_ahead():
    with simulated_table() as (_, table):
        hold_one_back(table)
        table.clear()
        reuse_freed_blocks()


def interrupted_during_an_offload():
    with simulated_table() as (device, table):
        table.start_offload(make(table))
        change_stream(device, table)
        table.clear()
        assert not device.used_bytes(), "the source is still on the device"


def interrupted_on_another_stream():
    with simulated_table() as (device, table):
        value = make(table)
        change_stream(device, table)
        table.streams.join()
        read(table, value)
        table.clear()
        with device.use_stream(device.default_stream):
            reuse_freed_blocks()
