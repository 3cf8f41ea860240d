"""Runs `cross_entropy` a few rows at a time, with the same bits.

Whole, its backward holds three tensors the size of the logits: the log-probabilities, and the gradients
before and after them. Here only the logits are saved, and their gradient is written over them:

    forward    logits ─► rows ─► log-probabilities of the targets ─► torch's own reduction
    backward   logits ─► rows ─► log-probabilities ─► gradient, into the same rows

Each row goes through the kernels that it would go through anyway, and those treat every row alike.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from recomputed import _compat
from recomputed._memory.geometry import Geometry

_aten = torch.ops.aten
_CHUNKS = 48
# A chunk starts at a multiple of this, because a CUDA kernel sums in another order at another alignment.
_ROW_MULTIPLE = 16
_LEAST_BYTES = 1 << 20
_NO_REDUCTION, _IGNORED = 0, -100


def can_be_chunked(logits: Tensor, target: Tensor, weight: Tensor | None, label_smoothing: float) -> bool:
    """Any other call is left to torch, which also has the errors for bad ones."""
    tensors = (logits, target) if weight is None else (logits, target, weight)
    if not all(
        isinstance(t, Tensor) and _compat.is_ordinary(t) and t.device == logits.device for t in tensors
    ):
        return False
    if logits.dim() != 2 or not (
        logits.requires_grad and logits.is_contiguous() and logits.is_floating_point()
    ):
        return False
    rows, classes = logits.shape
    if weight is not None and (weight.shape != (classes,) or weight.requires_grad or 4 * rows > classes):
        return False
    return (
        logits.nbytes >= _LEAST_BYTES
        and rows >= 4 * _ROW_MULTIPLE
        and (target.shape, target.dtype) == ((rows,), torch.int64)
        # It sums over each row in an order that depends on the number of rows.
        and not label_smoothing
        and (logits.dtype is torch.float32 or not torch.is_autocast_enabled(logits.device.type))
        and torch.autograd.forward_ad.unpack_dual(logits).tangent is None
    )


def chunked_cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    unrecorded: Callable[[], contextlib.AbstractContextManager[None]],
) -> Tensor:
    with unrecorded():
        picked, _ = _PickedLogProbabilities.apply(logits, target, ignore_index)
    # The same numbers in the same order, for the same kernel. With weights, each row is a class of its own.
    is_ignored = target == ignore_index
    if weight is None:
        classes, table = torch.zeros_like(target), picked.unsqueeze(1)
    else:
        classes, table = (
            torch.arange(len(target), device=target.device),
            picked.unsqueeze(1).expand(-1, len(target)),
        )
        weight = weight[target.masked_fill(is_ignored, 0)]
    return _aten.nll_loss(table, classes.masked_fill(is_ignored, _IGNORED), weight, reduction, _IGNORED)  # type: ignore[no-any-return]


def _chunks(rows: int) -> Iterator[slice]:
    length = max(rows // _CHUNKS // _ROW_MULTIPLE, 1) * _ROW_MULTIPLE
    return (slice(start, start + length) for start in range(0, rows, length))


class _PickedLogProbabilities(torch.autograd.Function):
    """Its second result stands for all the log-probabilities, in a second derivative. It takes no memory."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
        losses = [
            _aten.nll_loss(logits[rows].log_softmax(1), target[rows], None, _NO_REDUCTION, ignore_index)
            for rows in _chunks(len(logits))
        ]
        stand_in = logits.new_zeros(()).expand_as(logits)
        ctx.save_for_backward(logits, target, stand_in)
        ctx.ignore_index = ignore_index
        ctx.set_materialize_grads(False)
        return torch.cat(losses).neg_(), stand_in

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, of_all: Tensor | None) -> tuple[Tensor | None, ...]:
        logits, target, stand_in = ctx.saved_tensors

        if gradient is None and of_all is None:
            return None, None, None
        if gradient is None or of_all is not None or torch.is_grad_enabled():
            whole = _LogProbabilities.apply(stand_in, logits.detach())
            if gradient is not None:
                arguments = target, None, _NO_REDUCTION, ctx.ignore_index, gradient.new_ones(())
                of_picked = _aten.nll_loss_backward(-gradient, whole, *arguments)
                of_all = of_picked if of_all is None else of_picked + of_all
            return _aten._log_softmax_backward_data(of_all, whole, 1, whole.dtype), None, None

        ctx.maybe_clear_saved_tensors()
        storage, geometry = logits.untyped_storage(), Geometry.of(logits)
        del logits
        # The table and the program may hold the storage through a tensor, or through this very object.
        unshared = torch.UntypedStorage(0)
        is_ours = _compat.is_sole_owner(storage) and sys.getrefcount(storage) == sys.getrefcount(unshared)
        logits = geometry.on(storage)
        result = logits if is_ours else torch.empty_like(logits)
        is_ignored = (target == ctx.ignore_index).unsqueeze(1)
        columns, gradient = (each.unsqueeze(1).masked_fill(is_ignored, 0) for each in (target, gradient))
        zeros = torch.zeros_like(logits[next(_chunks(len(logits)))])
        for rows in _chunks(len(logits)):
            part = logits[rows].log_softmax(1)
            of_part = zeros[: len(part)].scatter_(1, columns[rows], gradient[rows])
            _aten._log_softmax_backward_data.out(of_part, part, 1, part.dtype, out=result[rows])
            of_part.scatter_(1, columns[rows], 0)
            del part  # Before the next is made.
        return result, None, None


class _LogProbabilities(torch.autograd.Function):
    """Sends their gradient to the stand-in, to meet the loss's own before the softmax, as in torch."""

    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, logits: Tensor) -> Tensor:
        return logits.log_softmax(1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
