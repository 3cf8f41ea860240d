"""Whole training runs on the simulated accelerator, compared with the same run without a scheduler."""

import asyncio
import contextlib
import copy
import dataclasses
import functools
import random
import warnings

import torch
import torch.nn.functional as F
from torch import nn

from recomputed import CheckpointPolicy, checkpoint, never_recompute
from tests.models import WIDTH, ConvNet, Decoder, Experts, Stack
from tests.simulated import SimulatedAccelerator
from tests.support import KiB, MiB, assert_identical, saved_bytes, scheduler_with


@never_recompute
class Opaque(torch.autograd.Function):
    """Only a region can replay it."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.cos())
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        (cosine,) = ctx.saved_tensors
        return gradient * cosine


class Blocks(nn.Module):
    """Residual blocks with dropout. `between` is called before each."""

    def __init__(self, count=5, *, regions=False):
        super().__init__()
        self.regions = regions
        self.ups = nn.ModuleList(nn.Linear(WIDTH, 2 * WIDTH) for _ in range(count))
        self.downs = nn.ModuleList(nn.Linear(2 * WIDTH, WIDTH) for _ in range(count))

    def block(self, number, x):
        y = self.ups[number](F.layer_norm(x, (WIDTH,)))
        y = Opaque.apply(y) if self.regions else F.silu(y)
        # The kernel of a GPU, which takes no generator.
        y = torch.native_dropout(y, 0.1, True)[0]
        return x + self.downs[number](y) * (y.repeat(1, 2)[:, :1])

    def forward(self, length):
        x = torch.randn(4 * length, WIDTH, device=self.ups[0].weight.device)
        for number in range(len(self.ups)):
            x = (
                checkpoint(self.block, number, x, use_reentrant=False)
                if self.regions
                else self.block(number, x)
            )
        return x.square().mean()


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(Experts(2) for _ in range(3)))

    def forward(self, length):
        return self.layers(torch.randn(4 * length, WIDTH)).square().mean()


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
    progress: float = 0
    seed: int = 0
    steps: int = 2

    @property
    def budget(self):
        return int(self.share * _saved_bytes(self.model)) * (2 if self.backward == "two forwards" else 1)

    def check(self, after_step=lambda device, report: None):
        """Raises if a result differs, the budget is passed, or the simulator sees a race."""
        choose = functools.partial(random.Random(self.seed).choice, POLICIES[self.policy])
        scheduler = scheduler_with(
            self.budget, policy=lambda saved: choose(), side_stream=self.side_stream, **TIERS[self.tier]
        )
        expected = _plain(self.model, self.backward, self.steps)
        model = copy.deepcopy(_model(self.model))
        # `await` polls, so it needs work to end by itself.
        progress = max(self.progress, 0.3) if self.backward == "async" else self.progress
        with SimulatedAccelerator(self.seed, progress=progress) as device, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Offloading has stopped short: the tiers are full")
            with contextlib.closing(scheduler):
                if self.stream == "own":
                    move_to(device, device.new_stream())
                if self.stream == "changed in forward":
                    _alternate_streams(device, model)
                torch.manual_seed(0)
                for _ in range(self.steps):
                    if self.stream == "new each step":
                        move_to(device, device.new_stream())
                    _step(model, self.backward, scheduler, functools.partial(self._turn, device))
                    report = scheduler.report()
                    assert report.peak_activation_bytes <= self.budget
                    after_step(device, report)
        assert_identical(_state_of(model), expected)
        return report

    def _turn(self, device):
        if self.stream == "changed for backward":
            move_to(device, device.new_stream())


def move_to(device, stream):
    """Change streams as a careful program does."""
    stream.wait_on(device.current_stream().record())
    device.set_stream(stream)


def _alternate_streams(device, model):
    streams = [device.current_stream(), device.new_stream()]

    def change(*_):
        streams.reverse()
        move_to(device, streams[0])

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
    return {**model.state_dict(), "random state": torch.get_rng_state()}


@functools.cache
def _model(name):
    torch.manual_seed(0)
    return MODELS[name]()


@functools.cache
def _saved_bytes(name):
    model = copy.deepcopy(_model(name))
    model.regions = False
    return saved_bytes(model, lambda model: model(LENGTH))


@functools.cache
def _plain(name, backward, steps):
    model = copy.deepcopy(_model(name))
    # On the simulator too, as some gradients change their bits under any dispatch mode.
    with SimulatedAccelerator():
        torch.manual_seed(0)
        for _ in range(steps):
            _step(model, backward, None, lambda: None)
    return _state_of(model)
