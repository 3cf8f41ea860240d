"""The least budget that a step could run under, however slowly, as far as its log shows.

Three things set it. Some bytes cannot be evicted: tensors that have no recipe, and those that recipes start
from. One op's backward needs all that it saved at once. And whatever is dropped has to come back, which takes
its op's inputs and results at once.
"""

from __future__ import annotations

import collections
import enum
import itertools
import math
from typing import NamedTuple

from recomputed._graph.log import ValueInfo
from recomputed._plan.tracing import is_free, was_cached

# Beside the largest tensor, such ones as labels and statistics are not worth naming.
_NOTABLE_SHARE = 1 / 64


class Cause(enum.Enum):
    NEEDED_AT_ONCE = enum.auto()
    REBUILDING = enum.auto()
    NO_RECIPE = enum.auto()
    MUST_SAVE = enum.auto()


class Floor(NamedTuple):
    nbytes: int
    cause: Cause
    #: The saved values that set it.
    culprits: list[ValueInfo]


def find_floor(infos: list[ValueInfo], *, has_tier: bool) -> Floor | None:
    """`None` if the step has saved nothing that the program has let go of."""
    saved = [info for info in infos if info.saved_from is not None and info.fate and not was_cached(info)]
    if not saved:
        return None
    movable = [info for info in saved if not info.must_stay]
    stuck = {} if has_tier else _stuck_bytes(infos, movable)
    floors = [_widest_node(saved), _staying({**stuck, **{i: i.nbytes for i in saved if i.must_stay}})]
    if not has_tier:
        floors.append(_rebuilding(infos, [info for info in movable if info not in stuck]))
    # Backward lets go of what has stayed as it goes, so the three need not meet.
    return max(floors, key=lambda floor: floor.nbytes)


def _widest_node(saved: list[ValueInfo]) -> Floor:
    by_node: dict[int, list[ValueInfo]] = collections.defaultdict(list)
    # Once backward has run, it is known which nodes are on its way.
    has_run = saved[0].saved_until is not None and any(info.first_use is not None for info in saved)
    largest = max(saved, key=lambda info: info.nbytes)
    for info in saved:
        if info.nbytes > _NOTABLE_SHARE * largest.nbytes and (info.first_use is not None or not has_run):
            for node in {info.first_node, info.last_node}:
                by_node[node].append(info)
    floors = [Floor(sum(i.nbytes for i in each), Cause.NEEDED_AT_ONCE, each) for each in by_node.values()]
    return max(
        [Floor(largest.nbytes, Cause.NEEDED_AT_ONCE, [largest]), *floors], key=lambda floor: floor.nbytes
    )


def _staying(sizes: dict[ValueInfo, int]) -> Floor:
    """Those of different micro-batches may never be there together."""
    changes: collections.Counter[float] = collections.Counter()
    for info, nbytes in sizes.items():
        changes[info.saved_from or 0] += nbytes
        changes[math.inf if info.saved_until is None else info.saved_until] -= nbytes
    peak_bytes = max(itertools.accumulate(changes[tick] for tick in sorted(changes)), default=0)
    is_by_policy = 2 * sum(nbytes for info, nbytes in sizes.items() if info.must_stay) >= sum(sizes.values())
    culprits = [info for info in sizes if info.must_stay == is_by_policy]
    return Floor(peak_bytes, Cause.MUST_SAVE if is_by_policy else Cause.NO_RECIPE, culprits)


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


def _rebuilding(infos: list[ValueInfo], saved: list[ValueInfo]) -> Floor:
    """The values that take the most to rebuild can be kept instead, as long as they are few."""
    made: collections.Counter[int | None] = collections.Counter()
    for info in infos:
        made[info.maker] += info.nbytes
    needs, inputs = {}, {}
    for info in saved:
        assert info.maker is not None
        inputs[info] = [infos[index] for index in infos[info.maker].inputs if not is_free(infos[index])]
        needs[info] = made[info.maker] + sum(each.nbytes for each in inputs[info])
    dearest_first = sorted(saved, key=lambda info: (needs[info], info.nbytes), reverse=True)
    kept = list(itertools.accumulate((info.nbytes for info in dearest_first), initial=0))
    options = list(map(max, [*map(needs.__getitem__, dearest_first), 0], kept))
    count = options.index(min(options))
    if options[count] == kept[count]:
        return Floor(options[count], Cause.REBUILDING, dearest_first[:count])
    # A small result may be dear because its input is large.
    dearest = dearest_first[count]
    return Floor(options[count], Cause.REBUILDING, [dearest, *(i for i in inputs[dearest] if i.module)])
