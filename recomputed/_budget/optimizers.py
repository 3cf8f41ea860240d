"""Guesses at what an optimizer will allocate: for advice, and to refuse early a loop that cannot fit.

Nothing else depends on these. An optimizer that is not listed is managed like any other.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from recomputed._budget.census import parts_of

_Group = Mapping[str, Any]

#: By the class that defines `step`: how many tensors as large as a parameter it is sure to keep for each.
_STATE: dict[str, Callable[[_Group], float]] = {
    "torch.optim._adafactor.Adafactor": lambda group: 0,
    "torch.optim._muon.Muon": lambda group: 1,
    "torch.optim.adadelta.Adadelta": lambda group: 2,
    "torch.optim.adagrad.Adagrad": lambda group: 1,
    "torch.optim.adam.Adam": lambda group: 2 + bool(group["amsgrad"]),
    "torch.optim.adamax.Adamax": lambda group: 2,
    "torch.optim.asgd.ASGD": lambda group: 1,
    "torch.optim.nadam.NAdam": lambda group: 2,
    "torch.optim.radam.RAdam": lambda group: 2,
    "torch.optim.rmsprop.RMSprop": lambda group: 1 + bool(group["momentum"]) + bool(group["centered"]),
    "torch.optim.rprop.Rprop": lambda group: 2,
    "torch.optim.sgd.SGD": lambda group: bool(group["momentum"]),
    "torch.optim.sparse_adam.SparseAdam": lambda group: 2,
    "transformers.optimization.Adafactor": lambda group: group["beta1"] is not None,
    "bitsandbytes.optim.optimizer.Optimizer8bit": lambda group: 1 / 4,
}
# Beside its state, a step holds about this many copies of what it updates. A quantized one works in fp32.
_TEMPORARIES, _QUANTIZED_TEMPORARIES = 3, 8


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """Accelerate and Lightning hand out wrappers."""
    inner = getattr(optimizer, "optimizer", None)
    return unwrapped(inner) if isinstance(inner, Optimizer) and inner is not optimizer else optimizer


def is_torchs_own(optimizer: Optimizer) -> bool:
    """Whether it is known to reach its tensors through torch's ops alone."""
    added = (
        kind
        for kind in type(optimizer).__mro__
        if not kind.__module__.startswith(("torch.optim", "builtins"))
    )
    # torch puts a wrapper of the inherited `step` on each class.
    has_own_methods = any(
        inspect.isfunction(member) and name not in ("__init__", "step")
        for kind in added
        for name, member in vars(kind).items()
    )
    return _author_of_step(optimizer).startswith("torch.optim.") and not has_own_methods


def least_state_bytes(optimizer: Optimizer, group: _Group, parameter_bytes: int) -> int:
    return int(_STATE.get(_author_of_step(optimizer), lambda group: 0)(group) * parameter_bytes)


def temporary_bytes(optimizer: Optimizer, group: _Group, parameter: torch.Tensor, nbytes: int) -> int:
    if not _author_of_step(optimizer).startswith("torch.optim."):
        return nbytes * 4 // min(parameter.element_size(), 4) * _QUANTIZED_TEMPORARIES
    return 0 if group.get("fused") else nbytes * _TEMPORARIES


def bytes_to_come(given: Iterable[Optimizer], device: torch.device) -> tuple[int, int]:
    """The state that these have yet to make, and the most that a step holds beside all state."""
    state_bytes = most_bytes = 0
    for optimizer, group in ((each, group) for each in given for group in each.param_groups):
        sizes = {
            w: sum(part.nbytes for part, _ in parts_of(w, device)) for w in group["params"] if w.requires_grad
        }
        new_bytes = sum(nbytes for weight, nbytes in sizes.items() if not optimizer.state.get(weight))
        state_bytes += least_state_bytes(optimizer, group, new_bytes)
        is_on_lists = group.get("foreach") or (device.type != "cpu" and group.get("foreach", False) is None)
        temporaries = (temporary_bytes(optimizer, group, *each) for each in sizes.items())
        most_bytes = max(
            most_bytes, *temporaries, sum(sizes.values()) * bool(is_on_lists and not group.get("fused"))
        )
    return state_bytes, most_bytes


def _author_of_step(optimizer: Optimizer) -> str:
    # Each decorator on the way has passed these on.
    step = type(optimizer).step
    return f"{step.__module__}.{getattr(step, '__qualname__', '').removesuffix('.step')}"
