"""Finds out by measurement whether the side stream pays for a kind of step.

Whether a replay overlaps with backward depends on how well each fills the device, which no trace shows. So a
few steps are timed with the side stream and a few without. With its own pool, it has to win clearly.
"""

from __future__ import annotations

from offload.device import Stopwatch

_SAMPLES = 2
_LEAST_GAIN = 0.01


class SideStreamTrial:
    def __init__(self) -> None:
        #: For steps with it and without, the seconds of their backward over their size.
        self._rates: dict[bool, list[float]] = {True: [], False: []}
        self._pending: list[tuple[bool, Stopwatch, float]] = []

    @property
    def is_over(self) -> bool:
        return all(len(rates) >= _SAMPLES for rates in self._rates.values())

    def add(self, has_used_it: bool, stopwatch: Stopwatch, scale: float) -> None:
        """For a step that has repeated an earlier one, and was `scale` times as large."""
        self._pending.append((has_used_it, stopwatch, scale))

    def wants_it(self) -> bool:
        while self._pending and (seconds := self._pending[0][1].seconds()) is not None:
            has_used_it, _, scale = self._pending.pop(0)
            self._rates[has_used_it].append(seconds / (scale or 1))
        with_it, without = self._rates[True], self._rates[False]
        if not self.is_over:
            return len(with_it) < _SAMPLES
        return min(with_it) < (1 - _LEAST_GAIN) * min(without)
