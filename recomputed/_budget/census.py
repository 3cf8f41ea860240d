"""Knows the weights and optimizers that a scheduler has met, to say what the process's memory is spent on."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any, NamedTuple

import torch

from recomputed import _compat
from recomputed._plan.share import StateBytes


class Split(NamedTuple):
    weight_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    activation_bytes: int
    other_bytes: int


class _Seen(NamedTuple):
    """A weight when an op last got it. `swap_tensors` refuses a tensor that has even a weak reference."""

    gradient_bytes: int
    had_gradient: bool


#: By storage, and then by the place in it.
_Weights = MutableMapping[torch.UntypedStorage, dict[int, _Seen]]


class Census:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._weights: _Weights = weakref.WeakKeyDictionary()
        self.models: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()

    def add_weight(self, weight: torch.Tensor) -> None:
        self._note(self._weights, weight)

    def missing_gradient_bytes(self) -> int:
        """What backward has yet to allocate for good."""
        return sum(seen.gradient_bytes for seen in _each(self._all_weights()) if not seen.had_gradient)

    def state_bytes(self) -> int:
        """Weights, with the gradients that they have or will get."""
        weights = self._all_weights()
        return sum(storage.nbytes() for storage in weights) + sum(
            seen.gradient_bytes for seen in _each(weights)
        )

    def optimizer_bytes(self, optimizers: Iterable[torch.optim.Optimizer]) -> int:
        weights = self._all_weights()
        states = [
            state
            for optimizer in optimizers
            for weight, state in list(optimizer.state.items())
            if any(storage in weights for _, storage in parts_of(weight, self._device))
        ]
        tensors = _compat.tree_flatten(states)[0]
        return sum(
            each.nbytes() for each in {s for tensor in tensors for _, s in parts_of(tensor, self._device)}
        )

    def optimizers_among(self, objects: Iterable[object]) -> list[torch.optim.Optimizer]:
        """Those that train any of the weights, without Accelerate's or Lightning's wrappers."""
        weights = self._all_weights()
        # `isinstance` would run the code of proxies and of lazily imported modules.
        found: list[Any] = [each for each in objects if issubclass(type(each), torch.optim.Optimizer)]
        return [
            each
            for each in found
            if any(
                storage in weights
                for group in vars(each).get("param_groups", ())
                for weight in group["params"]
                for _, storage in parts_of(weight, self._device)
            )
        ]

    def weights_with_gradients(self) -> list[torch.Tensor]:
        weights = [weight for model in list(self.models.values()) for weight in model.parameters()]
        weights += (
            w for optimizer in self.optimizers for group in optimizer.param_groups for w in group["params"]
        )
        return [w for w in weights if w.is_leaf and w.grad is not None]

    def split(self, peak_bytes: int, activation_bytes: int, away: StateBytes) -> Split:
        """Each part at its largest. They may peak at different times, so the later ones get what is left."""
        weights = self._all_weights()
        wanted = (
            sum(storage.nbytes() for storage in weights) - away.weights,
            activation_bytes,
            self.optimizer_bytes(self.optimizers) - away.optimizer,
            sum(seen.gradient_bytes for seen in _each(weights)) - away.gradients,
        )
        parts: list[int] = []
        for nbytes in wanted:
            parts.append(min(max(nbytes, 0), peak_bytes - sum(parts)))
        weight_bytes, activation_bytes, optimizer_bytes, gradient_bytes = parts
        return Split(weight_bytes, gradient_bytes, optimizer_bytes, activation_bytes, peak_bytes - sum(parts))

    def _all_weights(self) -> _Weights:
        """Those of models are looked at again."""
        weights = {storage: dict(places) for storage, places in list(self._weights.items())}
        for model in list(self.models.values()):
            for weight in (*model.parameters(), *model.buffers()):
                self._note(weights, weight)
        return weights

    def _note(self, weights: _Weights, weight: torch.Tensor) -> None:
        with _compat.no_function_modes():
            for part, storage in parts_of(weight, self._device):
                gradient_bytes = min(part.nbytes, storage.nbytes()) * weight.requires_grad
                seen = _Seen(gradient_bytes, not weight.is_leaf or weight.grad is not None)
                weights.setdefault(storage, {})[int(part.storage_offset())] = seen


def _each(weights: _Weights) -> Iterator[_Seen]:
    return (seen for places in weights.values() for seen in places.values())


def parts_of(tensor: object, device: torch.device) -> Iterator[tuple[torch.Tensor, torch.UntypedStorage]]:
    """The tensors that hold its bytes on `device`. A sharded or a quantized weight wraps them."""
    if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor):
        return
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from parts_of(getattr(tensor, name), device)
    elif tensor.device == device and (storage := _compat.storage_of(tensor)) is not None:
        yield tensor, storage
