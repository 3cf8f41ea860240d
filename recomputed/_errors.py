"""The library's own errors, and the way that it warns."""

import sys
import warnings

_NOT_THE_USERS = ("recomputed.", "torch.", "contextlib", "dataclasses")


def warn_at_caller(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """The warning points at the nearest line of the user's own."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_NOT_THE_USERS):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


class BudgetError(RuntimeError):
    """The step cannot go on within the budget.

    `needed_bytes` is the value to try next for the limit that the message names.
    """

    def __init__(self, message: str, needed_bytes: int | None = None) -> None:
        super().__init__(message)
        self.needed_bytes = needed_bytes
