import dataclasses
import json
import logging
import pickle
import sys

import pytest
import torch

from recomputed import CheckpointPolicy as Policy
from recomputed import Report
from tests.models import Decoder, Stack, train
from tests.support import assert_exact, saved_bytes, scheduler_with

TENSOR = 128 * 64 * 4


def mixed():
    choices = {torch.ops.aten.gelu.default: Policy.MUST_RECOMPUTE, None: Policy.MUST_SAVE}
    return scheduler_with(disk="1GiB", policy=lambda saved: choices.get(saved.op, Policy.MUST_CPU_OFFLOAD))


@pytest.fixture
def report(device):
    return assert_exact(Stack(layers=2).to(device), train(128), mixed(), steps=2)


def test_before_any_step_it_is_empty():
    assert scheduler_with().report() == Report()
    assert str(Report()).startswith("kept")


def test_bytes_by_module(report):
    assert {m.name: (m.kept_bytes, m.recomputed_bytes, m.offloaded_bytes) for m in report.modules} == {
        "layers.0.0": (TENSOR, 0, 0),
        "layers.0.1": (0, 0, TENSOR),
        "layers.1.0": (0, TENSOR, 0),
        "layers.1.1": (0, 0, TENSOR),
    }


def test_it_prints_as_a_table(report):
    rows = [line.split() for line in str(report).splitlines()]
    assert ["offloaded", "64", "KiB"] in rows
    assert ["layers.*.0", "32", "KiB", "32", "KiB", "0", "B"] in rows


def test_it_is_immutable_and_travels(report):
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.kept_bytes = 0
    assert pickle.loads(pickle.dumps(report)) == report
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False)) == report.to_dict()


def test_disk_bytes_are_for_one_step():
    scheduler = scheduler_with(8 * 8 * TENSOR, disk="1GiB", policy=lambda saved: Policy.MUST_CPU_OFFLOAD)
    report = assert_exact(Stack(layers=32), train(1024), scheduler, steps=3)
    # A write that has not begun when backward wants the tensor is called off.
    assert report.offloaded_bytes / 2 < report.disk_written_bytes < 1.1 * report.offloaded_bytes


def test_what_the_program_holds_is_reported_apart(device):
    cache = []

    def step(model):
        model.layers[0].register_forward_hook(lambda module, args, output: cache.append(output))
        model().backward()

    report = assert_exact(Stack(layers=2).to(device), step, scheduler_with())
    assert (report.shared_bytes, report.kept_bytes) == (TENSOR, 3 * TENSOR)


@pytest.mark.parametrize("share", [0.3, 0.5, 0.8, 2])
def test_the_predicted_peak_is_within_five_percent(device, share):
    model = Decoder(layers=8).to(device)
    scheduler = scheduler_with(int(share * saved_bytes(model, train(32))))
    report = assert_exact(model, train(32), scheduler, steps=3)
    assert report.predicted_peak_bytes == pytest.approx(report.peak_activation_bytes, rel=0.05)
    assert max(nbytes for _, nbytes in report.memory) <= report.peak_activation_bytes <= report.limit_bytes


def test_the_floor_points_from_the_logits_to_a_chunked_loss(device):
    def step(head):
        logits = head(torch.randn(64, 8, device=device))
        torch.nn.functional.cross_entropy(logits, torch.arange(64, device=device)).backward()

    report = assert_exact(torch.nn.Linear(8, 1000).to(device), step, scheduler_with())
    assert report.floor_bytes == 64 * 1000 * 4
    assert "log_softmax" in report.floor_cause
    assert "linear_cross_entropy" in report.floor_remedy


def test_the_plot_has_every_kind_of_span(report, tmp_path):
    image = pytest.importorskip("matplotlib.image")
    from recomputed._report.plot import _LANES

    spans = [dataclasses.replace(report.spans[0], kind=kind, start_seconds=0) for kind in _LANES]
    dataclasses.replace(report, spans=tuple(spans)).plot(tmp_path / "step.png")
    pixels = (image.imread(tmp_path / "step.png")[..., :3] * 255).round().astype("uint8").reshape(-1, 3)
    assert set(_LANES.values()) <= {"#" + bytes(pixel).hex() for pixel in pixels[::7]}


def test_a_plot_without_matplotlib_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.delitem(sys.modules, "recomputed._report.plot", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ModuleNotFoundError, match="`plot` extra"):
        Report().plot(tmp_path / "step.png")


@pytest.mark.filterwarnings("ignore::UserWarning:torch.profiler")
def test_replays_and_transfers_are_labelled_in_a_profile(device):
    scheduler = scheduler_with(6 * TENSOR, disk="1GiB", policy=mixed()._steps._policy)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert_exact(Stack().to(device), train(128), scheduler)
    labels = {event.name for event in profile.events()}
    assert {"recomputed::replay", "recomputed::offload", "recomputed::reload"} <= labels


def test_a_plan_is_logged_and_made_once_for_a_trace(caplog):
    model, scheduler = Stack(), scheduler_with(6 * TENSOR)
    with caplog.at_level(logging.DEBUG, "recomputed"):
        assert_exact(model, train(128), scheduler, steps=4)
        assert "planned" in caplog.text
        caplog.clear()
        assert_exact(model, train(128), scheduler, steps=4)
        assert "planned" not in caplog.text


def test_other_lengths_reuse_what_was_learned():
    model, scheduler = Stack(), scheduler_with(8 * TENSOR)
    assert_exact(model, train(128), scheduler)
    for rows in (100, 150, 117):
        report = assert_exact(model, train(rows), scheduler, within=8 * TENSOR)
        assert report.predicted_peak_bytes is not None


def test_what_the_program_no_longer_holds_is_kept_if_there_is_room():
    model, scheduler, held = Stack(), scheduler_with(), []
    for layer in model.modules():
        layer.register_forward_hook(lambda module, inputs, output: held.append(output) if holds else None)
    for holds in (True, True, False):  # noqa: B007
        with scheduler:
            model().backward()
        held.clear()
    report = scheduler.report()
    assert report.kept_bytes > report.shared_bytes == report.recomputed_bytes == 0
