"""The errors for a `MUST_*` policy that the ledger cannot follow."""

from __future__ import annotations

from torch.utils.checkpoint import CheckpointError
from torch.utils.checkpoint import CheckpointPolicy as Policy

from offload import OffloadError
from recomputed._budget.sizes import format_bytes
from recomputed._graph.rows import Action
from recomputed._memory.table import Table
from recomputed._memory.values import Value


def check_policy(table: Table, value: Value) -> None:
    what = f"a saved tensor of {format_bytes(value.nbytes)} from {value.info.label}"
    if value.policy is Policy.MUST_RECOMPUTE and value.info.fate is not Action.RECOMPUTE:
        raise CheckpointError(
            f"The policy says MUST_RECOMPUTE for {what}, which cannot be rebuilt exactly within the "
            "budget: it is an input, or it depends on code that the recorder cannot see into. "
            "Return PREFER_RECOMPUTE, or wrap that code in recomputed.checkpoint()."
        )
    unmoved = value.policy is Policy.MUST_CPU_OFFLOAD and value.info.fate is not Action.OFFLOAD
    if unmoved and (table.store.capacity_bytes or table.store.failure):
        raise OffloadError(
            f"The policy says MUST_CPU_OFFLOAD for {what}, but the tiers cannot take it "
            f"({table.transfers.fault or table.store.failure or 'they are full'}). "
            "Raise host or disk, or return PREFER_CPU_OFFLOAD."
        )
