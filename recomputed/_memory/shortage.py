"""Says why a step does not fit, and which budget to try next.

The true least is known only by running into it. But a limit that has failed is below it, and so is the floor.
So a budget of up to twice those is never more than twice too high, and a few such tries cover any gap.
Gradients and optimizer state that are yet to come are known, and are added.
"""

from __future__ import annotations

import collections
import dataclasses
import gc
from typing import NamedTuple

from offload import Device, Store
from recomputed import _compat
from recomputed._budget import optimizers
from recomputed._budget.limit import Limit
from recomputed._budget.modules import ModuleNames, without_layer_numbers
from recomputed._budget.sizes import format_apart, format_bytes, format_sum
from recomputed._budget.state import FixedState
from recomputed._errors import BudgetError
from recomputed._graph.log import COPY, REGION, Log, ValueInfo
from recomputed._graph.opaque import OpaqueCode
from recomputed._memory.transfers import Transfers
from recomputed._plan.floor import Cause, Floor, find_floor

_RAISE = 1.6
# Under `total`, a forward that stops early has shown too little to go by.
_BLIND_RAISE, _MOST_RAISE = 1.25, 1.9
# State takes this many times its size, in an allocator or in a tier.
_GAPS = 1.1


class Circumstances(NamedTuple):
    """What a step had to work with."""

    log: Log
    limit: Limit
    store: Store
    transfers: Transfers
    #: The size of the input of its last large cross-entropy.
    logit_bytes: int


@dataclasses.dataclass
class Shortage:
    """The figures at the moment when something did not fit."""

    place: str
    held_bytes: int
    wanted_bytes: int
    #: What the rest of the process had, if `total` is the limit that was met.
    other_bytes: int | None
    is_in_compiled_graph: bool

    @staticmethod
    def now(limit: Limit, held_bytes: int, wanted_bytes: int, *, of_total: bool = False) -> Shortage:
        node, module = _compat.running_node(), ModuleNames(limit.census).current()
        place = f"The backward ({node.name()})" if node else "The forward" + _naming(" of", module)
        of_total |= held_bytes + wanted_bytes <= limit.activation_bytes
        other_bytes = limit.monitor.other_bytes if limit.monitor and of_total else None
        is_compiled = node is not None and node.name().startswith("CompiledFunction")
        return Shortage(place, held_bytes, wanted_bytes, other_bytes, is_compiled)

    def error(self, step: Circumstances) -> BudgetError:
        limit, infos = step.limit, step.log.infos() if step.log.is_whole else []
        floor = find_floor(infos, has_tier=_has_room_in_tiers(step))
        floor_bytes, needed = floor.nbytes if floor else 0, self.held_bytes + self.wanted_bytes
        # An input that is too large to copy leaves its results with no recipe, but only under this budget.
        copies = [info.nbytes for info in infos if info.label is COPY and info.nbytes > limit.ceiling_bytes]
        if copies and min(copies) < floor_bytes:
            floor, floor_bytes = None, min(copies)
        about_state = ""
        if self.other_bytes is None:
            name, advised = "activations", max(needed, int(_RAISE * max(limit.activation_bytes, floor_bytes)))
            figures = "needs {} at once, but activations={}.".format(
                *format_apart(needed, limit.activation_bytes)
            )
        else:
            assert limit.monitor is not None
            name = "total"
            advised, about_state = advise_total(limit, self.other_bytes + needed, floor_bytes)
            parts = self.other_bytes, self.held_bytes, self.wanted_bytes
            need, total, (other, held, wanted) = format_sum(parts, limit.monitor.total_bytes)
            figures = (
                f"needs {need} at once, but total={total}. Of that, {other} is outside the scheduler's "
                "control (weights, gradients, optimizer state, temporaries, tensors that the program holds), "
                f"{held} is saved tensors that cannot go now, and {wanted} is about to be allocated."
            )
        sentences = [
            out_of_memory(step.store.device),
            f"{self.place} {figures}",
            f"Try {name}={format_bytes(advised)}, or shrink the batch.",
            about_state,
        ]
        if floor is not None:
            cause, remedy = describe_floor(floor, infos, step)
            sentences += [f"The floor under activations is {format_bytes(floor.nbytes)}: {cause}.", remedy]
        if self.is_in_compiled_graph and not (floor and _compiled_graph(floor)):
            sentences.append("A compiled graph needs all its saved tensors at once: compile smaller parts.")
        sentences += [_about_tiers(step), limit.about_gaps()]
        return BudgetError(" ".join(filter(None, sentences)), advised)


def out_of_memory(device: Device) -> str:
    """Batch-size finders look for " out of memory." (Accelerate), or for that and "CUDA" (Lightning)."""
    return f"This {device.torch_device.type.upper()} step is out of memory."


