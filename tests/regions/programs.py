"""Pieces that the tests of regions build their programs from."""

import contextlib
import copy
import weakref

import torch
from torch import nn

from recomputed import checkpoint, is_recomputing, never_recompute
from tests.support import assert_same_outcome

ROWS, WIDTH = 64, 32
TENSOR_BYTES = ROWS * WIDTH * 4


@never_recompute
class OpaqueSine(torch.autograd.Function):
    """Stands for a fused kernel: no recorded op can rebuild what goes in or comes out."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


class Block(nn.Module):
    """Saves its input, and two more tensors of the same size for each layer but the last."""

    def __init__(self, depth=2, dropout=0.0):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(depth))
        self.dropout = dropout
        self.replays = 0
        self.made = []

    def forward(self, x):
        self.replays += is_recomputing()
        for layer in self.layers:
            x = layer(x)
            self.made.append(weakref.ref(x.untyped_storage()))
            x = OpaqueSine.apply(x)
            if self.dropout:
                x = nn.functional.dropout(x, self.dropout)
        return x

    def alive(self):
        """How many of its linear layers' results still take memory."""
        return sum(storage() is not None for storage in self.made)


class Tower(nn.Module):
    def __init__(self, blocks=4, **options):
        super().__init__()
        self.blocks = nn.ModuleList(Block(**options) for _ in range(blocks))

    def forward(self, call=checkpoint):
        x = batch(next(self.parameters()).device)
        for block in self.blocks:
            x = call(block, x)
        return x.sum()

    def replays(self):
        return [block.replays for block in self.blocks]


def batch(device, requires_grad=True):
    """Not a leaf, like a real activation."""
    return torch.randn(ROWS, WIDTH, device=device, requires_grad=requires_grad) * 1


def directly(function, *args, **kwargs):
    return function(*args, **kwargs)


def assert_as_plain(model, program, context=None, call=checkpoint, steps=1, within=None):
    """Compare `program(model, call)` with the same without regions. Return the model that it ran on."""
    used = []

    def with_regions(model):
        used.append(model)
        program(model, call)

    context = context or contextlib.nullcontext()
    assert_same_outcome(model, lambda model: program(model, directly), with_regions, context, steps, within)
    return used[-1]


def train(model, call):
    model(call).backward()


def plain_gradients(block, x):
    """For `x` and then the weights, of the sum of the block's result."""
    block, x = copy.deepcopy(block), x.detach().requires_grad_()
    return torch.autograd.grad(block(x).sum(), [x, *block.parameters()])


class Rounding(nn.Linear):
    """Computes with a rounded weight, and trains the full one."""

    def round(self, *_):
        self.full = [self.weight.data]
        self.weight.data = (self.weight.data * 8).round() / 8

    def restore(self, *_):
        self.weight.data = self.full.pop()


def hooked(always_call):
    layer = Rounding(WIDTH, WIDTH)
    layer.register_forward_pre_hook(Rounding.round)
    layer.register_forward_hook(Rounding.restore, always_call=always_call)
    return layer
