"""The errors for a budget or a `MUST_*` policy that the ledger cannot meet."""

from __future__ import annotations

from torch.utils.checkpoint import CheckpointError
from torch.utils.checkpoint import CheckpointPolicy as Policy

from offload import OffloadError
from recomputed import _torch
from recomputed._budget.monitor import Monitor
from recomputed._budget.sizes import format_apart, format_bytes
from recomputed._errors import BudgetError
from recomputed._ledger.books import Books
from recomputed._ledger.lineage import chain_to
from recomputed._ledger.values import Value
from recomputed._plan.trace import Action


def check_policy(books: Books, value: Value) -> None:
    what = f"a saved tensor of {format_bytes(value.nbytes)} from {value.note.label}"
    if value.policy is Policy.MUST_RECOMPUTE and value.note.fate is not Action.RECOMPUTE:
        raise CheckpointError(
            f"The policy says MUST_RECOMPUTE for {what}, which cannot be rebuilt exactly within the "
            "budget: it is an input, or it depends on code that the recorder cannot see into. "
            "Return PREFER_RECOMPUTE, or wrap that code in recomputed.checkpoint()."
        )
    unmoved = value.policy is Policy.MUST_CPU_OFFLOAD and value.note.fate is not Action.OFFLOAD
    if unmoved and books.store.capacity_bytes:
        raise OffloadError(
            f"The policy says MUST_CPU_OFFLOAD for {what}, but the tiers cannot take it "
            f"({books.tier_fault or 'they are full'}). "
            "Raise host or disk, or return PREFER_CPU_OFFLOAD."
        )


def budget_error(books: Books, monitor: Monitor | None, activation_bytes: int, nbytes: int) -> BudgetError:
    node = _torch.running_node()
    place = "The forward" if node is None else f"The backward ({node.name()})"
    needed = books.used_bytes + nbytes
    if monitor is not None and needed <= activation_bytes:
        return monitor.error(place, needed)
    held = books.held
    opaque_bytes = sum(value.nbytes for value in held if value.recipe is None)
    pinned_bytes = sum(value.nbytes for value in held if value.policy is Policy.MUST_SAVE)
    # What is held because its rebuild would not fit goes on piling up, until there is room for that.
    chains = filter(None, map(chain_to, held))
    enough = max([needed, *(chain.peak_bytes(with_sources=True) + nbytes for chain in chains)])
    remedies = [f"Raise activations to at least {format_bytes(enough)}", "shrink the batch"]
    if 10 * opaque_bytes > needed:
        remedies.append(
            f"give the {format_bytes(opaque_bytes)} that no recorded op can rebuild a tier (host=, "
            "disk=) or a recomputed.checkpoint() region"
        )
    if pinned_bytes:
        remedies.append(f"relax MUST_SAVE, which holds {format_bytes(pinned_bytes)}")
    fault = f" Offloading has failed: {books.tier_fault}" if books.tier_fault else ""
    need, limit = format_apart(needed, activation_bytes)
    return BudgetError(
        f"{place} needs {need} at once, but activations={limit}. {', or '.join(remedies)}.{fault}",
        enough,
    )
