"""A figure that one bad moment has taught, and that later steps have to earn again."""

from __future__ import annotations

_FIRST_LIFETIME_STEPS = 8
_GROWTH = 4


class Lesson:
    """It lapses after a few steps. If the trouble then comes straight back, it lasts longer each time."""

    def __init__(self) -> None:
        self.nbytes: int | None = None
        self._lifetime_steps = _FIRST_LIFETIME_STEPS
        self._age_steps: int | None = None

    def learn(self, nbytes: int) -> None:
        if self.nbytes is None and self._age_steps is not None:
            is_back = self._age_steps <= self._lifetime_steps + 2
            self._lifetime_steps = self._lifetime_steps * _GROWTH if is_back else _FIRST_LIFETIME_STEPS
        self.nbytes, self._age_steps = nbytes, 0

    def count_step(self) -> None:
        if self._age_steps is not None:
            self._age_steps += 1
            if self._age_steps > self._lifetime_steps:
                self.nbytes = None
