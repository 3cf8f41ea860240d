"""cuDNN's recurrent nets keep their dropout state apart, and setting a generator's state would reset it."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from recomputed import CheckpointError, checkpoint, estimate
from tests import software_gpu
from tests.software_gpu.recurrent import cudnn_rnn
from tests.support import assert_identical, recomputing

WIDTH, STEPS = 16, 8


@pytest.fixture(autouse=True)
def _cudnn():
    with cudnn_rnn() if software_gpu.IS_PRESENT else contextlib.nullcontext():
        yield


def call(function, x):
    return function(x)


class Net(nn.Module):
    def __init__(self, around_dropout=call, around_rnn=call):
        super().__init__()
        self.linear, self.rnn = nn.Linear(WIDTH, WIDTH), nn.RNN(WIDTH, WIDTH, 2, dropout=0.5)
        self.around_dropout, self.around_rnn = around_dropout, around_rnn

    def drop(self, x):
        return F.dropout(self.linear(x), 0.5).sin()

    def recur(self, x):
        return F.dropout(self.rnn(self.rnn(x)[0])[0], 0.5).sin()

    def forward(self):
        x = self.around_dropout(self.drop, torch.randn(5, 4, WIDTH, device="cuda"))
        return self.around_rnn(self.recur, x).sum()


def trained(scheduler=None, between=lambda model: None, **options):
    """Seeded only once, since seeding resets the state too."""
    torch.manual_seed(0)
    model, gradients = Net(**options).cuda(), []
    for _ in range(STEPS):
        between(model)
        model.zero_grad()
        with scheduler or contextlib.nullcontext():
            model().backward()
        gradients.append([each.grad.clone() for each in model.parameters()])
    return gradients, torch.cuda.get_rng_state()


def test_torchs_own_way_to_set_the_state_changes_the_masks():
    with pytest.raises(AssertionError):
        assert_identical(
            trained(between=lambda _: torch.cuda.set_rng_state(torch.cuda.get_rng_state())), trained()
        )


def test_a_replayed_dropout_leaves_the_masks_alone():
    scheduler = recomputing()
    assert_identical(trained(scheduler), trained())
    assert scheduler.report().recomputed_bytes


@pytest.mark.parametrize("is_scheduled", [False, True])
@pytest.mark.parametrize("region", ["around_dropout", "around_rnn"])
def test_a_region_gets_its_masks_again_and_leaves_the_next_alone(region, is_scheduled):
    assert_identical(trained(recomputing() if is_scheduled else None, **{region: checkpoint}), trained())


def test_a_region_that_hides_its_net_raises():
    net = Net().cuda()
    output = checkpoint(lambda x: net.rnn.forward(x)[0], torch.randn(5, 4, WIDTH, device="cuda"))
    with pytest.raises(CheckpointError, match=r"Write rnn\(x\)"):
        output.sum().backward()


@pytest.mark.parametrize("before_step", [0, 1])
def test_an_estimate_leaves_the_masks_alone(before_step):
    steps = iter(range(STEPS))

    def between(model):
        if next(steps) == before_step:
            estimate(lambda: model().backward())

    assert_identical(trained(between=between), trained())
