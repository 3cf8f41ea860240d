"""Counts the residency table again from scratch. It is slow, so only the tests switch it on."""

from __future__ import annotations

import collections
from collections.abc import Iterable

from recomputed._memory.table import Table
from recomputed._memory.values import ABSENT, ARRIVING, LEAVING, PARAMETER, SHARED, Value

enabled = False


def check(table: Table, saved: Iterable[Value]) -> None:
    """Call it between events. `saved` are the values that the steps know to be saved."""
    values = [*dict.fromkeys((*table.held, *table.shared, *table.in_tier, *saved))]
    seen, claims = set(values), collections.Counter[Value]()
    for value in values:
        if value.claiming:
            assert value.recipe is not None
            claims.update(value.recipe.inputs)
            values += [parent for parent in value.recipe.inputs if parent not in seen]
            seen.update(value.recipe.inputs)
    for value in values:
        state, name = value.state, f"value {value.index} ({value.info.label}, {value.state.name})"
        assert (value in table.held) == (SHARED < state < PARAMETER), name
        assert (value in table.shared) == (state is SHARED), name
        assert (value in table.leaving, value in table.arriving) == (state is LEAVING, state is ARRIVING), (
            name
        )
        assert (value in table.in_tier) == (value.parcel is not None), name
        assert (value.transfer is not None) == (state in (LEAVING, ARRIVING)), name
        assert state is PARAMETER or (value.storage is None) == (state is ABSENT), name
        assert value.claims == claims[value] and not value.locks and not value.awaited, name
        assert value.saves or value.claims or value.anchored, f"nothing needs {name}"
    held_back_bytes = sum(storage.nbytes() for _, _, storage in table.held_back)
    assert table.used_bytes == sum(value.nbytes for value in table.held) + held_back_bytes
    assert table.leaving_bytes == sum(value.nbytes for value in table.leaving)
    assert table.arriving_bytes == sum(value.nbytes for value in table.arriving)
