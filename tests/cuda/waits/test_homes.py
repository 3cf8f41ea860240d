"""Every wait of a move of managed state is needed: a scenario passes with it, and races without it."""

import contextlib
from unittest import mock

import pytest
import torch

from offload import Store, device_for, pinned_homes
from offload.homes import Place
from offload.pinned_homes import PinnedHome, PinnedHomes
from recomputed._native.uses import memory_swap
from tests.software_gpu import take_races

pytestmark = [pytest.mark.software_gpu, pytest.mark.usefixtures("late")]


@contextlib.contextmanager
def homed():
    device = device_for(torch.device("cuda"))
    with Store(device, host_bytes=1 << 20) as store:
        yield PinnedHomes(device, store, memory_swap())


def sent(homes, tensor):
    home = homes.take(tensor.untyped_storage())
    home.send()
    home.land()
    assert home.place is Place.AWAY
    return home


def written_on_an_unknown_stream():
    with homed() as homes:
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.ones(4096, device="cuda")
        sent(homes, x)


def written_just_before_it_leaves():
    with homed() as homes:
        home = homes.take((x := torch.ones(4096, device="cuda")).untyped_storage())
        x += 1
        home.send()
        home.land()


def written_in_place_just_before_it_returns():
    with homed() as homes:
        home = sent(homes, x := torch.ones(4096, device="cuda"))
        x += 1
        home.fetch()
        home.land()


def read_after_each_move():
    with homed() as homes:
        home = sent(homes, x := torch.ones(4096, device="cuda"))
        assert x.sum() == 4096
        home.fetch()
        home.use(writes=False)
        assert x.sum() == 4096


def read_on_a_new_stream():
    with homed() as homes:
        sent(homes, x := torch.ones(4096, device="cuda"))
        with torch.cuda.stream(torch.cuda.Stream()):
            homes.note_stream()
            x.sum()


def unpinned_after_a_read():
    with homed() as homes:
        sent(homes, x := torch.ones(4096, device="cuda"))
        x.sum()
        homes.route.close()
        del x
        homes.release_unused()


def reused_after_a_read():
    with homed() as homes:
        sent(homes, x := torch.ones(4096, device="cuda"))
        y = torch.ones(4096, device="cuda")
        torch.cuda.synchronize()
        x.sum()
        del x
        homes.release_unused()
        with torch.cuda.stream(torch.cuda.Stream()):
            homes.route.start_offload(y.untyped_storage(), ()).transfer.synchronize()


def read_on_another_stream_before_it_leaves_unchanged():
    with homed() as homes:
        x, other = torch.ones(4096, device="cuda"), torch.cuda.Stream()
        home = homes.take(x.untyped_storage())
        with torch.cuda.stream(other):
            homes.note_stream()
            x.sum()
        home.send(is_unchanged=True)
        torch.zeros(4096, device="cuda")


def updated_late_and_read_on_another_stream():
    with homed() as homes:
        x, first = torch.ones(4096, device="cuda"), homes.device.current_stream()
        homes.note_stream()
        with torch.cuda.stream(torch.cuda.Stream()):
            homes.note_stream()
            with homes.working_on(first):
                x += 1
            x.sum()


WAITS = [
    (PinnedHomes, "_wait_for_unknown_users", written_on_an_unknown_stream),
    (PinnedHome, "_wait_for_writers", written_just_before_it_leaves),
    (PinnedHome, "_wait_for_users_of_home", written_in_place_just_before_it_returns),
    (PinnedHome, "_make_users_wait", read_after_each_move),
    (PinnedHomes, "_catch_up", read_on_a_new_stream),
    (pinned_homes, "_wait_for_last_users", unpinned_after_a_read),
    (pinned_homes, "_wait_for_last_users", reused_after_a_read),
    (PinnedHomes, "_order_users_after_each_other", read_on_another_stream_before_it_leaves_unchanged),
    (PinnedHomes, "_order_users_after", updated_late_and_read_on_another_stream),
]


@pytest.mark.parametrize(("owner", "wait", "scenario"), WAITS, ids=[wait for _, wait, _ in WAITS])
def test_each_wait_is_needed(owner, wait, scenario):
    scenario()
    assert not take_races()
    with mock.patch.object(owner, wait, lambda *_: None):
        scenario()
    assert take_races()
