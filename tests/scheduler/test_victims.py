"""What the ledger evicts when the plan has left it short."""

import math

import pytest
import torch

from recomputed._graph.log import Log, ValueInfo
from recomputed._memory.values import HELD, Value
from recomputed._memory.victims import Victims
from tests.models import Stack
from tests.support import KiB, assert_exact, scheduler_with


@pytest.mark.parametrize(("ticks_to_cheap", "victim"), [(math.inf, "cheap"), (500, "cheap"), (1, "dear")])
def test_the_cheapest_goes_unless_it_is_wanted_back_at_once(ticks_to_cheap, victim):
    prices, ticks = {"cheap": 1.0, "dear": 3.0}, {"cheap": ticks_to_cheap, "dear": 500}
    victims = Victims()
    for index, label in enumerate(prices):
        victims.add(
            Value(
                Log(), index, ValueInfo(index, label, KiB), KiB, state=HELD, storage=torch.UntypedStorage(KiB)
            )
        )
    value, _ = victims.choose(lambda v: prices[v.info.label], lambda v: ticks[v.info.label], 8 * KiB)
    assert value.info.label == victim


def test_the_last_step_tells_how_soon_each_value_is_wanted(device):
    scheduler, distances = scheduler_with(), []

    def step(model):
        loss = model(16)
        if (last := scheduler._steps.last) is not None and last.table.held:
            distances.append([last.ledger._ticks_to_use(v) for v in last.table.held if v.saves])
        loss.backward()

    assert_exact(Stack().to(device), step, scheduler, 2)
    first, second = distances
    assert set(first) == {math.inf}
    assert math.inf > second[0] > second[len(second) // 2] > second[-1] >= 0
