"""Compacts an accelerator's memory in the middle of a step, where evicting does not help."""

from __future__ import annotations

from offload.device import Accelerator
from recomputed import _compat
from recomputed._budget.census import Census
from recomputed._budget.packing import pack
from recomputed._memory.table import Table
from recomputed._memory.values import HELD


def compact(device: Accelerator, table: Table, census: Census) -> None:
    node = _compat.running_node()
    # Only code from outside torch keeps the address of a saved tensor from one op to the next.
    may_be_in_use = node is not None and not _compat.is_custom_node(node)
    own = {
        value: value.storage
        for value in table.held
        if value.state is HELD and value.storage is not None
        if may_be_in_use or _compat.is_sole_owner(value.storage)
    }
    # A forward that fails must leave earlier gradients whole. And a CUDA graph may know where an old one is.
    weights = () if node is None else census.weights_with_new_gradients()
    try:
        pack(device, weights, own.values())
    finally:
        for value, storage in own.items():
            if storage.nbytes() < value.nbytes:
                table.drop(value)
