"""A forked child keeps the state of that moment, as it does without `manage`."""

import contextlib
import copy
import errno
import gc
import os
import traceback

import pytest
import torch

from offload import home_file
from tests.managed.loops import is_in_a_file, on_disk, start
from tests.support import assert_identical

pytestmark = [
    pytest.mark.usefixtures("starved"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]


def tensors_of(loop):
    gradients = [weight.grad for weight in loop.model.parameters()]
    return dict(loop.model.state_dict()), gradients, loop.optimizer.state_dict()["state"]


@contextlib.contextmanager
def child_that_later(work):
    """It forks now, and does its work when the block ends."""
    wait, go = os.pipe()
    if not (child := os.fork()):
        try:
            torch.set_num_threads(1)
            os.read(wait, 1)
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    try:
        yield
    finally:
        os.write(go, b"x")
        status = os.waitpid(child, 0)[1]
        os.close(wait), os.close(go)
    assert status == 0


def saver(loop):
    tensors = tensors_of(loop)
    expected = copy.deepcopy(tensors)
    return child_that_later(lambda: assert_identical(tensors, expected))


def halve_unannounced(loop):
    for weight in loop.model.parameters():
        weight.detach().numpy()[:] *= 0.5


def test_each_child_sees_its_own_step_however_the_parent_writes():
    def run(loop):
        with contextlib.ExitStack() as children:
            for _ in range(3):
                loop.step()
                loop.backward()
                children.enter_context(saver(loop))
                halve_unannounced(loop)
                children.enter_context(saver(loop))
            loop.step(2)
        return loop.outcome()

    loop = start(on_disk())
    assert_identical(run(loop), run(start()))
    assert all(map(is_in_a_file, loop.model.parameters()))


def test_a_child_changes_nothing_in_the_parent():
    loop = start(on_disk())
    loop.step()
    loop.backward()
    before = copy.deepcopy(tensors_of(loop))

    def work():
        loop.optimizer.step()
        halve_unannounced(loop)
        loop.optimizer.zero_grad()
        loop.block.close()

    with child_that_later(work):
        pass
    assert_identical(tensors_of(loop), before)


def test_a_handler_that_forks_in_the_middle_of_a_move(monkeypatch):
    loop, write = start(on_disk()), home_file.HomeFile.write
    loop.step()
    weights = dict(loop.model.state_dict())
    with contextlib.ExitStack() as children:

        def write_and_fork(*args):
            monkeypatch.setattr(home_file.HomeFile, "write", write)
            write(*args)
            expected = {name: weight.numpy().tobytes() for name, weight in weights.items()}

            def compare():
                assert {name: weight.numpy().tobytes() for name, weight in weights.items()} == expected

            children.enter_context(child_that_later(compare))

        loop.backward()
        monkeypatch.setattr(home_file.HomeFile, "write", write_and_fork)
        loop.optimizer.step()
        assert home_file.HomeFile.write is write
        halve_unannounced(loop)
        loop.step()


def files_in(folder):
    """Asks the system which of them are open or mapped."""
    links = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
    opened = {os.stat(link).st_ino for link in links if os.path.realpath(link).startswith(f"{folder}/")}
    with open("/proc/self/maps") as maps:
        return opened | {int(line.split()[4]) for line in maps if f"{folder}/" in line}


def test_the_workers_of_each_epoch_leave_no_file_behind(tmp_path):
    gc.collect()
    loop = start(on_disk(disk_dir=tmp_path))
    for _ in range(3):
        for _ in torch.utils.data.DataLoader(range(2), num_workers=1, multiprocessing_context="fork"):
            loop.step()
        assert len(files_in(tmp_path)) == 1
    assert all(map(is_in_a_file, loop.model.parameters()))


def test_with_no_space_for_a_second_file_nothing_is_lost(monkeypatch):
    expected = start()
    expected.step(3)
    loop = start(on_disk())
    loop.step()

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with saver(loop), monkeypatch.context() as patch:
        patch.setattr("offload.libc.fallocate", full)
        with pytest.warns(RuntimeWarning, match="No space left.*Nothing is lost"):
            loop.step()
    loop.step()
    assert_identical(loop.model.state_dict(), expected.model.state_dict())
