"""Has backward follow `x.data = other`, as it does in plain autograd.

Autograd keeps an op's input as the very object, and so sees its new data. A saved-tensor hook keeps the old
memory instead. So when the assignment comes, each save of that object is given a replacement.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable

import torch

from recomputed import _compat
from recomputed._memory.packed import Kept, SavedObject
from recomputed._step.hooks import recorded_block


def is_among_inputs(tensor: torch.Tensor, next_nodes: Iterable[int]) -> bool:
    """`next_nodes` has the number that autograd had for its next node, at each save of `tensor`.

    An op saves its result just after it has made that result's node, and as an alias, which does not follow.
    """
    with _compat.no_function_modes():
        own = _compat.node_number_of(tensor)
    return any(number - 1 != own for number in next_nodes)


def follow(tensor: torch.Tensor) -> None:
    """Call it after the assignment."""
    sources = [
        source
        for source in weakref.getweakrefs(tensor)
        if type(source) is SavedObject and is_among_inputs(tensor, [source.next_node])
    ]
    if sources:
        block = recorded_block()
        if block is not None and block.step is not None:
            block.step.leave_script("a saved tensor was given other data")
        replacement = Kept(tensor) if block is None else block.pack(tensor)
        for source in sources:
            source.replacement = replacement
