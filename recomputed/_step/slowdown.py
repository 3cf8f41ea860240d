"""Warns of a budget that is met only by replaying the same ops again and again."""

from __future__ import annotations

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
    """Return whether it has warned."""
    log, limit = step.log, step.runtime.limit
    is_notable = log.replayed_ops >= _NOTABLE_OPS or log.replayed_bytes >= _NOTABLE_BYTES
    if not (is_notable and log.is_whole and log.replayed_bytes >= _THRASHING_FORWARDS * log.made_bytes):
        return False
    infos = log.infos()
    # A plan replays each op once at most.
    calm_bytes = make_plan(make_trace(infos, log.clock), 0).peak_bytes
    remedies = []
    if calm_bytes > limit.activation_bytes - log.reserved_bytes:
        remedies.append(f"activations={format_bytes(calm_bytes + log.reserved_bytes)}")
    if (
        limit.monitor is not None
        and (total := limit.monitor.total_for(calm_bytes)) > limit.monitor.total_bytes
    ):
        remedies.append(f"total={format_bytes(total)}")
    if remedies:
        lost_seconds, seconds = log.replay_seconds + step.stats.seconds("replay"), log.age_seconds
        ratio = seconds / max(seconds - lost_seconds, seconds / 1000)
        warn_at_caller(
            f"The budget slows this step about {ratio:.1f} times: the same ops are replayed again and again, "
            f"for {lost_seconds:.1f} s of its {seconds:.1f} s. That ends at {' with '.join(remedies)}"
            + ("." if step.runtime.store.capacity_bytes else ", and a tier (host=, disk=) may end it too.")
        )
    return bool(remedies)
