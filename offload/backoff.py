"""When to try a failed tier again. It counts steps, so a fast loop recovers as surely as a slow one."""

from __future__ import annotations

_LONGEST_WAIT_STEPS = 32


class Backoff:
    """Tries at the next step, then after 2, 4, 8 and so on.

    A tier can pass a trial and fail again in use, so the wait starts afresh only after a long sound run.
    """

    def __init__(self) -> None:
        self._wait_steps = 1
        self._failed_steps = self._sound_steps = 0

    def is_due(self, *, has_failure: bool) -> bool:
        """Count one step."""
        if not has_failure:
            self._sound_steps += 1
            if self._sound_steps >= _LONGEST_WAIT_STEPS:
                self._wait_steps = 1
            return False
        self._sound_steps = 0
        self._failed_steps += 1
        if self._failed_steps < self._wait_steps:
            return False
        self._failed_steps, self._wait_steps = 0, min(2 * self._wait_steps, _LONGEST_WAIT_STEPS)
        return True
