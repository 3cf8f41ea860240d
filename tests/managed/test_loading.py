"""Weights that come from a file cost no copy, and state that is loaded does not depend on its file."""

import gc
import os

import pytest
import torch

from offload import pages
from recomputed import RecomputeScheduler
from tests.managed.loops import Loop, Net, adamw, on_disk, start
from tests.support import assert_identical

pytestmark = pytest.mark.usefixtures("starved")


@pytest.fixture
def written(monkeypatch):
    sizes, write = [], os.pwritev
    monkeypatch.setattr(os, "pwritev", lambda *args: sizes.append(write(*args)) or sizes[-1])
    return sizes


def mapped(path):
    torch.save(start().model.state_dict(), path)
    model = start().model
    model.load_state_dict(torch.load(path, mmap=True), assign=True)
    return model


def test_a_mapped_weight_is_written_to_the_tier_only_once_it_has_changed(tmp_path, written):
    if not pages._has_true_flags():
        pytest.skip("the system does not say which pages have been written")
    model, expected = mapped(tmp_path / "model.pt"), start().model
    scheduler = RecomputeScheduler(on_disk())
    scheduler.manage(model)
    with torch.no_grad():
        model()
    assert not written
    for each in (model, expected):
        each.layers[3].weight.detach().numpy()[64, 64] = 7
    with torch.no_grad():
        model()
    assert len(written) == 1
    assert_identical(dict(model.state_dict()), dict(expected.state_dict()))


def test_a_system_that_calls_every_page_untouched_loses_nothing(monkeypatch):
    monkeypatch.setattr(pages, "_read_flags", lambda address, nbytes: bytes(nbytes // 4096))
    monkeypatch.setattr(pages, "_has_true_flags", pages._has_true_flags.__wrapped__)
    outcomes = []
    for budget in (None, on_disk()):
        (loop := start(budget)).step(2)
        outcomes.append(loop.outcome())
    assert_identical(*outcomes)


def test_frozen_weights_are_written_once_however_often_the_process_forks(written):
    gc.collect()
    model = Net().requires_grad_(False)
    optimizer, scheduler = (
        adamw(model.layers[0].requires_grad_().parameters(), fused=True),
        RecomputeScheduler(on_disk()),
    )
    scheduler.manage(model, optimizer)
    loop = Loop(model, optimizer, scheduler)
    loop.step()
    written.clear()
    loop.step()
    each_step = len(written)
    for _ in range(5):
        for _ in torch.utils.data.DataLoader(range(1), num_workers=1, multiprocessing_context="fork"):
            loop.step()
    # After a fork, what is trained moves to a new file.
    assert len(written) <= 6 * 2 * each_step < 5 * 10


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("gpu", "cannot use device='gpu'"),
        ("meta", "runs on the CPU and on CUDA"),
        (1.5, "cannot use device=1.5"),
    ],
)
def test_a_device_that_cannot_be_used_is_named(device, message):
    with pytest.raises(ValueError, match=message):
        RecomputeScheduler(on_disk()).manage(Net(), device=device)


@pytest.mark.parametrize("device", [None, " CPU"])
def test_a_model_on_meta_is_told_how_to_get_memory(device):
    with torch.device("meta"), pytest.raises(ValueError, match="to_empty"):
        RecomputeScheduler(on_disk()).manage(Net(), device=device)