def advise_total(limit: Limit, needed_bytes: int, floor_bytes: int) -> tuple[int, str]:
    """A `total` for the whole loop, and what could be done about weights, gradients and optimizer state."""
    assert limit.monitor is not None
    idle_bytes, outlook, census = limit.monitor.other_at_start, limit.outlook, limit.census
    least_bytes = max(needed_bytes, idle_bytes + floor_bytes, limit.monitor.total_bytes)
    # The largest result will have a gradient.
    active_bytes = least_bytes - idle_bytes + outlook.largest_bytes
    advised = idle_bytes + _RAISE * active_bytes + least_bytes / 50
    if not (outlook.in_backward or floor_bytes):
        advised = max(advised, _BLIND_RAISE * least_bytes)
    advised = int(min(advised, _MOST_RAISE * least_bytes))
    if not isinstance(limit.monitor.movable, FixedState):
        return advised, limit.monitor.movable.advice()
    # Nothing has handed them over, and they may not have run yet.
    found = census.optimizers_among(gc.get_objects())
    new_bytes, temporary_bytes = optimizers.bytes_to_come(found, limit.torch_device)
    gradient_bytes = census.missing_gradient_bytes()
    update_bytes = int(_GAPS * (idle_bytes + gradient_bytes + new_bytes + temporary_bytes)) * bool(found)
    advised += gradient_bytes + new_bytes
    state_bytes = census.state_bytes() + census.optimizer_bytes(found) + new_bytes
    would_manage_do = advised - state_bytes < limit.monitor.total_bytes
    return max(advised, update_bytes), _offer_manage(limit, state_bytes) if would_manage_do else ""


def _offer_manage(limit: Limit, state_bytes: int) -> str:
    room = format_bytes(int(_GAPS**2 * state_bytes))
    tier = (
        f'disk="{room}" in the MemoryBudget' if limit.torch_device.type == "cpu" else f"up to {room} of RAM"
    )
    return (
        f"Or keep this total, and call scheduler.manage(model, optimizer) before the loop, with {tier}: "
        f"weights, gradients and optimizer state come to {format_bytes(state_bytes)}, and can then leave."
    )


def describe_floor(floor: Floor, infos: list[ValueInfo], step: Circumstances) -> tuple[str, str]:
    """What sets it, and what would lower it. Nothing is advised that the step uses already."""
    culprits = floor.culprits
    if floor.cause is Cause.MUST_SAVE:
        return "tensors that a policy keeps" + _in_module(culprits), "To lower it, relax MUST_SAVE."
    if floor.cause is Cause.NO_RECIPE:
        return _describe_stuck(culprits, infos, step)
    if (graph := _compiled_graph(floor)) is not None:
        return f"what {graph.label} saves{_in_module([graph])}", (
            "Its backward needs all of that at once, so no tier lowers it. If it is a whole model, "
            "compile each block on its own instead, as in `for block in model.layers: block.compile()`."
        )
    largest = max(culprits, key=lambda info: (info.nbytes, info.index))
    remedy = "To lower it, run that op in chunks, or on a smaller batch."
    if floor.cause is Cause.REBUILDING:
        cause = f"rebuilding tensors such as one from {largest.label}{_in_module([largest])}"
        remedy = "To lower it, add a tier (host=, disk=), or run that op in chunks or on a smaller batch."
    elif 2 * largest.nbytes > floor.nbytes:
        cause = f"the largest saved tensor, from {largest.label}{_in_module([largest])}"
    else:
        last = max(culprits, key=lambda info: info.saved_from or 0)
        cause = f"{len(culprits)} tensors that one op's backward needs at once{_in_module([last])}"
    if "log_softmax" in str(largest.label) or largest.nbytes == step.logit_bytes:
        remedy = (
            "If these are a language model's logits, use a chunked loss such as "
            "torch.nn.functional.linear_cross_entropy."
        )
    return cause, remedy


def _compiled_graph(floor: Floor) -> ValueInfo | None:
    """One of its results, if what a compiled graph saves sets the floor."""
    made = [info for info in floor.culprits if isinstance(info.label, OpaqueCode) and info.label.is_compiled]
    return made[0] if floor.cause is Cause.NEEDED_AT_ONCE and len(made) > 1 else None


def _describe_stuck(
    culprits: list[ValueInfo], infos: list[ValueInfo], step: Circumstances
) -> tuple[str, str]:
    store, remedies = step.store, []
    if failure := step.transfers.failure:
        remedies.append(f"working tiers ({failure.rstrip('.')})")
    elif store.capacity_bytes:
        remedies.append("larger tiers")
    else:
        remedies.append("a tier (host=, disk=)")
    if not any(info.label is REGION and info.opaque is None for info in infos):
        remedies.append("a recomputed.checkpoint() region")
    why = f" ({step.log.obstacle})" if step.log.obstacle else ""
    return (
        "saved tensors that no recorded op can rebuild" + _in_module(culprits) + why,
        f"To lower it, give those that no recorded op can rebuild {' or '.join(remedies)}.",
    )


def _in_module(infos: list[ValueInfo]) -> str:
    if len(infos) == 1:
        return _naming(" in", infos[0].module)
    by_module: collections.Counter[str] = collections.Counter()
    for info in infos:
        by_module[without_layer_numbers(info.module)] += info.nbytes * bool(info.module)
    module, nbytes = by_module.most_common(1)[0]
    return _naming(", above all in", module if nbytes else "")


def _naming(lead: str, module: str) -> str:
    """A part of a `Sequential` has only a number for its name."""
    return f"{lead} {'module ' * (not module[0].isalpha())}{module}" if module else ""


def _has_room_in_tiers(step: Circumstances) -> bool:
    return bool(step.store.capacity_bytes) and not _about_tiers(step)


def _about_tiers(step: Circumstances) -> str:
    if failure := step.transfers.failure:
        return f"Offloading has failed: {failure}"
    if step.store.capacity_bytes and not step.store.has_room(step.limit.outlook.largest_bytes):
        return "The tiers are full, so it may also help to raise host or disk."
    return ""
