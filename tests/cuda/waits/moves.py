"""Orders of events that only memory pressure at an unlucky moment brings about, played on the table."""

import contextlib

import torch

from recomputed._native import build
from tests.cuda.card import reuse_freed_blocks
from tests.cuda.waits.programs import SIDE
from tests.support import MiB, scheduler_with


@contextlib.contextmanager
def a_table():
    """The engine's single moves, and the engine."""
    with contextlib.closing(scheduler_with(host=MiB)) as scheduler:
        step = scheduler._steps.begin(torch.device("cuda"))
        table = build.load().Moves(step.native)
        table.note_stream()
        yield table, step.engine


def make(table):
    return table.hold(torch.ones(SIDE, SIDE, device="cuda").untyped_storage())


def make_on_side(table):
    made = []
    table.on_side(lambda: made.append(make(table)))
    return made[0]


def read(table, value):
    torch.empty(0, device="cuda").set_(table.read(value)).sum()


def hold_one_back(table):
    value = make(table)
    table.on_side(lambda: read(table, value))
    table.free(value)


def change_stream(table):
    torch.cuda.set_stream(torch.cuda.Stream())
    table.note_stream()


def held_back_and_reaped():
    with a_table() as (table, _):
        hold_one_back(table)
        assert not table.reap()
        reuse_freed_blocks()


def held_back_and_needed():
    with a_table() as (table, engine):
        hold_one_back(table)
        assert table.free_held_back() and not engine.used_bytes
        reuse_freed_blocks()


def held_back_before_a_step_on_another_stream():
    with a_table() as (table, _):
        hold_one_back(table)
        table.forget_streams()
        change_stream(table)
        table.free_held_back()
        with torch.cuda.stream(torch.cuda.default_stream()):
            reuse_freed_blocks()


def side_block_read_before_a_step_on_another_stream():
    with a_table() as (table, _):
        read(table, value := make_on_side(table))
        table.free(value)
        table.forget_streams()
        change_stream(table)
        table.on_side(reuse_freed_blocks)


def side_block_reused_while_backward_reads_it():
    with a_table() as (table, _):
        read(table, value := make_on_side(table))
        table.free(value)
        table.on_side(reuse_freed_blocks)


def offloaded_after_a_replay_ahead():
    with a_table() as (table, _):
        table.start_offload(make_on_side(table))


def _evicted_during_a_replay(end):
    before = torch.cuda.memory_allocated()
    with a_table() as (table, _):
        value = make(table)
        table.on_side(lambda: (table.start_offload(value), getattr(table, end)(value)))
        assert torch.cuda.memory_allocated() == before, "the source is still on the device"
        reuse_freed_blocks()


def offloaded_during_a_replay():
    _evicted_during_a_replay("finish_offload")


def offload_cancelled_during_a_replay():
    _evicted_during_a_replay("free")


def reloaded_during_a_replay():
    with a_table() as (table, _):
        value = make(table)
        table.start_offload(value)
        table.finish_offload(value)
        table.on_side(lambda: (table.start_reload(value), table.finish_reload(value)))
        read(table, value)


def interrupted_after_a_replay_ahead():
    with a_table() as (table, engine):
        hold_one_back(table)
        engine.recover()
        reuse_freed_blocks()


def interrupted_during_an_offload():
    before = torch.cuda.memory_allocated()
    with a_table() as (table, engine):
        table.start_offload(make(table))
        change_stream(table)
        engine.recover()
        assert torch.cuda.memory_allocated() == before, "the source is still on the device"


def interrupted_on_another_stream():
    with a_table() as (table, engine):
        value = make(table)
        change_stream(table)
        table.join_streams()
        read(table, value)
        engine.recover()
        with torch.cuda.stream(torch.cuda.default_stream()):
            reuse_freed_blocks()
