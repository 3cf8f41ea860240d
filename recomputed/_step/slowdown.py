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

# Counts decide, so that a busy machine gets the same warnings as a quiet one. A plain step costs about three
# forwards, so replaying that much doubles it.
_THRASHING_FORWARDS = 3
# Less work than either takes under half a second, and is not worth anyone's attention.
_NOTABLE_OPS, _NOTABLE_BYTES = 5000, 1 << 30


def warn_if_thrashing(step: Step) -> bool:
    """Return whether it has warned. A native step only repeats the replays of one that was looked at."""
    stats, limit = step.stats, step.ledger.limit
    is_notable = stats.replayed_ops >= _NOTABLE_OPS or stats.replayed_bytes >= _NOTABLE_BYTES
    if not (is_notable and step.log.is_whole):
        return False
    infos = step.infos()
    if stats.replayed_bytes < _THRASHING_FORWARDS * sum(info.nbytes for info in infos):
        return False
    # A plan replays each op once at most.
    calm_bytes = make_plan(make_trace(infos, stats.clock), 0).peak_bytes
    remedies = []
    if calm_bytes > limit.activation_bytes - stats.reserved_bytes:
        remedies.append(f"activations={format_bytes(calm_bytes + stats.reserved_bytes)}")
    if (
        limit.monitor is not None
        and (total := limit.monitor.total_for(calm_bytes)) > limit.monitor.total_bytes
    ):
        remedies.append(f"total={format_bytes(total)}")
    if remedies:
        lost_seconds, seconds = stats.seconds("replay"), time.perf_counter() - stats.started_at
        ratio = seconds / max(seconds - lost_seconds, seconds / 1000)
        warn_at_caller(
            f"The budget slows this step about {ratio:.1f} times: the same ops are replayed again and again, "
            f"for {lost_seconds:.1f} s of its {seconds:.1f} s. That ends at {' with '.join(remedies)}"
            + ("." if step.runtime.store.capacity_bytes else ", and a tier (host=, disk=) may end it too.")
        )
    return bool(remedies)
