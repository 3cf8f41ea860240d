"""Tells how large backward's next gradients are, from what the forward made at the mirrored point.

    tick     0        F-1 | F          2F
    forward  embed ... loss | loss ... embed   backward

A gradient is as large as the result or the weight that it belongs to. So the logits need room at the turn
and the embedding at the very end, and neither takes any from the layers between.
"""

from __future__ import annotations

import bisect
import operator

# An op's inputs were mostly made within this many packs before its own.
_TICKS_AHEAD = 8
_TICK = operator.itemgetter(0)


class Outlook:
    def __init__(self) -> None:
        self.largest_bytes = 0
        #: The largest since the last `look`.
        self.recent_bytes = 0
        #: The size of logits whose gradient is written over them. Only a cast of it, half as large, is new.
        self.overwritten_bytes = 0
        #: The tick of each look in the forward, and the largest size since the look before.
        self.marks: list[tuple[int, int]] = []
        #: Those of the step that this one repeats. A native step looks seldom, so its own are coarse.
        self._earlier_marks: list[tuple[int, int]] = []
        self._earlier_largest_bytes = 0
        self._forward_ticks: int | None = None
        self._forward_from = 0
        self._backward_from: int | None = None

    @property
    def in_backward(self) -> bool:
        return self._backward_from is not None

    def repeat(self, marks: list[tuple[int, int]]) -> None:
        self._earlier_marks = marks
        self._earlier_largest_bytes = max((nbytes for _, nbytes in marks), default=0)

    def note(self, nbytes: int) -> None:
        self.recent_bytes = max(self.recent_bytes, nbytes)
        self.largest_bytes = max(self.largest_bytes, nbytes)

    def look(self, tick: int) -> None:
        if self._forward_ticks is None and self.recent_bytes:
            self.marks.append((tick, self.recent_bytes))
        self.recent_bytes = 0

    def enter_backward(self, tick: int) -> None:
        self.look(tick)
        if self._forward_ticks is None:
            self._forward_ticks = tick
        self._backward_from = tick

    def end_backward(self, tick: int) -> None:
        self._backward_from, self._forward_from = None, tick

    def share_left(self, tick: int) -> float:
        """How much of the running backward is still to come."""
        assert self._backward_from is not None
        return 1 - (tick - self._backward_from) / max(self._backward_from - self._forward_from, 1)

    def gradient_bytes(self, tick: int) -> int:
        """The largest that backward will allocate before it has gone much further."""
        assert self._backward_from is not None and self._forward_ticks is not None
        mirrored = self._forward_ticks - (tick - self._backward_from)
        if self._backward_from - self._forward_from != self._forward_ticks or mirrored < 0:
            return self._new_bytes(self.largest_bytes)
        nbytes = self._largest_near(mirrored, self.marks, 1)
        if self._earlier_marks:
            growth = max(self.largest_bytes / self._earlier_largest_bytes, 1)
            nbytes = min(nbytes, self._largest_near(mirrored, self._earlier_marks, growth))
        return nbytes

    def _largest_near(self, tick: int, marks: list[tuple[int, int]], growth: float) -> int:
        first = bisect.bisect_left(marks, tick - _TICKS_AHEAD, key=_TICK)
        near = marks[max(first - 1, 0) : bisect.bisect_right(marks, tick, key=_TICK) + 1]
        return max((self._new_bytes(round(growth * nbytes)) for _, nbytes in near), default=0)

    def _new_bytes(self, nbytes: int) -> int:
        return nbytes // 2 if nbytes == self.overwritten_bytes else nbytes

    def has_just_turned(self, tick: int) -> bool:
        return self._backward_from is not None and tick - self._backward_from <= 2 * _TICKS_AHEAD
