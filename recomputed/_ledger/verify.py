"""A net under op recipes: before a site's first drop, replay it and compare the bytes.

It catches code that writes behind the dispatcher where nothing else gives it away. It can take a recipe
away, and never grants one: a hidden update may be zero today and not tomorrow.
"""

from __future__ import annotations

import contextlib
import logging

import torch

from recomputed._ledger.books import Books
from recomputed._ledger.lineage import chain_to
from recomputed._ledger.tally import profiler_label
from recomputed._ledger.values import ARRIVING, Geometry, Value, copy_bytes

_log = logging.getLogger("recomputed")


class Verifier:
    def __init__(self) -> None:
        self._verdicts: dict[object, bool] = {}

    def allows(self, books: Books, value: Value, room_bytes: int) -> bool:
        """Whether `value` may be dropped. A site that there is no room to check now is checked later."""
        assert value.recipe is not None
        site = value.recipe.site()
        if site is None:
            return True
        verdict = self._verdicts.get(site)
        if verdict is None:
            # The device may have less room than the budget. On the side stream, a check that stopped half
            # way would leave reads that no fence records.
            if books.streams.fence is None:
                with contextlib.suppress(torch.OutOfMemoryError):
                    verdict = _replay_matches(books, value, room_bytes)
            if verdict is None:
                return True
            self._verdicts[site] = verdict
            if not verdict:
                _log.info("a replay of %s gave other bytes: its results are not recomputed", value.note.label)
        return verdict


def _replay_matches(books: Books, value: Value, room_bytes: int) -> bool | None:
    chain = chain_to(value)
    if chain is None or any(recipe.is_region for recipe, _ in chain.steps):
        return None
    needed_bytes = chain.peak_bytes(with_sources=False)
    if needed_bytes > room_bytes or any(v.storage is None or v.state is ARRIVING for v in chain.sources()):
        return None
    books.tally.peak_bytes = max(books.tally.peak_bytes, books.used_bytes + needed_bytes)
    books.streams.join()
    bench = _ScratchBench(books)
    last_reads = chain.last_reads()
    with profiler_label("verify", value):
        for i, (recipe, outputs) in enumerate(chain.steps):
            bench.wanted = outputs
            recipe.replay(bench)
            for parent in recipe.inputs:
                if last_reads[parent] == i:
                    bench.made.pop(parent, None)
        assert value.storage is not None
        books.wait_until_readable(value)
        # Wide elements, because a comparison on an accelerator allocates a flag for each.
        wide = Geometry(torch.int64, (value.nbytes // 8,), (1,), 0)
        geometry = Geometry.of_bytes(value.nbytes) if value.nbytes % 8 else wide
        pair = geometry.on(value.storage), geometry.on(bench.made[value])
        return bool(books.device.launch(torch.ops.aten.equal.default, pair, {}))


class _ScratchBench:
    """Replays beside the books, and leaves them as they are."""

    def __init__(self, books: Books) -> None:
        self._books = books
        self.device = books.device
        self.wanted: list[Value] = []
        self.made: dict[Value, torch.UntypedStorage] = {}

    def read(self, value: Value) -> torch.UntypedStorage:
        if value in self.made:
            return self.made[value]
        assert value.storage is not None
        self._books.wait_until_readable(value)
        return value.storage

    def take(self, value: Value) -> torch.UntypedStorage:
        return copy_bytes(self.device, self.read(value), 0, value.nbytes)

    def wants(self, value: Value) -> bool:
        return value in self.wanted

    def deliver(self, value: Value, storage: torch.UntypedStorage) -> None:
        self.made[value] = storage
