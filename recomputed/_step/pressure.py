"""What a step does when an allocation meets the device's cap, or the end of its memory.

The CPU's pool asks for room before it allocates. An accelerator's allocator can only throw, and then the op
is tried again: first after an eviction, and if gaps between tensors are the cause, after closing those.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from offload.device import Accelerator
from offload.errors import is_out_of_memory, suppress_out_of_memory
from recomputed import _compat
from recomputed._budget.packing import pack
from recomputed._budget.sizes import format_bytes
from recomputed._errors import BudgetError
from recomputed._memory.shortage import Shortage, advise_total, out_of_memory
from recomputed._record.ops import describe
from recomputed._record.randomness import letting_replays_draw

if TYPE_CHECKING:
    from recomputed._step.runtime import Runtime


def make_room(runtime: Runtime, nbytes: int, cap_bytes: int, *, is_own_work: bool) -> None:
    """The CPU's pool calls this from inside a kernel, before the allocation."""
    engine, device, monitor = runtime.engine, runtime.device, runtime.limit.monitor
    device.trim()
    if monitor is not None:
        monitor.movable.shed(device.used_bytes() + nbytes - cap_bytes)
    if device.used_bytes() + nbytes <= cap_bytes:
        return
    if is_own_work or engine.is_working:
        # The table is in the middle of a change. Whoever is changing it evicts, and tries again.
        raise torch.OutOfMemoryError(f"Tried to allocate {format_bytes(nbytes)}.")
    with letting_replays_draw():
        engine.run(_evict_for_allocation, runtime, nbytes, cap_bytes)


def _evict_for_allocation(runtime: Runtime, nbytes: int, cap_bytes: int) -> None:
    engine, limit = runtime.engine, runtime.limit
    assert limit.monitor is not None

    def fits(spare_bytes: int = 0) -> bool:
        return runtime.device.used_bytes() + nbytes + spare_bytes <= cap_bytes

    engine.take_over_released()
    before = engine.used_bytes
    # Each such call is slow, so it leaves room for the small allocations that follow.
    while not fits(cap_bytes // 200) and engine.evict_one(not fits()):
        pass
    limit.trim(engine.measured_bytes, force=True)
    if not fits():
        # What the allocator keeps clear of `total` counts as the process's.
        wanted_bytes = nbytes + limit.monitor.total_bytes - cap_bytes
        engine.fall_short(Shortage.now(limit, engine.used_bytes, wanted_bytes, of_total=True), fits)
    elif engine.used_bytes < before:
        limit.monitor.note_shortage(engine.used_bytes, before - engine.used_bytes)


def relieve(runtime: Runtime) -> int | None:
    """For an op that will be tried again. Return what to stay under, or `None` if nothing helped."""
    engine, limit, device = runtime.engine, runtime.limit, runtime.device
    engine.has_side_stream = False
    if engine.is_on_side_stream:
        return None  # The replay can wait until it is needed, and then has the program's pool.
    spare_bytes = limit.monitor.movable.spare_bytes if limit.monitor else 0
    has_more_gaps = device.take_sampled_peak() - device.used_bytes() > engine.used_bytes + spare_bytes
    # Evicting comes first in any case, or what is compacted might not fit again.
    fit_bytes = shrink(runtime)
    if (fit_bytes is None or (has_more_gaps and runtime.compacted_at is None)) and _compact(runtime):
        return limit.known_fit_bytes if fit_bytes is None else fit_bytes
    return fit_bytes


def shrink(runtime: Runtime) -> int | None:
    """Give up a quarter of what is held. Return what to stay under, or `None` if nothing could go."""
    engine, limit = runtime.engine, runtime.limit
    if limit.monitor is not None and limit.monitor.movable.relieve():
        return limit.known_fit_bytes
    engine.take_over_released()
    before = engine.used_bytes
    while engine.used_bytes > 0.75 * before and engine.evict_one(engine.used_bytes == before):
        pass
    return max(engine.used_bytes, before // 2) if engine.used_bytes < before else None


def _compact(runtime: Runtime) -> bool:
    """Unless that has been tried for this very op."""
    engine, device, clock = runtime.engine, runtime.device, runtime.log.clock
    if not isinstance(device, Accelerator) or (clock, device.used_bytes()) == runtime.compacted_at:
        return False
    engine.finish_checks()  # What they keep may be all that is left in the side stream's pool.
    node = _compat.running_node()
    # A forward that fails must leave earlier gradients whole.
    weights = () if node is None else runtime.limit.census.weights_with_gradients()
    # Only code from outside torch keeps the address of a saved tensor from one op to the next.
    may_be_in_use = node is not None and not _compat.is_custom_node(node)
    engine.move_held(may_be_in_use, functools.partial(pack, device, weights))
    runtime.compacted_at, runtime.has_compacted = (clock, device.used_bytes()), True
    return True


def back_off(runtime: Runtime, give_way: Callable[[Runtime], int | None]) -> bool:
    """Return whether `give_way` has made room."""
    engine = runtime.engine
    if not (engine.is_interrupted or engine.is_inherited):
        with suppress_out_of_memory(BudgetError):
            if (fit_bytes := engine.run(give_way, runtime)) is not None:
                runtime.limit.lower_to(fit_bytes)
                return True
    return False


def can_be_tried_again(name: str, overload: str, error: BaseException) -> bool:
    """For one of torch's ops that has raised."""
    if not is_out_of_memory(error):
        return False
    op = describe(getattr(getattr(torch.ops.aten, name.removeprefix("aten::")), overload or "default"))
    # It may have drawn already. Attention's backward has the tag too, but is given its seed.
    return not (op.written or op.is_erratic or (op.is_random and not name.endswith("_backward")))


def explain(runtime: Runtime, error: BaseException, *, has_backed_off: bool) -> BudgetError:
    limit = runtime.limit
    assert limit.monitor is not None
    total_bytes = limit.monitor.total_bytes
    advised, about_state = advise_total(limit, total_bytes, floor_bytes=0)
    story = (
        "and could not be tried again. The next step keeps fewer activations, so run the step again"
        if has_backed_off
        else "with nothing left to evict for it"
    )
    sentences = (
        f"{out_of_memory(runtime.device)} An op did not fit under total={format_bytes(total_bytes)},",
        f"{story}. Raise total to {format_bytes(advised)} if the device has that much, or shrink the batch.",
        about_state,
        f"({error})",
    )
    return BudgetError(" ".join(filter(None, sentences)), advised)
