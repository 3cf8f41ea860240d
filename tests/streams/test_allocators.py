"""What a real GPU brings: other allocators, their gaps, pinning, and a side stream that may not pay."""

import logging
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from offload import Store
from recomputed import BudgetError, RecomputeScheduler
from recomputed._compat.settings import Settings
from recomputed._plan.side_stream import SideStreamTrial
from tests.models import Stack, train
from tests.offload.payloads import MiB, offload_payload
from tests.simulated import SimulatedAccelerator
from tests.streams.test_behaviour import ROWS, plain_peak_bytes
from tests.support import assert_exact, saved_bytes, scheduler_with


@pytest.mark.parametrize(("seconds_with_it", "is_kept"), [(0.9, True), (0.995, False), (1.2, False)])
def test_the_side_stream_has_to_win_its_trial(seconds_with_it, is_kept):
    trial, tried = SideStreamTrial(), []
    for _ in range(4):
        wanted = trial.wants_it()
        tried.append(wanted)
        trial.add(wanted, SimpleNamespace(seconds=lambda w=wanted: seconds_with_it if w else 1.0), MiB)
    assert tried == [True, True, False, False]
    assert trial.wants_it() == is_kept and trial.is_over


@pytest.mark.parametrize(("seconds_with_it", "is_kept"), [(0.5, True), (1.0, False)])
def test_steady_steps_use_the_side_stream_only_if_it_was_faster(seconds_with_it, is_kept, monkeypatch):
    add = SideStreamTrial.add
    monkeypatch.setattr(
        SideStreamTrial,
        "add",
        lambda self, used, _, nbytes: add(
            self, used, SimpleNamespace(seconds=lambda: seconds_with_it if used else 1.0), nbytes
        ),
    )
    model = Stack(16)
    scheduler = scheduler_with(saved_bytes(model, train(ROWS)) * 2 // 3)
    with SimulatedAccelerator(progress=1):
        report = assert_exact(model, train(ROWS), scheduler, steps=14)
    assert report.path == "native" and report.recomputed_bytes
    assert bool(report.replays_ahead) == is_kept


def test_an_allocator_that_may_unmap_freed_blocks_gets_no_side_stream():
    model = Stack(16)
    scheduler = scheduler_with(saved_bytes(model, train(ROWS)) * 2 // 3)
    with SimulatedAccelerator(progress=0) as device:
        device.keeps_freed_blocks = lambda: False
        report = assert_exact(model, train(ROWS), scheduler, steps=2)
    assert report.replays_on_demand > report.replays_ahead == 0


def test_pinned_memory_follows_what_recent_steps_used():
    with SimulatedAccelerator(progress=1) as device, Store(device, host_bytes=8 * MiB) as store:
        store._route._arena._slab_bytes = MiB
        pinned = []
        for count in (8, 2, 2, 2, 2, 2, 2, 8):
            store.release_unused_memory()
            parcels = [offload_payload(store, MiB) for _ in range(count)]
            for parcel in parcels:
                parcel.transfer.synchronize()
                parcel.release()
            pinned.append(device.pinned_bytes // MiB)
    assert pinned[:4] == [8] * 4 and pinned[-2] <= 4 and pinned[-1] == 8


@pytest.mark.parametrize("gap_share", [0, 0.1])
def test_gaps_that_cost_room_are_named_once(gap_share, caplog):
    model = Stack(24)
    total = plain_peak_bytes(model, train(ROWS)) * 2 // 3
    scheduler = RecomputeScheduler(f"{total} bytes")
    with SimulatedAccelerator(progress=0) as device, caplog.at_level(logging.WARNING, "recomputed"):
        device.stranded_bytes = lambda: int(total * gap_share)
        for _ in range(3):
            with scheduler:
                model(ROWS).backward()
    assert caplog.text.count("expandable_segments") == bool(gap_share)


def test_total_binds_the_host_only_once_a_step_has_stayed_there():
    model, scheduler = Stack(), RecomputeScheduler("1MiB")
    with mock.patch("recomputed._step.steps.initialized_devices", lambda: ["a GPU"]):
        with scheduler:
            model(ROWS).backward()
        with pytest.raises(BudgetError, match="total="), scheduler:
            model(ROWS).backward()


def test_settings_are_read_again_only_after_one_changes():
    read = mock.Mock(wraps=torch.get_float32_matmul_precision)
    settings, before = Settings([(read, torch.set_float32_matmul_precision)]), read()
    assert settings.read() == settings.read() == [before]
    assert read.call_count == 2
    torch.set_float32_matmul_precision("medium")
    try:
        assert settings.read() == ["medium"]
    finally:
        torch.set_float32_matmul_precision(before)
