"""Turns the log of a step into the trace that the planner works on."""

from __future__ import annotations

from recomputed._graph.log import ValueInfo
from recomputed._plan.trace import Trace, TracedOp, TracedValue

_BRIEF_TICKS = 4


def make_trace(infos: list[ValueInfo], ticks: int) -> Trace:
    """A graph may be used after the next step has begun. Such uses count as the trace's last tick."""
    positions = {maker: i for i, maker in enumerate(sorted({n.maker for n in infos if n.maker is not None}))}
    ops = tuple(TracedOp(infos[maker].seconds, infos[maker].inputs) for maker in positions)
    values = tuple(
        TracedValue(0, held_from=0)
        if is_free(info)
        else TracedValue(
            nbytes=info.nbytes,
            op=None if info.maker is None else positions[info.maker],
            held_from=info.held_from,
            saved_until=None if info.saved_from is None else min(info.saved_until or ticks + 1, ticks + 1),
            first_use=info.first_use and min(info.first_use, ticks),
        )
        for info in infos
    )
    return Trace(ops, values, _seconds_at(infos, ticks))


def was_cached(info: ValueInfo) -> bool:
    """Whether autocast's cache held it through the forward. A plan then takes it as part of the weights."""
    return info.is_weight_copy and (info.held_from is None or info.held_from > info.saved_last + _BRIEF_TICKS)


def is_free(info: ValueInfo) -> bool:
    """Whether replays can read it at no cost to the budget."""
    return (info.was_lent and info.held_from is None) or was_cached(info)


def _seconds_at(infos: list[ValueInfo], ticks: int) -> tuple[float, ...]:
    """Spread the ops' times over the ticks. Backward is not recorded, so it is taken to mirror forward."""
    lengths = [0.0] * (ticks + 1)
    packed = unpacked = None
    for info in infos:
        if info.saved_from is not None:
            packed, unpacked = info.saved_from, info.last_use
        if packed is not None:
            lengths[packed] += info.seconds
        if unpacked is not None:
            lengths[min(unpacked, ticks)] += info.backward_ratio * info.seconds
    seconds_at = [0.0]
    for length in lengths:
        seconds_at.append(seconds_at[-1] + length)
    return tuple(seconds_at)
