"""`estimate`. Its `total` is tested in a process of its own, and its times by a benchmark."""

import copy
import random

import pytest
import torch
from torch import nn

from recomputed import BudgetError, estimate
from tests.models import ConvNet, Decoder, MixtureOfExperts, Stack, train
from tests.support import assert_identical, saved_bytes, scheduler_with


def fits(model, nbytes, steps):
    scheduler = scheduler_with(int(nbytes))
    try:
        for _ in range(steps):
            torch.manual_seed(0)
            with scheduler:
                model(16).backward()
    except BudgetError:
        return False
    return True


@pytest.mark.parametrize("build", [lambda: Decoder(layers=2), ConvNet, MixtureOfExperts])
def test_the_least_budget_fits_and_is_close_to_the_true_least(build):
    model = build()
    torch.manual_seed(0)
    found = estimate(lambda: model(16).backward())
    assert found.plain_activation_bytes == pytest.approx(saved_bytes(model, train(16)), rel=0.02)
    assert fits(model, found.least_activation_bytes, steps=6)
    assert not fits(model, found.least_activation_bytes / 1.15, steps=6)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 8))
        self.lookup = nn.Embedding(4, 8, max_norm=0.1)
        self.register_buffer("average", torch.zeros(8))

    def forward(self, generator):
        x = self.body(torch.randn(64, 8, generator=generator) * random.random())
        self.average = 0.9 * self.average + x.detach().mean(0)
        return (x * self.lookup(torch.arange(64) % 4)).square().sum()


@pytest.mark.parametrize("has_trained", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_it_leaves_everything_as_it_found_it(has_trained, fused):
    model, generator = Stateful(), torch.Generator().manual_seed(1)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)

    def step():
        optimizer.zero_grad()
        model(generator).backward()
        optimizer.step()

    def state():
        gradients = [weight.grad for weight in model.parameters()]
        draws = torch.get_rng_state(), generator.get_state(), random.getstate()[1]
        return copy.deepcopy((model.state_dict(), gradients, optimizer.state_dict()["state"], draws))

    if has_trained:
        step()
    before = state()
    estimate(step)
    assert_identical(state(), before)


def test_the_steps_own_error_comes_through_and_nothing_is_lost():
    model, calls = Stack(layers=2), []
    model().backward()
    gradients = [weight.grad.clone() for weight in model.parameters()]

    def step():
        model().backward()
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        estimate(step)
    assert_identical([weight.grad for weight in model.parameters()], gradients)


def test_it_prints_a_table_and_plots(tmp_path):
    pytest.importorskip("matplotlib")
    model = Stack(layers=16)
    found = estimate(lambda: model().backward())
    budgets = [cost.activation_bytes for cost in found.costs]
    assert budgets == sorted(set(budgets)) and len(budgets) > 3
    assert budgets[0] == found.least_activation_bytes
    assert found.costs[-1].seconds == found.plain_seconds < found.costs[0].seconds
    assert all(cost.seconds_with_tier <= cost.seconds for cost in found.costs)
    rows = [line for line in str(found).splitlines() if line.endswith("x")]
    assert len(rows) == len(budgets) and "The floor is set by" in str(found)
    found.plot(tmp_path / "estimate.png")
    assert (tmp_path / "estimate.png").read_bytes().startswith(b"\x89PNG")


def test_what_is_not_a_step_gets_the_remedy():
    model = Stack(layers=1)
    with pytest.raises(TypeError, match=r"not a Tensor.*lambda"):
        estimate(model())
    with pytest.raises(ValueError, match="forward and a backward"):
        estimate(model)
    with pytest.raises(RuntimeError, match="inside another"), scheduler_with():
        estimate(lambda: model().backward())


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.heads, self.out = nn.ModuleList(nn.Linear(16, width) for _ in range(3)), nn.Linear(width, 16)

    def forward(self, x):
        return self.out(nn.functional.scaled_dot_product_attention(*(head(x) for head in self.heads)))


@pytest.mark.parametrize(("stem_width", "blamed"), [(144, "mixer"), (1024, "stem")])
def test_it_blames_the_module_that_sets_the_least_budget_and_not_the_largest_tensor(stem_width, blamed):
    model, batch = nn.Sequential(), torch.randn(8, 1, 64, 16)
    model.stem = nn.Sequential(nn.Linear(16, stem_width), nn.ReLU(inplace=True), nn.Linear(stem_width, 16))
    model.mixer = Attention(128)
    assert blamed in estimate(lambda: model(batch).sum().backward()).floor_cause
