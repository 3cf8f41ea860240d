"""Trains the model on the modelled card in each of the four ways."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from recomputed import BudgetError, MemoryBudget
from recomputed._budget.sizes import format_bytes
from recomputed._forecast import model as models
from recomputed._modelled.device import ModelledH100
from recomputed._modelled.loop import Outcome, run_loops
from recomputed._state.inventory import LEAST_BYTES

_UNLIMITED_BYTES = 1 << 50
# The allocator reserves in units of this. A search ends when its gap is one of those, or this ratio.
_UNIT_BYTES, _CLOSE_RATIO = 2 << 20, 1.02
# In the second loop there is optimizer state, and the third shows that the cache has settled.
_LOOPS, _TIMED_LOOPS = 3, 5
# With `manage`, the least memory does not depend on the depth. So no more layers than this are run for it.
_MOST_LAYERS = 8
_BYTES_A_LOGIT = 6


class Cost(NamedTuple):
    reserved_bytes: int
    seconds: float | None = None
    host_bytes: int | None = None


@dataclasses.dataclass
class Forecast:
    parameters: int
    trained_parameters: int
    plain: Cost
    checkpointed: Cost
    #: The least memory for each. The first of them that fits also has its time and its RAM, on the whole
    #: card.
    scheduled: Cost
    managed: Cost


class _Training:
    def __init__(
        self, device: ModelledH100, model: Any, shape: tuple[int, int], say: Callable[[str], None]
    ) -> None:
        self._device, self._model, self._say = device, model, say
        # Token 0 is often the padding.
        self._tokens = torch.full(shape, model.get_input_embeddings().weight.shape[0] // 2)

    def run(self, count: int, total_bytes: int | None = None, *, manages: bool = False) -> Outcome:
        budget = None if total_bytes is None else MemoryBudget(total=total_bytes)
        return run_loops(self._device, self._model, self._step, count, budget, manages=manages)

    def _step(self) -> None:
        self._model(input_ids=self._tokens, labels=self._tokens).loss.backward()

    def attempt(self, count: int, total_bytes: int, *, manages: bool) -> Outcome | None:
        self._say(f"trying total={format_bytes(total_bytes)}" + ", with manage" * manages)
        try:
            outcome = self.run(count, total_bytes, manages=manages)
        except (BudgetError, torch.OutOfMemoryError):
            return None
        return outcome if outcome.reserved_bytes <= total_bytes else None

    def least(self, low_bytes: int, guess_bytes: int, *, manages: bool) -> int:
        """`low_bytes` is too little. It strides outwards from the guess, and then halves the gap."""
        high_bytes, nbytes, stride = None, guess_bytes, _CLOSE_RATIO
        while high_bytes is None or high_bytes > max(_CLOSE_RATIO * low_bytes, low_bytes + _UNIT_BYTES):
            nbytes = max(nbytes // _UNIT_BYTES, low_bytes // _UNIT_BYTES + 1) * _UNIT_BYTES
            if self.attempt(_LOOPS, nbytes, manages=manages):
                high_bytes = nbytes
            else:
                low_bytes = nbytes
            if high_bytes is None:
                nbytes = int(low_bytes * stride)
            else:
                nbytes = max(int(high_bytes / stride) - _UNIT_BYTES, (low_bytes + high_bytes) // 2)
            stride = min(stride**3, 2)
        return high_bytes


def forecast(
    build: Callable[[], Any], shape: tuple[int, int], usable_bytes: int, say: Callable[[str], None]
) -> Forecast:
    """`shape` is the batch's. `usable_bytes` is what the card has for torch."""
    with ModelledH100(_UNLIMITED_BYTES) as device:
        model = build()
        weights, training = list(model.parameters()), _Training(device, model, shape, say)
        counts = sum(w.numel() for w in weights), sum(w.numel() for w in weights if w.requires_grad)
        state_bytes = _state_bytes(weights)
        del weights
        say("the plain loop")
        plain = checkpointed = training.run(_LOOPS)
        if model.supports_gradient_checkpointing:
            say("with checkpointing")
            with models.checkpointing(model):
                checkpointed = training.run(_LOOPS)
        guess_bytes = max(checkpointed.allocated_bytes, int(_CLOSE_RATIO * state_bytes))
        scheduled = Cost(training.least(state_bytes, guess_bytes, manages=False))
        manages = scheduled.reserved_bytes > usable_bytes
        on_card = training.attempt(_TIMED_LOOPS, usable_bytes, manages=manages)
        omitted_bytes = _cut_layers(model)
        # The logits and the weight that makes them set the floor of most models.
        head = model.get_input_embeddings().weight
        low_bytes = head.nbytes + _BYTES_A_LOGIT * shape[0] * shape[1] * head.shape[0]
        managed = Cost(training.least(low_bytes // 2, int(1.1 * low_bytes), manages=True) + omitted_bytes)
    if on_card is not None:
        cost = (managed if manages else scheduled)._replace(
            seconds=_seconds(on_card), host_bytes=on_card.pinned_bytes
        )
        scheduled, managed = (scheduled, cost) if manages else (cost, managed)
    costs = (Cost(each.reserved_bytes, _seconds(each), 0) for each in (plain, checkpointed))
    return Forecast(*counts, *costs, scheduled, managed)  # type: ignore[call-arg]


def _seconds(outcome: Outcome) -> float:
    return min(map(sum, outcome.seconds))


def _state_bytes(weights: list[torch.Tensor]) -> int:
    """A trained weight also has a gradient and AdamW's two moments."""
    return sum(weight.nbytes * (4 if weight.requires_grad else 1) for weight in weights)


def _cut_layers(model: torch.nn.Module) -> int:
    """Return the size of the state that they had, and that is too small to leave the card."""
    omitted: list[torch.Tensor] = []
    for layers in models.stacks_of_layers(model):
        omitted += layers[_MOST_LAYERS:].parameters()
        del layers[_MOST_LAYERS:]
    return _state_bytes([weight for weight in omitted if weight.nbytes < LEAST_BYTES])
