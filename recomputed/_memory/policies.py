"""Asks the user's policy, and says why a `MUST_*` answer cannot be followed."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import torch
from torch.utils.checkpoint import CheckpointError, CheckpointPolicy

from offload import OffloadError
from recomputed import _compat
from recomputed._budget.sizes import format_bytes
from recomputed._memory.transfers import Transfers

#: The engine's number for a policy is its position here.
POLICIES = (
    *(None, CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE),
    *(CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE),
    *(CheckpointPolicy.MUST_CPU_OFFLOAD, CheckpointPolicy.PREFER_CPU_OFFLOAD),
)


@dataclasses.dataclass(frozen=True)
class SavedActivation:
    """What a policy is asked about.

    Attributes:
        op: The op that made it, or `None` for an input or the result of code that is not recorded.
        shape: The shape of the first view of it that autograd saves.
        dtype: The dtype of that view.
        nbytes: The size of its storage, which is what evicting it frees.
    """

    op: _compat.OpOverload | None
    shape: torch.Size
    dtype: torch.dtype
    nbytes: int


Policy = Callable[[SavedActivation], CheckpointPolicy | None]


def ask(policy: Policy, saved: SavedActivation) -> CheckpointPolicy | None:
    answer = policy(saved)
    if answer is not None and not isinstance(answer, CheckpointPolicy):
        raise TypeError(f"policy returned {answer!r}. Return a CheckpointPolicy member, or None.")
    return answer


def raise_unmet(policy: CheckpointPolicy | None, label: object, nbytes: int, transfers: Transfers) -> None:
    """With no tier at all, `MUST_CPU_OFFLOAD` keeps the tensor."""
    what = f"a saved tensor of {format_bytes(nbytes)} from {label}"
    if policy is CheckpointPolicy.MUST_RECOMPUTE:
        raise CheckpointError(
            f"The policy says MUST_RECOMPUTE for {what}, which cannot be rebuilt exactly within the "
            "budget: it is an input, or it depends on code that the recorder cannot see into. "
            "Return PREFER_RECOMPUTE, or wrap that code in recomputed.checkpoint()."
        )
    if transfers.has_tier or transfers.failure:
        raise OffloadError(
            f"The policy says MUST_CPU_OFFLOAD for {what}, but the tiers cannot take it "
            f"({transfers.failure or 'they are full'}). Raise host or disk, or return PREFER_CPU_OFFLOAD."
        )
