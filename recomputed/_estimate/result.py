"""What `estimate` found."""

from __future__ import annotations

import dataclasses
import os

from recomputed._budget.sizes import format_bytes
from recomputed._report.report import plotting


@dataclasses.dataclass(frozen=True)
class BudgetCost:
    """One budget, and how long a step would take under it.

    Attributes:
        activation_bytes: The budget, as `activations`.
        total_bytes: About the same budget, as `total`.
        seconds: With no tier.
        seconds_with_tier: With pinned memory, or on a CPU a disk. `None` if there is none that works.
    """

    activation_bytes: int
    total_bytes: int
    seconds: float
    seconds_with_tier: float | None


@dataclasses.dataclass(frozen=True)
class ManagedCost:
    """One `total` for the whole loop with `manage`, worked out from sizes.

    Attributes:
        total_bytes: About the least at which no more than the next three has to leave the device.
        offloaded_optimizer_bytes: The optimizer state that lives in a tier.
        offloaded_gradient_bytes: The same for gradients.
        offloaded_weight_bytes: The same for weights.
        written_bytes: What they write to that tier each step. Clipping writes the gradients once more.
    """

    total_bytes: int
    offloaded_optimizer_bytes: int
    offloaded_gradient_bytes: int
    offloaded_weight_bytes: int
    written_bytes: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Estimate:
    """Whether a step fits a budget, and at what cost.

    Attributes:
        plain_activation_bytes: What the plain step saves for backward, weights aside.
        least_activation_bytes: The smallest `activations` that fits with no tier.
        least_total_bytes: The same for `total`, for the whole loop. It counts the state and the step of each
            optimizer that exists for the weights.
        plain_seconds: The step's time with room to spare.
        costs: Budgets from the least up to one that evicts nothing.
        floor_cause: What sets the least budget.
        floor_remedy: What would lower it.
        managed_costs: Totals for the whole loop, from one that moves no state to one that moves it all.
    """

    plain_activation_bytes: int
    least_activation_bytes: int
    least_total_bytes: int
    plain_seconds: float
    costs: tuple[BudgetCost, ...]
    floor_cause: str
    floor_remedy: str
    managed_costs: tuple[ManagedCost, ...] = ()

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw time against the budget, with and without a tier."""
        with plotting():
            from recomputed._estimate.plot import draw
        draw(self, path)

    def __str__(self) -> str:
        rows = [("activations", "total", "time", "with a tier")]
        for cost in reversed(self.costs):
            sizes = format_bytes(cost.activation_bytes), format_bytes(cost.total_bytes)
            rows.append((*sizes, self._time(cost.seconds), self._time(cost.seconds_with_tier)))
        lines = [
            f"The plain step saves {format_bytes(self.plain_activation_bytes)}.",
            f"The least that fits with no tier is activations={format_bytes(self.least_activation_bytes)}, "
            f"or total={format_bytes(self.least_total_bytes)}.",
            "",
            *("{:>11}{:>13}{:>19}{:>19}".format(*row) for row in rows),
        ]
        if self.floor_cause:
            lines += ["", f"The floor is set by {self.floor_cause}.", self.floor_remedy]
        if self.managed_costs:
            table = [("total", "optimizer state", "gradients", "weights", "written each step")]
            table += [tuple(map(format_bytes, dataclasses.astuple(cost))) for cost in self.managed_costs]  # type: ignore[misc]
            lines += [
                "",
                "With manage(), the whole loop fits in about this total, with this much in a tier:",
                "",
            ]
            lines += ["{:>11}{:>18}{:>13}{:>13}{:>20}".format(*row) for row in table]
        return "\n".join(lines)

    def _time(self, seconds: float | None) -> str:
        return "-" if seconds is None else f"{seconds:.3g} s  {seconds / self.plain_seconds:.2f}x"
