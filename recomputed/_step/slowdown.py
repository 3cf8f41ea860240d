"""Warns of a budget that is met only by replaying the same ops again and again."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from recomputed._budget.sizes import format_bytes
from recomputed._errors import warn_at_caller
from recomputed._plan.planner import make_plan
from recomputed._plan.tracing import make_trace

if TYPE_CHECKING:
    from recomputed._step.step import Step

# Replaying the whole forward once costs a third, or a half where the weights are frozen.
_THRASHING_RATIO = 2
# Less than this is not worth anyone's attention, and on tiny tensors it is only the host's time.
_NOTABLE_SECONDS = 0.5


def warn_if_thrashing(step: Step) -> bool:
    """Return whether it has warned."""
    stats, limit = step.stats, step.ledger.limit
    if step.native is not None:
        step.native.update_timeline()
    lost_seconds, seconds = stats.seconds("replay"), time.perf_counter() - stats.started_at
    ratio = seconds / max(seconds - lost_seconds, seconds / 1000)
    if lost_seconds < _NOTABLE_SECONDS or ratio < _THRASHING_RATIO or not step.log.is_whole:
        return False
    # A plan replays each op once at most.
    calm_bytes = make_plan(make_trace(step.infos(), stats.clock), 0).peak_bytes
    remedies = []
    if calm_bytes > limit.activation_bytes - stats.reserved_bytes:
        remedies.append(f"activations={format_bytes(calm_bytes + stats.reserved_bytes)}")
    if (
        limit.monitor is not None
        and (total := limit.monitor.total_for(calm_bytes)) > limit.monitor.total_bytes
    ):
        remedies.append(f"total={format_bytes(total)}")
    if remedies:
        warn_at_caller(
            f"The budget slows this step about {ratio:.1f} times: the same ops are replayed again and again, "
            f"for {lost_seconds:.1f} s of its {seconds:.1f} s. That ends at {' with '.join(remedies)}"
            + ("." if step.runtime.store.capacity_bytes else ", and a tier (host=, disk=) may end it too.")
        )
    return bool(remedies)
