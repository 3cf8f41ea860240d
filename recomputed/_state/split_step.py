"""Has the user's own optimizer do its step a few parameters at a time.

torch lets a step's pre-hook replace the arguments, `self` among them. So the real `step` gets a twin with no
parameters, and a closure that does the work. Hooks, LR schedulers and `GradScaler` see one step, whenever
they wrapped it, and the optimizer's own `param_groups` never change.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.optim import Optimizer

from recomputed._state import optimizers
from recomputed._state.inventory import bytes_of, is_sharded

# A sharded step may run collectives, so its parts cannot depend on one rank's room.
_SHARDED_PART_ELEMENTS = 1 << 25


@dataclasses.dataclass
class Part:
    weights: list[torch.Tensor] = dataclasses.field(default_factory=list)
    #: The state that its step will make, at the least.
    new_bytes: int = 0
    #: The bytes of each tensor that its step will make: that state, and the temporaries.
    sizes: list[int] = dataclasses.field(default_factory=list)


def split(optimizer: Optimizer, device: torch.device, part_bytes: int) -> list[Part]:
    """The parameters that have gradients, in the optimizer's order."""
    # One that is listed twice is stepped twice, in the part that has it.
    stepped = {
        id(w): (g, w) for g in optimizer.param_groups for w in g["params"] if w.grad is not None
    }.values()
    has_shards = any(is_sharded(weight) for _, weight in stepped)
    parts: list[Part] = []
    room = 0
    for group, weight in stepped:
        nbytes = bytes_of(weight, device)
        state_bytes = optimizers.least_state_bytes(optimizer, group, nbytes)
        size = weight.numel() if has_shards else 2 * nbytes + state_bytes
        if size > room or not parts:
            parts.append(Part())
            room = _SHARDED_PART_ELEMENTS if has_shards else part_bytes
        room -= size
        parts[-1].weights.append(weight)
        if state_bytes and not optimizer.state.get(weight):
            parts[-1].new_bytes += state_bytes
            parts[-1].sizes += [min(nbytes, state_bytes)] * math.ceil(state_bytes / nbytes)
        parts[-1].sizes += optimizers.temporary_sizes(optimizer, group, weight, nbytes)
    return parts


def redirect(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[Optimizer], None]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """What a pre-hook returns to have `run` called in the step's place, after the caller's closure."""
    closure = args[1] if len(args) > 1 else kwargs.get("closure")

    def in_its_place() -> Any:
        loss = None if closure is None else closure()
        run(optimizer)
        return loss

    return (_twin(optimizer, []), *args[2:]), {**kwargs, "closure": in_its_place}


def step_whole(optimizer: Optimizer) -> None:
    _without_hooks(optimizer)(optimizer)


def step_part(optimizer: Optimizer, weights: Collection[torch.Tensor]) -> dict[str, Any]:
    """Return the attributes that the optimizer is to have once all parts are done."""
    chosen, idle = set(map(id, weights)), _idle_parameter()
    # The others keep their places, since bitsandbytes looks up settings by position.
    groups = [
        {**group, "params": [weight if id(weight) in chosen else idle for weight in group["params"]]}
        for group in optimizer.param_groups
    ]
    twin = _twin(optimizer, groups)
    _without_hooks(optimizer)(twin)
    return {**vars(twin), "param_groups": optimizer.param_groups}


def _twin(optimizer: Optimizer, groups: list[dict[str, Any]]) -> Optimizer:
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), param_groups=groups)
    return twin


def _without_hooks(optimizer: Optimizer) -> Callable[[Optimizer], object]:
    return type(optimizer).step.__wrapped__  # type: ignore[attr-defined,no-any-return]


@functools.cache
def _idle_parameter() -> torch.Tensor:
    return torch.empty(0, device="cpu")
