"""Orders of events that only memory pressure at an unlucky moment brings about, played on the table."""

import contextlib

import torch
from recomputed._memory.table import Table
from recomputed._memory.values import Value

from offload import Store, device_for
from recomputed._graph.log import ValueInfo
from tests.cuda.card import reuse_freed_blocks
from tests.cuda.waits.programs import NBYTES, SIDE
from tests.support import MiB


@contextlib.contextmanager
def a_table():
    device = device_for(torch.device("cuda"))
    with Store(device, host_bytes=MiB) as store:
        table = Table(device, store, side_stream=True)
        table.streams.note_current()
        yield table


def make(table):
    value = Value.new(table.log, ValueInfo(0, "a value", NBYTES))
    table.hold_replayed(value, torch.ones(SIDE, SIDE, device="cuda").untyped_storage(), 0)
    value.saves = 1
    return value


def read(table, value):
    torch.empty(0, device="cuda").set_(value.storage).sum()
    value.read_by = table.streams.fence or value.read_by


def hold_one_back(table):
    value = make(table)
    with table.streams.on_side():
        read(table, value)
    table.free(value)


def change_stream(table):
    torch.cuda.set_stream(torch.cuda.Stream())
    table.streams.note_current()


def held_back_and_reaped():
    with a_table() as table:
        hold_one_back(table)
        table.reap()
        reuse_freed_blocks()


def held_back_and_needed():
    with a_table() as table:
        hold_one_back(table)
        assert table.free_held_back() and not table.used_bytes
        reuse_freed_blocks()


def held_back_before_a_step_on_another_stream():
    with a_table() as table:
        hold_one_back(table)
        table.streams.forget()
        change_stream(table)
        table.free_held_back()
        with torch.cuda.stream(torch.cuda.default_stream()):
            reuse_freed_blocks()


def side_block_read_before_a_step_on_another_stream():
    with a_table() as table:
        with table.streams.on_side():
            value = make(table)
        table.wait_until_readable(value)
        read(table, value)
        table.free(value)
        table.streams.forget()
        change_stream(table)
        with table.streams.on_side():
            reuse_freed_blocks()


def side_block_reused_while_backward_reads_it():
    with a_table() as table:
        with table.streams.on_side():
            value = make(table)
        table.wait_until_readable(value)
        read(table, value)
        table.free(value)
        with table.streams.on_side():
            reuse_freed_blocks()


def waited_for_half_a_replay():
    with a_table() as table:
        with table.streams.on_side():
            table.wait_until_readable(make(table))
            later = make(table)
        table.wait_until_readable(later)
        read(table, later)


def offloaded_after_a_replay_ahead():
    with a_table() as table:
        with table.streams.on_side():
            value = make(table)
        table.start_offload(value)


def _evicted_during_a_replay(end):
    before = torch.cuda.memory_allocated()
    with a_table() as table:
        value = make(table)
        with table.streams.on_side():
            table.start_offload(value)
            end(table, value)
        assert torch.cuda.memory_allocated() == before, "the source is still on the device"
        reuse_freed_blocks()


def offloaded_during_a_replay():
    _evicted_during_a_replay(Table.finish_offload)


def offload_cancelled_during_a_replay():
    _evicted_during_a_replay(Table.free)


def reloaded_during_a_replay():
    with a_table() as table:
        value = make(table)
        table.start_offload(value)
        table.finish_offload(value)
        with table.streams.on_side():
            table.start_reload(value, 0, ahead=True)
            table.finish_reload(value)
        table.wait_until_readable(value)
        read(table, value)


def interrupted_after_a_replay_ahead():
    with a_table() as table:
        hold_one_back(table)
        table.clear()
        reuse_freed_blocks()


def interrupted_during_an_offload():
    before = torch.cuda.memory_allocated()
    with a_table() as table:
        table.start_offload(make(table))
        change_stream(table)
        table.clear()
        assert torch.cuda.memory_allocated() == before, "the source is still on the device"


def interrupted_on_another_stream():
    with a_table() as table:
        value = make(table)
        change_stream(table)
        table.streams.join()
        read(table, value)
        table.clear()
        with torch.cuda.stream(torch.cuda.default_stream()):
            reuse_freed_blocks()
