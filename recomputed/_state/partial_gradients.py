"""Finds the gradients that autograd holds while it waits for more of the same weight's.

A weight that is used twice gets its gradient only when both parts are there. After two forwards, as in DPO,
autograd so holds a part for every weight through half of backward, where no hook of a weight can see it.

    MmBackward (second forward) ─► TBackward ─┐
                                              ├─► AccumulateGrad
    MmBackward (first forward)  ─► TBackward ─┘
"""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from recomputed import _compat

#: Gets a part of a gradient, and its weight. It may return a tensor to take that part's place.
Adopt = Callable[[torch.Tensor, torch.Tensor], torch.Tensor | None]


@contextlib.contextmanager
def heard_of(roots: Iterable[object], adopt: Adopt) -> Iterator[None]:
    """Around a backward from these tensors."""
    with contextlib.ExitStack() as hooks:
        for waiting, producers in _producers(roots).items():
            if len(producers) > 1 and (weight := _weight_of(waiting)) is not None:
                for node, position in producers:
                    hooks.enter_context(node.register_hook(functools.partial(_tell, adopt, position, weight)))
        yield


def _producers(roots: Iterable[object]) -> dict[Any, list[tuple[Any, int]]]:
    producers = collections.defaultdict(list)
    stack = [node for root in roots if isinstance(root, torch.Tensor) and (node := _compat.node_of(root))]
    while stack:
        node = stack.pop()
        for position, (following, _) in enumerate(_compat.next_nodes(node)):
            if following is not None:
                if following not in producers:
                    stack.append(following)
                producers[following].append((node, position))
    return producers


def _weight_of(node: Any) -> torch.Tensor | None:
    # Under autocast all uses share one cast of the weight.
    if node.name() == "ToCopyBackward0":
        node = node.next_functions[0][0]
    weight = getattr(node, "variable", None)
    return weight if isinstance(weight, torch.nn.Parameter) else None


def allow_adding_in_place(gradient: torch.Tensor, weight: torch.Tensor) -> torch.Tensor | None:
    """A matmul's gradient is a view, so autograd would take a third tensor for the sum of two."""
    return None if gradient.requires_grad else gradient.detach()


@_compat.never_compiled
def _tell(
    adopt: Adopt, position: int, weight: torch.Tensor, gradients: tuple[Any, ...], _: object
) -> tuple[Any, ...] | None:
    # A custom Function's tuple has its tensor inputs only, as its edges do.
    other = None if gradients[position] is None else adopt(gradients[position], weight)
    return None if other is None else (*gradients[:position], other, *gradients[position + 1 :])
