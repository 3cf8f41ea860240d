"""The check that the whole suite runs after each backward can fail."""

import pytest

from recomputed._native import build
from tests.models import Stack
from tests.support import scheduler_with


def test_it_notices_a_lock_that_is_left_behind():
    with scheduler_with() as scheduler:
        loss, step = Stack(2)(), scheduler._steps.last
        table = build.load().Moves(step.native)
        step.runtime.check_invariants()
        table.lock(value := next(iter(table.saved())), 1)
        with pytest.raises(RuntimeError, match="locks"):
            step.runtime.check_invariants()
        table.lock(value, -1)
        loss.backward()
