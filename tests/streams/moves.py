"""Orders of events that only memory pressure at an unlucky moment brings about, played on the books."""

import contextlib

import torch

from offload import Store
from recomputed._ledger.books import Books
from recomputed._ledger.values import Note, Value
from tests.simulated import SimulatedAccelerator
from tests.streams.programs import NBYTES, SIDE, reuse_freed_blocks
from tests.support import MiB


@contextlib.contextmanager
def simulated_books():
    with SimulatedAccelerator(progress=0) as device, Store(device, host_bytes=MiB) as store:
        books = Books(device, store, side_stream=True)
        books.streams.note_current()
        yield device, books


def make(books):
    value = Value.of(Note(0, "a value", NBYTES))
    fence = books.streams.fence
    books.hold(value, torch.ones(SIDE, SIDE).untyped_storage(), made_on_side=fence is not None)
    value.written_by, value.saves = fence, 1
    return value


def read(books, value):
    torch.empty(0).set_(value.storage).sum()
    value.read_by = books.streams.fence or value.read_by


def retire_one(books):
    value = make(books)
    with books.streams.on_side():
        read(books, value)
    books.free(value)


def change_stream(device, books):
    device.set_stream(device.new_stream())
    books.streams.note_current()


def retired_and_reaped():
    with simulated_books() as (_, books):
        retire_one(books)
        books.reap()
        reuse_freed_blocks()


def retired_and_needed():
    with simulated_books() as (_, books):
        retire_one(books)
        assert books.finish_retiring() and not books.used_bytes
        reuse_freed_blocks()


def retired_before_a_step_on_another_stream():
    with simulated_books() as (device, books):
        retire_one(books)
        books.streams.forget()
        change_stream(device, books)
        books.finish_retiring()
        with device.use_stream(device.default_stream):
            reuse_freed_blocks()


def side_block_read_before_a_step_on_another_stream():
    with simulated_books() as (device, books):
        with books.streams.on_side():
            value = make(books)
        books.wait_until_readable(value)
        read(books, value)
        books.free(value)
        books.streams.forget()
        change_stream(device, books)
        with books.streams.on_side():
            reuse_freed_blocks()


def side_block_reused_while_backward_reads_it():
    with simulated_books() as (_, books):
        with books.streams.on_side():
            value = make(books)
        books.wait_until_readable(value)
        read(books, value)
        books.free(value)
        with books.streams.on_side():
            reuse_freed_blocks()


def waited_for_half_a_replay():
    with simulated_books() as (_, books):
        with books.streams.on_side():
            books.wait_until_readable(make(books))
            later = make(books)
        books.wait_until_readable(later)
        read(books, later)


def offloaded_after_a_replay_ahead():
    with simulated_books() as (_, books):
        with books.streams.on_side():
            value = make(books)
        books.start_offload(value)


def _evicted_during_a_replay(end):
    with simulated_books() as (device, books):
        value = make(books)
        with books.streams.on_side():
            books.start_offload(value)
            end(books, value)
        assert not device.used_bytes(), "the source is still on the device"
        reuse_freed_blocks()


def offloaded_during_a_replay():
    _evicted_during_a_replay(Books.finish_offload)


def offload_cancelled_during_a_replay():
    _evicted_during_a_replay(Books.free)


def reloaded_during_a_replay():
    with simulated_books() as (_, books):
        value = make(books)
        books.start_offload(value)
        books.finish_offload(value)
        with books.streams.on_side():
            books.start_reload(value, 0, ahead=True)
            books.finish_reload(value)
        books.wait_until_readable(value)
        read(books, value)


def interrupted_after_a_replay_ahead():
    with simulated_books() as (_, books):
        retire_one(books)
        books.clear()
        reuse_freed_blocks()


def interrupted_during_an_offload():
    with simulated_books() as (device, books):
        books.start_offload(make(books))
        change_stream(device, books)
        books.clear()
        assert not device.used_bytes(), "the source is still on the device"


def interrupted_on_another_stream():
    with simulated_books() as (device, books):
        value = make(books)
        change_stream(device, books)
        books.streams.join()
        read(books, value)
        books.clear()
        with device.use_stream(device.default_stream):
            reuse_freed_blocks()
