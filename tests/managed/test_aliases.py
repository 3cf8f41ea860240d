"""Memory that something else shares stays where it is, or moves with its aliases intact."""

import mmap
import os
import signal
import threading
from multiprocessing import shared_memory

import numpy as np
import pytest
import torch
from torch import nn

from recomputed import BudgetError, RecomputeScheduler
from tests.managed import faults
from tests.managed.loops import WEIGHT_BYTES, WIDTH, Net, is_in_a_file, on_disk, start
from tests.scheduler import launch
from tests.support import assert_identical

pytestmark = pytest.mark.usefixtures("starved")


def net_on(*tensors):
    model = Net()
    for layer, tensor in zip(model.layers[2:], tensors, strict=False):
        layer.weight = nn.Parameter(tensor)
    return model


@pytest.mark.parametrize("wrap", [torch.from_numpy, torch.from_dlpack])
@pytest.mark.parametrize("second_row", [0, WIDTH // 2, WIDTH], ids=["the same", "overlapping", "adjacent"])
@pytest.mark.parametrize("is_torchs", [False, True])
def test_weights_on_one_array_train_as_they_do_plainly(wrap, second_row, is_torchs):
    def run(budget):
        table = torch.randn(2 * WIDTH, WIDTH, generator=torch.Generator().manual_seed(1)) / 10
        array = np.from_dlpack(table) if is_torchs else table.numpy().copy()

        def make_model():
            first = table[:WIDTH] if is_torchs else wrap(array[:WIDTH])
            return net_on(first, wrap(array[second_row:][:WIDTH]))

        loop = start(budget, make_model=make_model)
        loop.step(3)
        assert any(map(is_in_a_file, loop.model.layers[2:4].parameters())) == bool(budget)
        during = torch.tensor(array)
        if budget:
            loop.block.close()
        loop.block = torch.enable_grad()
        loop.step()
        outcome = loop.outcome()
        del loop
        return during, outcome, torch.tensor(array)

    assert_identical(run(on_disk()), run(None))


def by_numpy(path):
    return torch.from_numpy(np.memmap(path, "float32", "r+"))


def by_mmap(path):
    with open(path, "r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.float32)


def by_torch(path):
    return torch.empty(0).set_(torch.UntypedStorage.from_file(str(path), True, WEIGHT_BYTES)[:WEIGHT_BYTES])


@pytest.mark.parametrize("mapped", [by_numpy, by_mmap, by_torch])
def test_a_shared_file_gets_each_update_and_its_writes_reach_the_weight(mapped, tmp_path):
    def run(budget):
        file = tmp_path / f"weight-{bool(budget)}"
        file.write_bytes(np.full(WIDTH * WIDTH, 0.01, "float32").tobytes())
        loop = start(budget, make_model=lambda: net_on(mapped(file).view(WIDTH, WIDTH)))
        loop.step(2)
        with open(file, "r+b") as other:
            other.seek(WEIGHT_BYTES // 2)
            other.write(bytes(1024))
        loop.step()
        assert is_in_a_file(loop.model.layers[3].weight) == bool(budget)
        return torch.tensor(np.fromfile(file, "float32")), loop.outcome()

    assert_identical(run(on_disk()), run(None))


def test_gradients_and_optimizer_state_in_shared_memory_stay_shared(request):
    memory = shared_memory.SharedMemory(create=True, size=2 * WEIGHT_BYTES)
    request.addfinalizer(memory.unlink)
    with open(f"/dev/shm/{memory.name}", "r+b") as file:
        mapping = mmap.mmap(file.fileno(), 0)
    loop = start(on_disk())
    loop.step()
    weight = loop.model.layers[2].weight
    shared = [
        torch.frombuffer(mapping, dtype=torch.float32, count=WIDTH**2, offset=at).view(WIDTH, WIDTH)
        for at in (0, WEIGHT_BYTES)
    ]
    weight.grad, loop.optimizer.state[weight]["exp_avg"] = shared
    for _ in range(2):
        loop.backward()
        loop.optimizer.step()
    assert all(tensor.any() for tensor in shared)
    assert bytes(memory.buf) == b"".join(tensor.numpy().tobytes() for tensor in shared)
    memory.close()


def test_the_error_says_what_cannot_move(tmp_path, monkeypatch):
    (tmp_path / "weight").write_bytes(bytes(WEIGHT_BYTES))
    model = net_on(by_numpy(tmp_path / "weight").view(WIDTH, WIDTH))
    monkeypatch.setattr("offload.cpu.resident_bytes", lambda: 1 << 30)
    with pytest.raises(BudgetError, match=r"includes 64 KiB of weights that cannot move.*clone them"):
        RecomputeScheduler(on_disk(total=(1 << 30) - WEIGHT_BYTES)).manage(model)


@pytest.mark.parametrize("call", ["pwritev", "preadv"], ids=["as it leaves", "as it comes back"])
@pytest.mark.parametrize("is_on_a_thread", [True, False])
def test_a_write_through_an_alias_in_the_middle_of_a_move_is_kept(call, is_on_a_thread, monkeypatch):
    loop, copy, writes = start(on_disk()), getattr(os, call), []
    weights = list(loop.model.parameters())
    arrays = [np.from_dlpack(weight.detach()) for weight in weights]

    def write():
        writes.append(None)
        for array in arrays:
            array += 1

    def copy_and_write(*args):
        nbytes = copy(*args)
        if is_on_a_thread:
            (thread := threading.Thread(target=write)).start()
            thread.join()
        else:
            write()
        return nbytes

    with torch.no_grad():
        for weight in weights:
            weight.zero_()
        with monkeypatch.context() as patch:
            patch.setattr(os, call, copy_and_write)
            for weight in weights * 2:
                weight.mul_(1)
    assert len(writes) > len(weights) and all((array == len(writes)).all() for array in arrays)
    loop.step()
    assert all(map(is_in_a_file, weights))


def test_a_thread_that_never_stops_writing_loses_nothing():
    loop, is_done, count = start(on_disk()), threading.Event(), 0
    loop.model.register_buffer("counts", torch.zeros(1 << 16, dtype=torch.int64))
    array = loop.model.counts.numpy()

    def write():
        nonlocal count
        while not is_done.wait(count % 8 * 1e-4):
            np.add(array, 1, out=array)
            count += 1

    (thread := threading.Thread(target=write)).start()
    try:
        for _ in range(20):
            loop.step()
            loop.model.counts[:0].zero_()  # This brings it back to RAM.
    finally:
        is_done.set()
        thread.join()
    assert count and (array == count).all()


@pytest.mark.parametrize(
    ("how", "with_faulthandler", "number"),
    [
        ("write", "never", signal.SIGSEGV),
        ("write", "between", signal.SIGSEGV),
        ("signal", "before", signal.SIGBUS),
    ],
)
def test_the_programs_own_fault_still_ends_it_and_reaches_its_handler(how, with_faulthandler, number):
    finished = launch.run("crashing", how, with_faulthandler, module=faults.__name__, timeout=200)
    assert finished.returncode == -number
    assert finished.stderr.count("Fatal Python error") == (with_faulthandler != "never")
