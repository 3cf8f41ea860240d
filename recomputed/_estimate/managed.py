"""Works out, from sizes alone, what `manage` would move under each `total`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

import torch

from recomputed._budget.census import Census
from recomputed._budget.monitor import SPARE_SHARE
from recomputed._estimate.result import ManagedCost
from recomputed._state.inventory import Inventory, Managed, bytes_of

# What the manager leaves free, and uses for state that is on its way.
_MARGIN_RATIO = 1.15


def managed_costs(
    census: Census,
    candidates: Iterable[torch.optim.Optimizer],
    device: torch.device,
    idle_bytes: int,
    step_bytes: int,
) -> tuple[ManagedCost, ...]:
    """The process has `idle_bytes` between steps, as it is now, and at least `step_bytes` more in one."""
    managed = Managed()
    managed.modules.update(dict.fromkeys(census.models.values()))
    managed.optimizers.update(dict.fromkeys(census.optimizers_among(candidates)))
    inventory = Inventory(managed, device, lambda address, is_watched: None)
    inventory.scan()
    trained_bytes = sum(bytes_of(weight, device) for weight in managed.weights() if weight.requires_grad)
    sizes = inventory.sizes_to_come()._replace(gradients=trained_bytes)
    if not inventory.nbytes:
        return ()
    rest_bytes, update_bytes = (
        idle_bytes - inventory.nbytes,
        inventory.largest_update_bytes(with_temporaries=True),
    )
    working_bytes = max(step_bytes + 2 * inventory.largest_bytes, update_bytes)
    costs = []
    for away_bytes in dict.fromkeys(itertools.accumulate(sizes, initial=0)):
        here_bytes = sum(sizes) - away_bytes
        away = sizes.beyond(here_bytes)
        total_bytes = int((rest_bytes + here_bytes + _MARGIN_RATIO * working_bytes) / (1 - SPARE_SHARE))
        written_bytes = away.optimizer + away.gradients + min(away.weights, trained_bytes)
        costs.append(ManagedCost(total_bytes, *away, written_bytes))
    return tuple(costs)
