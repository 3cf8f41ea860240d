"""Autocast's copies of the weights count as activations, although its cache pins them."""

import weakref

import pytest
import torch

from tests.models import Stack
from tests.support import assert_exact, scheduler_with

WIDTH = 64
WEIGHT = WIDTH * WIDTH * 2


def step_that_measures(rows, peaks, **options):
    """Notes the bytes of the saved storages that are alive, apart from the two in use."""

    def step(model):
        alive = weakref.WeakSet()

        def info(module, args, output):
            alive.add(output.untyped_storage())

        for module in model.modules():
            module.register_forward_hook(info)
        with torch.autocast(model.layers[0][0].weight.device.type, torch.bfloat16, **options):
            loss = model(rows)
            peaks.append(sum(storage.nbytes() for storage in alive) - 2 * rows * WIDTH * 2)
        loss.backward()

    return step


def test_the_rest_makes_way_for_them(device):
    peaks, budget = [], 48 * WEIGHT
    step = step_that_measures(256, peaks)
    report = assert_exact(Stack(layers=16).to(device), step, scheduler_with(budget), steps=3)
    assert max(peaks[1::2]) + 15 * WEIGHT <= budget
    assert report.predicted_peak_bytes == pytest.approx(report.peak_activation_bytes, rel=0.1)


@pytest.mark.parametrize("caching", [True, False])
def test_too_many_of_them_are_logged_with_a_remedy_that_works(device, caplog, caching):
    step = step_that_measures(16, [], cache_enabled=caching)
    assert_exact(Stack(layers=16).to(device), step, scheduler_with(8 * WEIGHT), steps=3)
    assert caplog.text.count("cache_enabled=False") == caching
