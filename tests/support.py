"""Runs a program with and without a scheduler, and compares all that it leaves behind."""

import concurrent.futures
import contextlib
import copy
import functools
from collections.abc import Mapping
from unittest import mock

import torch

from recomputed import CheckpointPolicy, MemoryBudget, RecomputeScheduler
from recomputed._step.host import Host
from tests.allocations import run_both

KiB, MiB = 2**10, 2**20
#: Above 0 only for a GPU's default kernels, with which even two plain steps differ.
TOLERANCE = 0


def always(policy):
    return lambda saved: policy


def scheduler_with(activations="1GiB", *, policy=None, side_stream=True, **limits):
    """No tier unless one is named, on any device."""
    limits.setdefault("host", "64MiB" if limits.get("disk") else 0)
    return RecomputeScheduler(
        MemoryBudget(activations=activations, **limits), policy=policy, side_stream=side_stream
    )


def first_drops_unchecked():
    """Schedulers that begin in it replay no result before its first drop. That could hide a wrong rule."""
    return mock.patch.multiple(Host, FREE_REPLAYS=0, REPLAYS_PER_OP=0)


def recomputing():
    return scheduler_with(policy=always(CheckpointPolicy.PREFER_RECOMPUTE))


def offloading():
    return scheduler_with(disk="1GiB", policy=always(CheckpointPolicy.PREFER_CPU_OFFLOAD))


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True)
    if not TOLERANCE:
        _assert_same_bytes(actual, expected)


def _assert_same_bytes(actual, expected):
    """As numbers, -0.0 equals 0.0, and one NaN passes for another."""
    if isinstance(expected, Mapping):
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            _assert_same_bytes(*pair)
    elif torch.is_tensor(expected) and (expected.is_floating_point() or expected.is_complex()):
        assert torch.equal(_bytes_of(actual), _bytes_of(expected)), "equal numbers, and other bytes"


def _bytes_of(tensor):
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg()
    return dense.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def outcome(model, step, context, seed=0):
    """The gradients, buffers and random state after `step(model)`, on a copy of the model."""
    model = copy.deepcopy(model)
    torch.manual_seed(seed)
    with context:
        step(model)
    device = next(model.parameters()).device
    return {
        "gradients": {name: p.grad for name, p in model.named_parameters()},
        "buffers": dict(model.named_buffers()),
        "next draw": torch.rand(4, device=device),
    }


def assert_same_outcome(model, plain_step, step, context, steps=1, within=None):
    """`within` is how many bytes may be held for backward, as the allocator sees it."""
    for seed in range(steps):
        expected, actual = run_both(
            functools.partial(outcome, model, plain_step, contextlib.nullcontext(), seed),
            functools.partial(outcome, model, step, context, seed),
            within,
            next(model.parameters()).device,
        )
        assert any(gradient is not None for gradient in expected["gradients"].values())
        assert_identical(actual, expected)


def assert_exact(model, step, scheduler, steps=1, within=None):
    """Return the report of the last step."""
    assert_same_outcome(model, step, step, scheduler, steps, within)
    return scheduler.report()


def saved_bytes(model, step):
    """What plain autograd saves, weights and buffers aside."""
    model = copy.deepcopy(model)
    weights = {t.untyped_storage().data_ptr() for t in (*model.parameters(), *model.buffers())}
    storages = {}

    def pack(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            storages[storage.data_ptr()] = storage
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        step(model)
    return sum(storage.nbytes() for storage in storages.values())


def on_a_thread(work, *args):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(work, *args).result()
