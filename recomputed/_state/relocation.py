"""Moves modules and optimizers to the compute device, which they do not have to fit.

torch's own code does the moving, one tensor at a time. Each is managed as soon as it is there, so the ones
before it can make room.
"""

from __future__ import annotations

import torch
from torch.optim import Optimizer

from recomputed._budget.workspaces import place_workspaces
from recomputed._state.inventory import Inventory, Kind, Managed
from recomputed._state.manager import Manager


def move(given: Managed, optimizers: list[Optimizer], device: torch.device, manager: Manager) -> None:
    """Raises `BudgetError` before anything has moved. The state of `optimizers` follows their parameters."""
    elsewhere = [weight for weight in given.weights() if weight.device != device]
    coming = Inventory(given, elsewhere[0].device, lambda address, is_watched: None) if elsewhere else None
    if coming is not None:
        coming.scan()
    place_workspaces(device)
    manager.take_stock(coming)
    if coming is None:
        return
    # An optimizer may have parameters that are in none of the modules.
    loose = torch.nn.ParameterList(w for _, _, w in given.trained() if isinstance(w, torch.nn.Parameter))
    moved = set(map(id, elsewhere))
    del elsewhere, coming
    with manager.loading(Kind.WEIGHT):
        for module in (*given.modules, loose):
            module.to(device)
    for optimizer in optimizers:
        if any(id(weight) in moved for weight in optimizer.state):
            manager.load(optimizer, lambda each=optimizer: each.load_state_dict(each.state_dict()))  # type: ignore[misc]
