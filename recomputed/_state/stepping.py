"""Runs an optimizer's step part by part, each with its weights, gradients and state on the device."""

from __future__ import annotations

import contextlib

from torch.optim import Optimizer

from offload.errors import suppress_out_of_memory
from recomputed._state import split_step
from recomputed._state.inventory import Entry, Inventory, is_sharded
from recomputed._state.order import Order
from recomputed._state.pager import SMALL_RESULTS_BYTES, Pager
from recomputed._state.split_step import Part


def needs_parts(pager: Pager, parts: list[Part]) -> bool:
    nbytes = sum(sum(part.sizes) for part in parts)
    has_shards = any(is_sharded(weight) for part in parts for weight in part.weights)
    return bool(pager.homes.all) or nbytes > pager.free_bytes or has_shards


def step_in_parts(pager: Pager, optimizer: Optimizer, parts: list[Part]) -> None:
    inventory, device = pager.inventory, pager.device
    with pager.working():
        uses = [_entries_of(inventory, optimizer, part) for part in parts]
        pager.follow(Order([entry.key for written, read in uses for entry in written + read]))
    attributes = {}
    # On a CPU the cap refuses nothing here. Its pool spares the temporaries their page faults.
    pooled = contextlib.nullcontext() if device.is_accelerator else device.capped(pager.total_bytes)
    with pooled:
        for part, (written, read) in zip(parts, uses, strict=True):
            with pager.working():
                pager.clean()
                pager.use(written + read, written, sum(part.sizes))
                _cache_blocks(pager, part.sizes)
            attributes = split_step.step_part(optimizer, part.weights)
            with pager.working():
                pager.mover.let_go()
                _entries_of(inventory, optimizer, part)  # Its first step makes its state.
        vars(optimizer).update(attributes)


def _entries_of(inventory: Inventory, optimizer: Optimizer, part: Part) -> tuple[list[Entry], list[Entry]]:
    """Those that its step writes, and those that it reads."""
    written, read = [], []
    for weight in part.weights:
        written += inventory.of_weight(weight) + inventory.of_state(optimizer, weight)
        read += inventory.of_gradient(weight)
    return written, read


def _cache_blocks(pager: Pager, sizes: list[int]) -> None:
    """A step must not run out of memory half way. So it has no cap, and finds these blocks, which had one.

    One block for all would not do: the allocator never cuts a small tensor from a large block.
    """
    while sizes and pager.device.is_accelerator:
        with suppress_out_of_memory(), pager.device.capped(pager.total_bytes):
            list(map(pager.device.allocate, [*sizes, SMALL_RESULTS_BYTES]))
            return
        if not pager.shed(sum(sizes)):
            return
