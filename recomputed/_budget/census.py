"""Knows the weights and optimizers that a scheduler has met, to say what the process's memory is spent on."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from recomputed import _compat
from recomputed._plan.share import StateBytes


class Split(NamedTuple):
    weight_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    activation_bytes: int
    other_bytes: int


class Census:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._weights: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self.models: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()

    def add_weight(self, weight: torch.Tensor) -> None:
        self._weights[id(weight)] = weight

    def missing_gradient_bytes(self) -> int:
        """What backward has yet to allocate for good."""
        return self._gradient_bytes(w for w in self._all_weights() if w.is_leaf and w.grad is None)

    def weights_with_new_gradients(self) -> list[torch.Tensor]:
        """Those whose gradient nothing has written since it was made."""
        weights = (weight for weight in self._all_weights() if weight.is_leaf)
        return [w for w in weights if w.grad is not None and not _compat.version_of(w.grad)]

    def split(self, peak_bytes: int, activation_bytes: int, away: StateBytes) -> Split:
        """Each part at its largest. They may peak at different times, so the later ones get what is left."""
        weights = self._all_weights()
        states = [
            optimizer.state[weight]
            for optimizer in self.optimizers
            for weight in weights
            if weight in optimizer.state
        ]
        wanted = (
            self._storage_bytes(weights) - away.weights,
            activation_bytes,
            self._storage_bytes(_compat.tree_flatten(states)[0]) - away.optimizer,
            self._gradient_bytes(weights) - away.gradients,
        )
        parts: list[int] = []
        for nbytes in wanted:
            parts.append(min(max(nbytes, 0), peak_bytes - sum(parts)))
        weight_bytes, activation_bytes, optimizer_bytes, gradient_bytes = parts
        return Split(weight_bytes, gradient_bytes, optimizer_bytes, activation_bytes, peak_bytes - sum(parts))

    def _all_weights(self) -> list[torch.Tensor]:
        owned = [t for model in list(self.models.values()) for t in (*model.parameters(), *model.buffers())]
        return list({id(tensor): tensor for tensor in (*self._weights.values(), *owned)}.values())

    def _gradient_bytes(self, weights: Iterable[torch.Tensor]) -> int:
        trainable = (weight for weight in weights if weight.requires_grad)
        return sum(min(part.nbytes, storage.nbytes()) for part, storage in self._parts(trainable))

    def _storage_bytes(self, tensors: Iterable[object]) -> int:
        storages = {id(storage): storage for _, storage in self._parts(tensors)}
        return sum(storage.nbytes() for storage in storages.values())

    def _parts(self, tensors: Iterable[object]) -> Iterator[tuple[torch.Tensor, torch.UntypedStorage]]:
        return (pair for tensor in tensors for pair in parts_of(tensor, self._device))


def parts_of(tensor: object, device: torch.device) -> Iterator[tuple[torch.Tensor, torch.UntypedStorage]]:
    """The tensors that hold its bytes on `device`. A sharded or a quantized weight wraps them."""
    if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor):
        return
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from parts_of(getattr(tensor, name), device)
    elif tensor.device == device and (storage := _compat.storage_of(tensor)) is not None:
        yield tensor, storage
