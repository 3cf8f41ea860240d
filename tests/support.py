"""Runs a program with and without a scheduler, and compares all that it leaves behind."""

import concurrent.futures
import contextlib
import copy

import torch

from recomputed import CheckpointPolicy, MemoryBudget, RecomputeScheduler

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


def recomputing():
    return scheduler_with(policy=always(CheckpointPolicy.PREFER_RECOMPUTE))


def offloading():
    return scheduler_with(disk="1GiB", policy=always(CheckpointPolicy.PREFER_CPU_OFFLOAD))


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True)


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


def assert_exact(model, step, scheduler, steps=1):
    """Return the report of the last step."""
    for seed in range(steps):
        expected = outcome(model, step, contextlib.nullcontext(), seed)
        assert any(gradient is not None for gradient in expected["gradients"].values())
        assert_identical(outcome(model, step, scheduler, seed), expected)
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
