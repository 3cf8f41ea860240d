"""The least budget that a step could run under, however slowly, as far as its log shows.

Two things set it. Some bytes cannot be evicted: tensors that have no recipe, and those that recipes start
from. And whatever is dropped has to come back, which takes its op's inputs and results at once.
"""

from __future__ import annotations

import collections
import math
from typing import NamedTuple

from recomputed._graph.log import ValueInfo
from recomputed._graph.opaque import OpaqueCode
from recomputed._plan.tracing import is_free, was_cached


class Floor(NamedTuple):
    nbytes: int
    #: The part that stays because of a `MUST_SAVE`, and the part that stays for want of a recipe.
    pinned_bytes: int
    stuck_bytes: int
    #: The saved values of those two parts.
    staying: list[ValueInfo]
    largest: ValueInfo
    #: One of the saved tensors of a compiled graph, if needing all of those at once sets the floor.
    whole_call: ValueInfo | None


def find_floor(infos: list[ValueInfo], *, has_tier: bool) -> Floor | None:
    """`None` if the step has saved nothing that the program has let go of."""
    saved = [info for info in infos if info.saved_from is not None and info.fate and not was_cached(info)]
    if not saved:
        return None
    pinned = [info for info in saved if info.must_stay]
    movable = [info for info in saved if not info.must_stay]
    stuck = {} if has_tier else _stuck_bytes(infos, movable)
    pinned_bytes, stuck_bytes = sum(info.nbytes for info in pinned), sum(stuck.values())
    evictable = [info for info in movable if info not in stuck]
    if has_tier:
        working_bytes = max((info.nbytes for info in evictable), default=0)
    else:
        working_bytes = _working_bytes(infos, evictable)
    largest = max(saved, key=lambda info: info.nbytes)
    # Backward lets go of what has stayed as it goes, so the two parts need not meet.
    nbytes = max(pinned_bytes + stuck_bytes, working_bytes, largest.nbytes)
    graph_bytes, graph = _largest_compiled_graph(saved)
    whole_call = graph if graph_bytes > largest.nbytes and 2 * graph_bytes > nbytes else None
    return Floor(max(nbytes, graph_bytes), pinned_bytes, stuck_bytes, [*pinned, *stuck], largest, whole_call)


def _largest_compiled_graph(saved: list[ValueInfo]) -> tuple[int, ValueInfo | None]:
    calls: dict[object, list[ValueInfo]] = collections.defaultdict(list)
    for info in saved:
        if isinstance(info.label, OpaqueCode) and info.label.is_compiled:
            calls[info.label, info.call].append(info)
    return max(
        ((sum(i.nbytes for i in call), call[0]) for call in calls.values()),
        key=lambda pair: pair[0],
        default=(0, None),
    )


def _stuck_bytes(infos: list[ValueInfo], saved: list[ValueInfo]) -> dict[ValueInfo, int]:
    """A value that is made from one with no recipe costs its own bytes or that one's, whichever is less.

    Many can share one source, so each source pays only once. That is a flow, and so a bound on any cut.
    """
    # What holding each unsaved value could still be made to pay for. Not all can be held.
    unpaid: dict[int, float] = {}
    paid_up: set[int] = set()
    stuck = {}
    for info in saved:
        wanted: float = info.nbytes
        stack = [] if info.maker is None else [(index, False) for index in infos[info.maker].inputs]
        while stack and wanted:
            index, is_explored = stack.pop()
            source = infos[index]
            if is_explored:
                paid_up.add(index)
            elif index in paid_up or (source.saved_from is not None and source.fate) or is_free(source):
                continue
            elif source.maker is not None:
                stack += [(index, True), *((parent, False) for parent in infos[source.maker].inputs)]
            else:
                left = unpaid.get(index, math.inf if source.held_from is None else source.nbytes)
                unpaid[index], wanted = max(left - wanted, 0), max(wanted - left, 0)
        if info.maker is None or wanted < info.nbytes:
            stuck[info] = info.nbytes - int(wanted) * (info.maker is not None)
    return stuck


def _working_bytes(infos: list[ValueInfo], saved: list[ValueInfo]) -> int:
    """The values that take the most to rebuild can be kept instead, as long as they are few."""
    made: collections.Counter[int | None] = collections.Counter()
    for info in infos:
        made[info.maker] += info.nbytes
    needs = []
    for info in saved:
        assert info.maker is not None
        inputs = (infos[index] for index in infos[info.maker].inputs)
        needs.append((made[info.maker] + sum(v.nbytes for v in inputs if not is_free(v)), info.nbytes))
    kept_bytes, options = 0, []
    for need_bytes, nbytes in sorted(needs, reverse=True):
        options.append(max(need_bytes, kept_bytes))
        kept_bytes += nbytes
    return min([*options, kept_bytes])
