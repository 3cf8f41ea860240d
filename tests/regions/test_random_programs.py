"""Random nests of regions, opaque code and writes, under random budgets, against plain autograd."""

import contextlib
import functools
import random

import pytest
import torch
from torch import nn

from recomputed import (
    BudgetError,
    CheckpointError,
    CheckpointPolicy,
    create_selective_checkpoint_contexts,
    recompute_handle,
    recompute_handle_collector_ctx,
    recompute_session_ctx,
)
from tests.hazards.programs import flushing_denormals
from tests.regions.programs import TENSOR_BYTES, WIDTH, OpaqueSine, assert_as_plain, batch, directly, hooked
from tests.support import on_a_thread, recomputing, scheduler_with

aten = torch.ops.aten


class Overwriting(torch.autograd.Function):
    """Leaves its result in its input's memory, without telling autograd."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.data.tanh_())
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * (1 - ctx.saved_tensors[0].square())


def binarised(model, a, b):
    a = a * 1
    saving = model[0](a)
    a.data = a.data.sign()
    return saving + a, b


def underflowing(model, a, b):
    with flushing_denormals():
        a = a * 1e-19 * 1e-19
    return OpaqueSine.apply(a * 1e19 * 1e19), b


def rounded(model, a, b):
    return model[3](a), b


STEPS = [
    binarised,
    underflowing,
    rounded,
    lambda model, a, b: (a * torch.randn_like(b), b),
    lambda model, a, b: (a / torch.linalg.matrix_norm(b.detach().cos(), 2), b),
    lambda model, a, b: (model[0](a), b),
    lambda model, a, b: (model[1](a), b),
    lambda model, a, b: (model[2](a), b),
    lambda model, a, b: (OpaqueSine.apply(a), b),
    lambda model, a, b: (OpaqueSine.apply(a + b), a),
    lambda model, a, b: (Overwriting.apply(a * 2), b),
    lambda model, a, b: (a * b.tanh(), a),
    lambda model, a, b: ((model[0](a) * 2).add_(b).relu_(), b),
    lambda model, a, b: (a.flip(0), torch.cat([a, b]).cos()[20:84]),
    lambda model, a, b: (b, b),
]


def make_program(choices, depth=0):
    parts = []
    for _ in range(choices.randint(2, 4)):
        if depth < 3 and choices.random() < 0.7 / (depth + 1):
            answer = choices.choice([None, None, None, *CheckpointPolicy])
            parts.append((make_program(choices, depth + 1), answer, choices.random() < 0.8))
        else:
            parts.append(choices.choice(STEPS))
    return parts


def uncounted_bytes(parts):
    """The budget leaves out a weight that the program has let go of, such as each rounded one."""
    weights = (WIDTH * WIDTH * 4 * (part is rounded) for part in parts if callable(part))
    return sum(weights) + sum(uncounted_bytes(part[0]) for part in parts if not callable(part))


def run(parts, model, call, a, b):
    for part in parts:
        if callable(part):
            a, b = part(model, a, b)
            continue
        inner, answer, early_stop = part
        options = {"early_stop": early_stop}
        if answer is not None:
            policy = functools.partial(
                lambda answer, _, op, *a, **k: op is aten.addmm.default and answer, answer
            )
            options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, policy)
        a, b = call(run, inner, model, call, a, b, **({} if call is directly else options))
    return a, b


@contextlib.contextmanager
def unless_a_cache_is_gone():
    """A program may use a region's result with no gradient, which frees its graph and its cache."""
    try:
        yield
    except CheckpointError as error:
        assert "MUST_SAVE, after its region has released it" in str(error)


@pytest.mark.parametrize("seed", range(16))
def test_a_random_program(device, seed):
    choices = random.Random(seed)
    parts = make_program(choices) + make_program(choices)
    early, twice, room = choices.random(), choices.random() < 0.4, choices.randint(14, 40) * TENSOR_BYTES

    def program(model, call):
        with recompute_handle_collector_ctx() as handles:
            loss = torch.mul(*run(parts, model, call, model[0](batch(device)), model[0](batch(device)))).sum()
        if early < 0.4:
            for handle in handles[:: 1 if early < 0.2 else -2]:
                on_a_thread(recompute_handle, handle, seed) if seed % 2 else recompute_handle(handle, seed)
        for retains in (True, False)[not twice :]:
            with recompute_session_ctx(seed, retains) if early < 0.6 else contextlib.nullcontext():
                loss.backward(retain_graph=retains)

    model = nn.ModuleList([nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(0.2), hooked(True)]).to(
        device
    )
    assert_as_plain(model, program)
    with unless_a_cache_is_gone():
        assert_as_plain(model, program, recomputing())
    scheduler = scheduler_with(room, disk=choices.choice([0, "64MiB"]))
    with contextlib.closing(scheduler), contextlib.suppress(BudgetError), unless_a_cache_is_gone():
        # It also leaves out saved tensors that are still held: here, the two that a region is passed.
        within = room + uncounted_bytes(parts) + 2 * TENSOR_BYTES
        assert_as_plain(model, program, scheduler, steps=2, within=within)
