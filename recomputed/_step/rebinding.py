"""Has backward follow `x.data = other`, as it does in plain autograd.

Autograd keeps an op's input as the very object, and so sees its new data. A saved-tensor hook keeps the old
memory instead. So when the assignment comes, each save of that object is given a replacement.
"""

from __future__ import annotations

import functools
import weakref

import torch

from recomputed import _compat
from recomputed._memory.packed import Kept, Packed, SavedObject
from recomputed._native import build
from recomputed._step.hooks import recorded_block


def follow(tensor: torch.Tensor) -> None:
    """Call it after the assignment."""

    @functools.cache
    def replacement() -> Packed:
        block = recorded_block()
        return Kept(tensor) if block is None else block.pack(tensor)

    def is_input(next_node: int) -> bool:
        """`next_node` is the number that autograd had for its next node, at a save of `tensor`.

        An op saves its result just after it has made that result's node, and as an alias, which stays.
        """
        with _compat.no_function_modes():
            return next_node - 1 != _compat.node_number_of(tensor)

    sources = [
        each for each in weakref.getweakrefs(tensor) if type(each) is SavedObject and is_input(each.next_node)
    ]
    if build.is_loaded():
        build.load().follow_rebinding(tensor, is_input, replacement)
    for source in sources:
        source.replacement = replacement()
