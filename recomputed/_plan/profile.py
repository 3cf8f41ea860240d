"""The memory and the extra time of a step, kept up to date as values are evicted one by one.

The model replays each op at most once: at the first tick that needs any of its outputs, directly or through
other replays. What a replay makes stays until its last use.
"""

from __future__ import annotations

import itertools
import sys
from typing import NamedTuple

from recomputed._graph.log import Action
from recomputed._plan.link import Trip
from recomputed._plan.trace import Trace

NEVER = sys.maxsize


class Drop(NamedTuple):
    """What follows from dropping one value."""

    need: int
    #: The ops that would be replayed at `need`: newly, or earlier than so far.
    ops: list[int]
    #: The unsaved values that would be held to cut the chain short.
    anchors: list[int]
    seconds: float
    #: What would be in memory at `need` that is not there so far.
    early_bytes: int


class Profile:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.actions = [
            Action.KEEP
            if value.held_from is not None and (value.saved_until is not None or value.op is None)
            else Action.RECOMPUTE
            for value in trace.values
        ]
        #: Every change to `actions` so far.
        self.changes: list[tuple[int, Action]] = []
        self.extra_seconds = 0.0
        self._trips: dict[int, Trip] = {}
        self._replayed_at = [NEVER] * len(trace.ops)
        self._readers: dict[int, list[int]] = {}
        self._outputs: list[list[int]] = [[] for _ in trace.ops]
        self._operands = {index for op in trace.ops for index in op.inputs}
        self._steps = [0] * (len(trace.seconds_at) + 1)
        self._spans: list[tuple[int, ...]] = [()] * len(trace.values)
        for index, value in enumerate(trace.values):
            if value.op is not None:
                self._outputs[value.op].append(index)
            if self.actions[index] is Action.KEEP:
                self._place(index)

    def bytes_at_each_tick(self) -> list[int]:
        return list(itertools.accumulate(self._steps))

    def need(self, index: int) -> int:
        """The first tick at which backward or a replay reads the value."""
        first = self._trace.values[index].first_use
        need = NEVER if first is None else first
        readers = self._readers.get(index)
        return min(need, *map(self._replayed_at.__getitem__, readers)) if readers else need

    def is_in_memory(self, index: int, tick: int) -> bool:
        span = self._spans[index]
        return bool(span) and span[0] <= tick < span[1]

    def weigh_drop(self, index: int) -> Drop | None:
        """`None` if the value cannot be made again."""
        values, ops, actions = self._trace.values, self._trace.ops, self.actions
        need = self.need(index)
        moved: list[int] = []
        anchors: list[int] = []
        seconds, early_bytes = 0.0, 0
        stack, seen = [index], {index}
        while stack:
            current = stack.pop()
            value = values[current]
            op = value.op
            if op is None:
                return None
            replayed_at = self._replayed_at[op]
            if replayed_at <= need:
                continue
            if current != index and value.saved_until is not None:
                early_bytes += value.nbytes
            if ~op in seen:
                continue
            seen.add(~op)
            moved.append(op)
            if len(outputs := self._outputs[op]) > 1:
                others = (i for i in outputs if i not in seen and actions[i] is Action.RECOMPUTE)
                early_bytes += sum(values[i].nbytes for i in others if values[i].saved_until is not None)
            if replayed_at == NEVER:
                seconds += ops[op].seconds
            for parent in ops[op].inputs:
                if parent not in seen and actions[parent] is Action.RECOMPUTE:
                    seen.add(parent)
                    source = values[parent]
                    unused_anchor = source.held_from is not None and source.saved_until is None
                    if unused_anchor and parent not in self._readers:
                        anchors.append(parent)
                    else:
                        stack.append(parent)
        return Drop(need, moved, anchors, seconds, early_bytes)

    def drop_price(self, index: int) -> float:
        """In seconds per byte freed."""
        drop = self.weigh_drop(index)
        if drop is None:
            return NEVER
        values = self._trace.values
        op = values[index].op
        assert op is not None
        # One replay makes all of an op's outputs, so they share its cost. One that another op reads is wanted
        # back before the others.
        sharing = [index] if index in self._operands else self._outputs[op]
        freed_bytes = sum(values[i].nbytes for i in sharing if i == index or values[i].saved_until)
        freed_bytes -= sum(values[anchor].nbytes for anchor in drop.anchors)
        return drop.seconds / max(freed_bytes, values[index].nbytes / 4, 1)

    def drop(self, index: int, drop: Drop) -> None:
        self._set(index, Action.RECOMPUTE)
        self.extra_seconds += drop.seconds
        for anchor in drop.anchors:
            self._set(anchor, Action.KEEP)
        touched = {index}
        for op in drop.ops:
            inputs = self._trace.ops[op].inputs
            if self._replayed_at[op] == NEVER:
                for parent in inputs:
                    self._readers.setdefault(parent, []).append(op)
            self._replayed_at[op] = drop.need
            touched.update(inputs, self._outputs[op])
        for value in touched:
            self._place(value)

    def offload(self, index: int, trip: Trip, seconds: float) -> None:
        self._set(index, Action.OFFLOAD)
        self.extra_seconds += seconds
        self._trips[index] = trip
        self._place(index)

    def _set(self, index: int, action: Action) -> None:
        self.actions[index] = action
        self.changes.append((index, action))

    def _place(self, index: int) -> None:
        nbytes, op, start, saved_until, first_use = self._trace.values[index]
        action = self.actions[index]
        readers = self._readers.get(index)
        last_read = max(map(self._replayed_at.__getitem__, readers)) if readers else -1
        end = max(saved_until or 0, last_read + 1)
        span: tuple[int, ...]
        if action is Action.RECOMPUTE:
            # A temporary is gone by the end of the tick of its last replay.
            end = last_read if first_use is None else end
            span = (NEVER if op is None else self._replayed_at[op], end)
        else:
            assert start is not None
            span = (start, end)
            if action is Action.OFFLOAD:
                gone_at, lead = self._trips[index]
                back_at = min(self.need(index) - lead, end)
                if gone_at < back_at:
                    span = (start, gone_at, back_at, end)
        if span[0] >= span[-1]:
            span = ()
        steps = self._steps
        for ticks, change in ((self._spans[index], -nbytes), (span, nbytes)):
            for tick in ticks:
                steps[tick] += change
                change = -change
        self._spans[index] = span
