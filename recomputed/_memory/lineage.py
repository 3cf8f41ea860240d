"""Walks over recipes. None recurses: a chain can be as long as the model is deep."""

from __future__ import annotations

from typing import NamedTuple

from recomputed._memory.values import PARAMETER, SHARED, Recipe, Value


def missing_ancestry(value: Value, *, trust_claims: bool = False) -> list[Value] | None:
    """`value` and the ancestors that would be made on the way to it, or `None` if one cannot be.

    With `trust_claims`, stop at values that are already known to be rebuildable.
    """
    missing = [value]
    seen = {value}
    for current in missing:
        recipe = current.recipe
        # A region makes a value as it is when the program lets go of it, and there may be writes until then.
        if recipe is None or (recipe.is_region and current.state is SHARED and current is not value):
            return None
        for parent in recipe.inputs:
            state = parent.state
            if state is PARAMETER or parent.is_lent:
                if not parent.is_readable_in_place():
                    return None
            elif state <= SHARED and parent.parcel is None and parent not in seen:
                seen.add(parent)
                if not (trust_claims and parent.claiming):
                    missing.append(parent)
    return missing


def reads_lent_value(value: Value) -> bool:
    missing = missing_ancestry(value) if value.log.has_lent_values else None
    parents = (parent for each in missing or () if each.recipe for parent in each.recipe.inputs)
    return any(parent.is_lent and parent.info.may_stay_lent for parent in parents)


class Chain(NamedTuple):
    """The replays that make one value, in order, each with the outputs that are needed of it."""

    steps: list[tuple[Recipe, list[Value]]]

    @staticmethod
    def through(missing: list[Value]) -> Chain:
        outputs: dict[Recipe, list[Value]] = {}
        for value in missing:
            assert value.recipe is not None
            outputs.setdefault(value.recipe, []).append(value)
        return Chain(sorted(outputs.items(), key=lambda step: step[0].info.index))

    @property
    def sets_global_random_state(self) -> bool:
        return any(recipe.sets_global_random_state for recipe, _ in self.steps)

    def sources(self) -> list[Value]:
        """The values on hand that it starts from, parameters aside."""
        inputs = dict.fromkeys(parent for recipe, _ in self.steps for parent in recipe.inputs)
        return [value for value in inputs if value.on_hand and value.state is not PARAMETER]

    def last_reads(self) -> dict[Value, int]:
        return {parent: i for i, (recipe, _) in enumerate(self.steps) for parent in recipe.inputs}

    def peak_bytes(self, *, with_sources: bool, keeping_saved: bool = False) -> int:
        """The most that is needed at once. Sources already on the device count only `with_sources`."""
        last_reads = self.last_reads()
        live: set[Value] = set()
        live_bytes = peak = 0
        for i, (recipe, outputs) in enumerate(self.steps):
            for parent in recipe.inputs:
                is_ours = parent.state is not PARAMETER and not parent.is_lent
                counts = is_ours and (with_sources or parent.state <= SHARED)
                if counts and parent not in live:
                    live.add(parent)
                    live_bytes += parent.nbytes
            made_bytes = sum(value.nbytes for value in outputs)
            peak = max(peak, live_bytes + (recipe.nbytes + made_bytes * recipe.is_region))
            live.update(outputs)
            live_bytes += made_bytes
            for parent in recipe.inputs:
                if last_reads[parent] == i and parent in live and not (keeping_saved and parent.saves):
                    live_bytes -= parent.nbytes
        return peak


def chain_to(value: Value) -> Chain | None:
    missing = missing_ancestry(value)
    return None if missing is None else Chain.through(missing)
