"""Says why the state does not fit, and which tier to add."""

from __future__ import annotations

from recomputed._budget.sizes import format_bytes
from recomputed._errors import BudgetError
from recomputed._plan.share import StateBytes
from recomputed._state.pager import Pager

# Activations and temporaries come on top.
_RAISE = 1.25


def error(pager: Pager, sizes: StateBytes, least_bytes: int = 0) -> BudgetError:
    homes, rest_bytes, least_bytes = pager.homes, pager.rest_bytes, least_bytes or pager.least_bytes
    tier_bytes = homes.used_bytes if pager.mover.failure else homes.capacity_bytes
    advised = int(_RAISE * max(rest_bytes + max(sum(sizes) - tier_bytes, least_bytes), pager.total_bytes))
    optimizer, gradients, weights, rest, total = map(format_bytes, (*sizes, rest_bytes, pager.total_bytes))
    sentences = [
        f"This loop needs {weights} for weights, {gradients} for gradients and {optimizer} for optimizer",
        f"state, and the rest of the process has {rest}, but total={total}.",
        advice(pager, sum(sizes))
        if rest_bytes + least_bytes < pager.total_bytes
        else f"Its largest parameter needs {format_bytes(least_bytes)} at once.",
        _about_aliases(pager.inventory.aliased_bytes()),
        f"With the tiers as they are, try total={format_bytes(advised)}. No weight has been changed.",
    ]
    return BudgetError(" ".join(filter(None, sentences)), advised)


def _about_aliases(nbytes: int) -> str:
    if not nbytes:
        return ""
    return (
        f"The rest includes {format_bytes(nbytes)} of weights that cannot move, since a file, a process or "
        "other code shares their memory: clone them, or drop the other references."
    )


def advice(pager: Pager, state_bytes: int = 0) -> str:
    """Nothing, if the tier can take all the state."""
    homes, state_bytes = pager.homes, max(state_bytes, pager.inventory.nbytes)
    enough = f'{homes.tier}="{format_bytes(int(_RAISE * state_bytes))}"'
    subject = "Weights, gradients and optimizer state"
    if homes.failure is None and homes.capacity_bytes < state_bytes:
        if not homes.capacity_bytes:
            return f"{subject} have no tier to move to: add {enough} to the MemoryBudget."
        return (
            f"{subject} have only {format_bytes(homes.capacity_bytes)} of their tier: raise it to {enough}."
        )
    if failure := pager.mover.failure or (homes.capacity_bytes < state_bytes and homes.failure):
        remedy = "Free some RAM" if homes.copies else "Free some space there, or set another disk_dir"
        return f"{subject} could not all be moved: {(homes.failure or failure).rstrip('.')}. {remedy}."
    return ""
