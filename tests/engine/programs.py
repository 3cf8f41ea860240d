"""Steps that between them make every kind of recipe, and the budgets that make them evict."""

import contextlib
import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from examples.benchmarks.fused import Norm, Rope, SwiGLU
from recomputed import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from tests.allocations import run_both
from tests.models import WIDTH, Blocks, ConvNet, Decoder, EncoderDecoder, Opaque, Stack
from tests.support import always, assert_identical, outcome, saved_bytes, scheduler_with

SETTLING_STEPS = 6


class Writes(nn.Module):
    """In-place ops, an outside tensor that is written later, a list of tensors and a custom Function."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, length):
        device = self.layers[0].weight.device
        with torch.no_grad():
            table = torch.randn(8 * length, WIDTH, device=device)
        x = torch.randn(4 * length, WIDTH, device=device)
        for layer in self.layers:
            y = layer(x).add_(table[length : 5 * length]).relu_()
            y = torch.cat([y[:, :8].sin(), F.dropout(y[:, 8:], 0.2)], 1)
            x = x + Opaque.apply(y * 2).tanh().exp()
            with torch.no_grad():
                table.mul_(0.5)
        return x.square().mean()


class Fused(nn.Module):
    """Functions with kernels, one of them in place, a Function of ops alone, and inputs that are lent."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.register_buffer("table", torch.randn(4 * 256, WIDTH))
        self.register_buffer("shift", torch.randn(256, WIDTH))

    def forward(self, length):
        x = self.shift[: 16 * length]
        for layer, part in zip(self.layers, self.table.chunk(4), strict=True):
            y = Norm.apply(layer(x) + part[: 16 * length], layer.bias, 1e-6)
            q, k = (each.view(1, 1, -1, WIDTH) for each in (y + self.shift, y.sin()))
            q, k = Rope.apply(q, k, self.shift[None], self.shift[None])
            x = x + Doubled.apply(SwiGLU.apply(q, k)).view_as(x)
        with torch.no_grad():
            self.table.neg_()
        return x.square().mean()


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone().mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class Nested(Blocks):
    """Regions inside regions, with a selective context on the outer ones."""

    def __init__(self):
        super().__init__(6, regions=True)

    def pair(self, number, x):
        x = Opaque.apply(self.block(number, x))
        return checkpoint(self.block, number + 1, x) if self.regions else self.block(number + 1, x)

    def forward(self, length):
        def policy(context, op, *args, **kwargs):
            saves = op is torch.ops.aten.native_layer_norm.default
            return CheckpointPolicy.MUST_SAVE if saves and number == 4 else CheckpointPolicy.PREFER_RECOMPUTE

        contexts = functools.partial(create_selective_checkpoint_contexts, policy)
        x = torch.randn(4 * length, WIDTH, device=self.ups[0].weight.device)
        for number in (0, 2, 4):
            x = (
                checkpoint(self.pair, number, x, context_fn=contexts)
                if self.regions
                else self.pair(number, x)
            )
        return x.square().mean()


class Case(NamedTuple):
    build: type
    #: Of the saved bytes.
    share: float
    disk: str | int = 0
    policy: CheckpointPolicy | None = None
    autocast: bool = False

    def step(self, model, length=16):
        with torch.autocast(next(model.parameters()).device.type, torch.bfloat16, enabled=self.autocast):
            loss = model(length)
        loss.backward()

    @contextlib.contextmanager
    def settled(self, device):
        """A model, and a scheduler that has settled on a plan."""
        model = self.build().to(device)
        regions, model.regions = getattr(model, "regions", False), False
        budget = int(self.share * saved_bytes(model, self.step))
        model.regions = regions
        policy = self.policy and always(self.policy)
        with contextlib.closing(scheduler_with(budget, disk=self.disk, policy=policy)) as scheduler:
            for _ in range(SETTLING_STEPS):
                outcome(model, self.step, scheduler)
            yield model, scheduler


def assert_step_is_exact(model, step, scheduler, seed=1):
    expected, actual = run_both(
        lambda: outcome(model, step, contextlib.nullcontext(), seed),
        lambda: outcome(model, step, scheduler, seed),
        scheduler.budget.activations,
        next(model.parameters()).device,
    )
    assert_identical(actual, expected)
    return scheduler.report()


CASES = {
    "roomy": Case(functools.partial(Decoder, 1), 4),
    "decoder": Case(functools.partial(Decoder, 2), 0.5),
    "autocast": Case(functools.partial(Decoder, 2), 0.9, autocast=True),
    "encoder-decoder": Case(EncoderDecoder, 0.6),
    "convnet": Case(ConvNet, 0.7),
    "writes": Case(Writes, 0.95),
    "disk": Case(functools.partial(Stack, 6), 0.5, "64MiB", CheckpointPolicy.PREFER_CPU_OFFLOAD),
    "writes and disk": Case(Writes, 0.4, "64MiB"),
    "policy": Case(functools.partial(Blocks, 2), 4, policy=CheckpointPolicy.PREFER_RECOMPUTE),
    "fused": Case(Fused, 0.8),
    "regions": Case(functools.partial(Blocks, 4, regions=True), 0.6),
    "nested regions": Case(Nested, 4, policy=CheckpointPolicy.PREFER_RECOMPUTE),
}
