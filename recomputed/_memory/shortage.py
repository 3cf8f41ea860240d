"""Says why a step does not fit, and which budget to try next.

The true least is known only by running into it. But a limit that has failed is below it, and so is the floor.
So a budget of up to twice those is never more than twice too high, and a few such tries cover any gap.
"""

from __future__ import annotations

import collections
import dataclasses
from typing import NamedTuple

from offload import Device, Store
from recomputed import _compat
from recomputed._budget.limit import Limit
from recomputed._budget.modules import ModuleNames, without_layer_numbers
from recomputed._budget.sizes import format_apart, format_bytes, format_sum
from recomputed._errors import BudgetError
from recomputed._graph.log import COPY, REGION, Log, ValueInfo
from recomputed._memory.transfers import Transfers
from recomputed._plan.floor import Floor, find_floor

_RAISE = 1.6
# Under `total`, a forward that stops early has shown too little to go by.
_BLIND_RAISE = 1.25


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
        if self.other_bytes is None:
            name, advised = "activations", max(needed, int(_RAISE * max(limit.activation_bytes, floor_bytes)))
            figures = "needs {} at once, but activations={}.".format(
                *format_apart(needed, limit.activation_bytes)
            )
        else:
            assert limit.monitor is not None
            name, advised = "total", advise_total(limit, self.other_bytes + needed, floor_bytes)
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
        ]
        if floor is not None:
            cause, remedy = describe_floor(floor, infos, step)
            sentences += [f"The floor under activations is {format_bytes(floor.nbytes)}: {cause}.", remedy]
        if self.is_in_compiled_graph and not (floor and floor.whole_call):
            sentences.append("A compiled graph needs all its saved tensors at once: compile smaller parts.")
        about_state = limit.monitor.movable.advice() if limit.monitor and self.other_bytes is not None else ""
        sentences += [_about_tiers(step), about_state, limit.about_gaps()]
        return BudgetError(" ".join(filter(None, sentences)), advised)


def out_of_memory(device: Device) -> str:
    """Batch-size finders look for " out of memory." (Accelerate), or for that and "CUDA" (Lightning)."""
    return f"This {device.torch_device.type.upper()} step is out of memory."


def advise_total(limit: Limit, needed_bytes: int, floor_bytes: int) -> int:
    assert limit.monitor is not None
    idle_bytes, outlook = limit.monitor.other_at_start, limit.outlook
    least_bytes = max(needed_bytes, idle_bytes + floor_bytes, limit.monitor.total_bytes)
    # The largest result will have a gradient.
    active_bytes = least_bytes - idle_bytes + outlook.largest_bytes
    advised = idle_bytes + _RAISE * active_bytes + limit.census.missing_gradient_bytes() + least_bytes / 50
    if not (outlook.in_backward or floor_bytes):
        advised = max(advised, _BLIND_RAISE * least_bytes)
    return int(min(advised, 1.9 * least_bytes))


def describe_floor(floor: Floor, infos: list[ValueInfo], step: Circumstances) -> tuple[str, str]:
    """What sets it, and what would lower it. Nothing is advised that the step uses already."""
    if floor.pinned_bytes + floor.stuck_bytes <= max(floor.largest.nbytes, floor.nbytes // 2):
        largest = floor.largest
        cause = f"the largest saved tensor, from {largest.label}" + _in_module([largest])
        if floor.nbytes > largest.nbytes:
            cause = f"rebuilding tensors such as {cause}"
        if floor.whole_call is not None:
            return f"what {floor.whole_call.label} saves{_in_module([floor.whole_call])}", (
                "Its backward needs all of that at once, so no tier lowers it. If it is a whole model, "
                "compile each block on its own instead, as in `for block in model.layers: block.compile()`."
            )
        if "log_softmax" in str(largest.label) or largest.nbytes == step.logit_bytes:
            return cause, (
                "If these are a language model's logits, use a chunked loss such as "
                "torch.nn.functional.linear_cross_entropy."
            )
        return cause, "To lower it, run that op in chunks, or on a smaller batch."
    if floor.pinned_bytes >= floor.stuck_bytes:
        pinned = [info for info in floor.staying if info.must_stay]
        return "tensors that a policy keeps" + _in_module(pinned), "To lower it, relax MUST_SAVE."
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
        "saved tensors that no recorded op can rebuild" + _in_module(floor.staying) + why,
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
