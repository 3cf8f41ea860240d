import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from tests.support import assert_exact, offloading, recomputing, scheduler_with

LAYERS, ROWS, WIDTH = 6, 128, 32
INPUT_BYTES = ROWS * WIDTH * 4

KINDS = {
    "non-reentrant": {"use_reentrant": False},
    "reentrant": {"use_reentrant": True},
    "selective": {
        "use_reentrant": False,
        "context_fn": functools.partial(
            create_selective_checkpoint_contexts,
            lambda ctx, op, *args, **kwargs: (
                CheckpointPolicy.MUST_SAVE
                if op is torch.ops.aten.addmm.default
                else CheckpointPolicy.PREFER_RECOMPUTE
            ),
        ),
    },
}


@pytest.fixture
def model(device):
    def block():
        return nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Dropout(), nn.Linear(4 * WIDTH, WIDTH)
        )

    return nn.ModuleList([nn.Linear(WIDTH, WIDTH), *(block() for _ in range(LAYERS))]).to(device)


def step(options, model):
    stem, *blocks = model
    x = stem(torch.randn(ROWS, WIDTH, device=stem.weight.device))
    for block in blocks:
        x = x + checkpoint(block, x, **options)
    x.sin().exp().sum().backward()


@pytest.mark.parametrize("kind", KINDS)
def test_it_stays_exact_when_all_else_is_dropped(model, kind):
    report = assert_exact(model, functools.partial(step, KINDS[kind]), recomputing(), steps=2)
    assert report.recomputed_bytes > 0


@pytest.mark.parametrize("kind", KINDS)
def test_its_inputs_are_offloaded(model, kind):
    report = assert_exact(model, functools.partial(step, KINDS[kind]), offloading(), steps=2)
    assert report.offloaded_bytes >= LAYERS * INPUT_BYTES


def test_it_fits_a_budget_that_is_smaller_than_its_inputs(model):
    limit_bytes = LAYERS * INPUT_BYTES // 2
    scheduler = scheduler_with(limit_bytes, disk="64MiB")
    program = functools.partial(step, KINDS["non-reentrant"])
    assert assert_exact(model, program, scheduler, steps=3, within=limit_bytes).offloaded_bytes > 0
