"""What a step does when an allocation meets the device's cap, or the end of its memory."""

from __future__ import annotations

from collections.abc import Callable

import torch

from offload.errors import is_out_of_memory, suppress_out_of_memory
from recomputed._budget.sizes import format_bytes
from recomputed._errors import BudgetError
from recomputed._memory.ledger import Ledger
from recomputed._memory.shortage import advise_total, out_of_memory
from recomputed._record.ops import describe
from recomputed._step.step import Step


def make_room(step: Step, nbytes: int, cap_bytes: int, *, is_own_work: bool) -> None:
    """The CPU's pool calls this from inside a kernel, before the allocation."""
    runtime, device = step.runtime, step.runtime.device
    if not step.is_valid or runtime.is_interrupted:
        return
    device.trim()
    if (monitor := step.ledger.limit.monitor) is not None:
        monitor.movable.shed(device.used_bytes() + nbytes - cap_bytes)
    if device.used_bytes() + nbytes <= cap_bytes:
        return
    if is_own_work or runtime.is_working:
        # The table is in the middle of a change. Whoever is changing it evicts, and tries again.
        raise torch.OutOfMemoryError(f"Tried to allocate {format_bytes(nbytes)}.")
    step.hand_over(makes_room=False)
    runtime.run(step.ledger.make_room_for_allocation, nbytes, cap_bytes)


def back_off(step: Step, give_way: Callable[[Ledger], int | None]) -> bool:
    """Return whether `give_way` has made room."""
    runtime = step.runtime
    if step.is_valid and not (runtime.is_interrupted or runtime.is_inherited):
        with suppress_out_of_memory(BudgetError):
            step.hand_over(makes_room=False)
            if (fit_bytes := runtime.run(give_way, step.ledger)) is not None:
                step.ledger.limit.lower_to(fit_bytes)
                return True
    return False


def can_be_tried_again(name: str, overload: str, error: BaseException) -> bool:
    """For one of torch's ops that has raised."""
    if not is_out_of_memory(error):
        return False
    op = describe(getattr(getattr(torch.ops.aten, name.removeprefix("aten::")), overload or "default"))
    # It may have drawn already. Attention's backward has the tag too, but is given its seed.
    return not (op.written or op.is_erratic or (op.is_random and not name.endswith("_backward")))


def explain(step: Step, error: BaseException, *, has_backed_off: bool) -> BudgetError:
    limit = step.ledger.limit
    assert limit.monitor is not None
    total_bytes = limit.monitor.total_bytes
    advised = advise_total(limit, total_bytes, floor_bytes=0)
    story = (
        "and could not be tried again. The next step keeps fewer activations, so run the step again"
        if has_backed_off
        else "with nothing left to evict for it"
    )
    sentences = (
        f"{out_of_memory(step.table)} An op did not fit under total={format_bytes(total_bytes)}, {story}. "
        f"Raise total to {format_bytes(advised)} if the device has that much, or shrink the batch.",
        limit.monitor.movable.advice(),
        f"({error})",
    )
    return BudgetError(" ".join(filter(None, sentences)), advised)
