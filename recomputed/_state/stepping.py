"""Runs an optimizer's step part by part, each with its weights, gradients and state on the device."""

from __future__ import annotations

import contextlib

import torch
from torch.optim import Optimizer

from recomputed._state import split_step
from recomputed._state.inventory import is_sharded
from recomputed._state.order import Order
from recomputed._state.pager import Pager
from recomputed._state.split_step import Part


def needs_parts(pager: Pager, parts: list[Part]) -> bool:
    nbytes = sum(part.new_bytes + part.temporary_bytes for part in parts)
    has_shards = any(is_sharded(weight) for part in parts for weight in part.weights)
    return bool(pager.homes.all) or nbytes > pager.free_bytes or has_shards


def step_in_parts(pager: Pager, optimizer: Optimizer, parts: list[Part]) -> None:
    inventory = pager.inventory
    written = [
        [
            entry
            for w in part.weights
            for entry in (*inventory.of_weight(w), *inventory.of_state(optimizer, w))
        ]
        for part in parts
    ]
    used = [
        writes + [entry for weight in part.weights for entry in inventory.of_gradient(weight)]
        for part, writes in zip(parts, written, strict=True)
    ]
    pager.follow(Order([entry.key for entries in used for entry in entries]))
    attributes = {}
    # On a CPU the cap refuses nothing here. Its pool spares the temporaries their page faults.
    pooled = (
        contextlib.nullcontext() if pager.device.is_accelerator else pager.device.capped(pager.total_bytes)
    )
    with split_step.uninterrupted(), pooled:
        for part, entries, writes in zip(parts, used, written, strict=True):
            extra_bytes = part.new_bytes + part.temporary_bytes
            pager.clean()
            pager.use(entries, writes, extra_bytes)
            _cache_a_block(pager, extra_bytes)
            attributes = split_step.step_part(optimizer, part.weights)
            pager.let_go()
            for weight in part.weights:
                inventory.of_state(optimizer, weight)
        vars(optimizer).update(attributes)


def _cache_a_block(pager: Pager, nbytes: int) -> None:
    """A step must not run out of memory half way. So it has no cap, and finds this block, which had one."""
    while nbytes and pager.device.is_accelerator:
        try:
            with pager.device.capped(pager.total_bytes):
                pager.device.allocate(nbytes)
            return
        except torch.OutOfMemoryError:
            if not pager.shed(nbytes):
                return
