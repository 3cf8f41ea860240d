"""Whole training runs on CUDA, compared with the same run without a scheduler."""

import asyncio
import contextlib
import dataclasses
import functools
import random
import warnings

import torch
from torch import nn

from recomputed import CheckpointPolicy
from tests.cuda.card import move_to, start_afresh
from tests.models import WIDTH, Blocks, ConvNet, Decoder, Experts, Stack
from tests.software_gpu import lagging, take_races
from tests.support import KiB, MiB, assert_identical, saved_bytes, scheduler_with


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(Experts(2) for _ in range(3)))

    def forward(self, length):
        return self.layers(torch.randn(4 * length, WIDTH, device="cuda")).square().mean()


MODELS = {
    "stack": functools.partial(Stack, 6),
    "blocks": Blocks,
    "regions": functools.partial(Blocks, regions=True),
    "decoder": functools.partial(Decoder, 2),
    "convnet": ConvNet,
    "experts": Routed,
}
TIERS = {
    "none": {"host": 0},
    "host": {"host": 4 * MiB},
    "small host": {"host": 64 * KiB},
    "host and disk": {"host": 64 * KiB, "disk": 16 * MiB},
}
POLICIES = {
    "planner": [None],
    "recompute": [CheckpointPolicy.PREFER_RECOMPUTE],
    "offload": [CheckpointPolicy.PREFER_CPU_OFFLOAD],
    "mixed": [
        None,
        CheckpointPolicy.PREFER_SAVE,
        CheckpointPolicy.PREFER_RECOMPUTE,
        CheckpointPolicy.PREFER_CPU_OFFLOAD,
    ],
}
BACKWARDS = ["inside", "outside", "twice", "prefetched", "prefetch not awaited", "async", "two forwards"]
STREAMS = ["default", "own", "new each step", "changed in forward", "changed for backward"]
LENGTH = 24


@dataclasses.dataclass(frozen=True)
class Run:
    model: str = "blocks"
    share: float = 0.5
    tier: str = "none"
    policy: str = "planner"
    side_stream: bool = True
    backward: str = "inside"
    stream: str = "default"
    lag_percent: int = 100
    seed: int = 0
    steps: int = 2

    @property
    def budget(self):
        return int(self.share * _saved_bytes(self.model)) * (2 if self.backward == "two forwards" else 1)

    def check(self, after_step=lambda report: None):
        """Raises if a result differs, the budget is passed, or there is a race."""
        choose = functools.partial(random.Random(self.seed).choice, POLICIES[self.policy])
        scheduler = scheduler_with(
            self.budget, policy=lambda saved: choose(), side_stream=self.side_stream, **TIERS[self.tier]
        )
        expected = _plain(self.model, self.backward, self.steps)
        start_afresh()
        model = _model(self.model)
        # `await` polls, so it needs work to end by itself.
        lag_percent = min(self.lag_percent, 70) if self.backward == "async" else self.lag_percent
        with lagging(lag_percent, self.seed), warnings.catch_warnings(), contextlib.closing(scheduler):
            warnings.filterwarnings("ignore", "Offloading has stopped short: the tiers are full")
            if self.stream == "own":
                move_to(torch.cuda.Stream())
            if self.stream == "changed in forward":
                _alternate_streams(model)
            torch.manual_seed(0)
            for _ in range(self.steps):
                if self.stream == "new each step":
                    move_to(torch.cuda.Stream())
                _step(model, self.backward, scheduler, self._turn)
                report = scheduler.report()
                after_step(report)
        assert_identical(_state_of(model), expected)
        assert take_races() == [], "it races"
        return report

    def _turn(self):
        if self.stream == "changed for backward":
            move_to(torch.cuda.Stream())


def _alternate_streams(model):
    streams = [torch.cuda.current_stream(), torch.cuda.Stream()]

    def change(*_):
        streams.reverse()
        move_to(streams[0])

    # Not inside regions, whose replays would change streams as well.
    if not getattr(model, "regions", False):
        for module in [m for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d)][1::2]:
            module.register_forward_pre_hook(change)


def _step(model, backward, scheduler, before_backward):
    def forward():
        loss = model(LENGTH) + model(LENGTH) if backward == "two forwards" else model(LENGTH)
        before_backward()
        return loss

    async def asynchronously():
        async with scheduler:
            loss = forward()
            await scheduler.prefetch()
            await scheduler.backward(loss)

    if backward == "async" and scheduler:
        asyncio.run(asynchronously())
    else:
        with scheduler or contextlib.nullcontext():
            loss = forward()
            if scheduler and backward == "prefetched":
                scheduler.prefetch().wait()
            if scheduler and backward == "prefetch not awaited":
                scheduler.prefetch()
            if backward == "twice":
                loss.backward(retain_graph=True)
            if backward != "outside":
                loss.backward()
        if backward == "outside":
            loss.backward()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.sub_(parameter.grad, alpha=1e-3)
                parameter.grad.zero_()


def _state_of(model):
    weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    return {**weights, "random state": torch.cuda.get_rng_state()}


def _model(name):
    torch.manual_seed(0)
    return MODELS[name]().cuda()


@functools.cache
def _saved_bytes(name):
    model = _model(name)
    model.regions = False
    return saved_bytes(model, lambda model: model(LENGTH))


@functools.cache
def _plain(name, backward, steps):
    model = _model(name)
    torch.manual_seed(0)
    for _ in range(steps):
        _step(model, backward, None, lambda: None)
    return _state_of(model)
