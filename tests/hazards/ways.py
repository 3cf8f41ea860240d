"""Runs a hazard plainly and under a scheduler, and checks that the scheduler had work to do.

A hazard is a `layer(model, x)` that returns a tensor of the shape of `x`. It runs once in each of a few
blocks, so that a planner has choices to make.
"""

import contextlib
import gc

import pytest
import torch
import torch.nn.functional as F

from tests.scheduler.leftovers import assert_nothing_held
from tests.support import assert_identical, offloading, recomputing, scheduler_with

N = 32
TENSOR_BYTES = 4 * N * N
DEPTH = 4


class Model:
    def __init__(self, device, seed):
        torch.manual_seed(seed)
        self.device = device
        self.seed = seed
        self.linear = torch.nn.Linear(N, N, device=device)
        self.weight, self.bias = self.linear.weight, self.linear.bias
        self.batch = torch.randn(N, N, device=device)
        #: Tensors to compare, besides the state of this object.
        self.seen = []

    def loss(self, layer):
        x = self.batch
        for _ in range(DEPTH):
            x = layer(self, F.linear(x, self.weight).tanh() * 3)
            x = (x.sin() + 1).cos().sin()
        return x.sum()

    def outcome(self):
        state = {}
        for name, item in vars(self).items():
            if isinstance(item, torch.nn.Module):
                state[name] = item.state_dict(), [p.grad for p in item.parameters()]
            elif isinstance(item, torch.Generator):
                state[name] = item.get_state()
            elif torch.is_tensor(item):
                state[name] = item.detach(), item.grad if item.is_leaf else None
        return state, self.seen, torch.rand(4, device=self.device)


def plain_backward(model, loss):
    loss.backward()


class Way:
    """One of: recompute forced, offload forced, and the planner at half of the memory."""

    def __init__(self, name, device, learning_steps=0):
        """`learning_steps` are those in which the scheduler finds out what kernels and the program do."""
        self.learning_steps = learning_steps
        self.name = name
        self.device = device
        self.scheduler = None

    def check(
        self,
        layer,
        backward=plain_backward,
        *,
        setup=None,
        after=None,
        around=contextlib.nullcontext,
    ):
        """`setup(model)` runs before the block. `after(model, loss)` runs after it, in place of backward."""

        def step(context, seed):
            model = Model(self.device, seed)
            if setup:
                setup(model)
            with around(), context:
                loss = model.loss(layer)
                if after is None:
                    backward(model, loss)
            if after:
                after(model, loss)
            assert model.weight.grad is not None or model.seen
            return loss.detach(), model.outcome()

        self.start(lambda scheduler: step(scheduler, 0))
        for seed in range((5 if self.name == "planner" else 3) + self.learning_steps):
            assert_identical(step(self.scheduler, seed), step(contextlib.nullcontext(), seed))
            report = self.assert_evicted()
            assert_nothing_held(self.scheduler)
        assert self.name != "planner" or report.predicted_peak_bytes is not None
        return report

    def check_refused(self, layer, before_backward=lambda model: None):
        """Plain autograd finds a saved tensor stale, and so must the scheduler."""

        def backward(model, loss):
            before_backward(model)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
            flush_autograd_queue(self.device)
            model.seen.append(loss.detach())

        self.check(layer, backward)

    def start(self, step):
        self.close()
        if self.name == "planner":
            with contextlib.closing(scheduler_with()) as roomy:
                step(roomy)
                self.scheduler = scheduler_with(roomy.report().peak_activation_bytes // 2, disk="64MiB")
        else:
            self.scheduler = recomputing() if self.name == "recompute" else offloading()
        return self.scheduler

    def assert_evicted(self):
        report = self.scheduler.report()
        evicted = {"recompute": report.recomputed_bytes, "offload": report.offloaded_bytes}
        assert evicted.get(self.name, sum(evicted.values())) > 0
        return report

    def close(self):
        if self.scheduler is not None:
            self.scheduler.close()


@contextlib.contextmanager
def no_cycle_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def flush_autograd_queue(device):
    """After a failed backward, autograd's engine holds the nodes that were ready until its next run."""
    x = torch.ones((), device=device, requires_grad=True)
    (x + 1).backward()
