"""The hooks through which a manager hears of gradients and of optimizers. None of them keeps it alive."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from recomputed import _compat
from recomputed._compat import patches
from recomputed._state.inventory import Managed, is_sharded
from recomputed._state.manager import Manager

_Handles = MutableMapping[Optimizer, RemovableHandle]


class Hooks:
    def __init__(self, managed: Managed) -> None:
        self.manager: Manager | None = None
        self._managed = managed
        #: By `id` of the weight, since `swap_tensors` refuses a tensor that has even a weak reference.
        self._of_weights: dict[int, RemovableHandle] = {}
        self._handles: _Handles = weakref.WeakKeyDictionary()
        self.remove = weakref.finalize(self, _remove_all, managed, self._of_weights, self._handles)

    def renew(self) -> None:
        _unhooking.acquire(self._of_weights)
        on_gradient = _compat.OwnHook(_on_gradient, weakref.ref(self))
        for key, handle in list(self._of_weights.items()):
            if handle.id not in (handle.hooks_dict_ref() or ()):
                del self._of_weights[key]
        for weight in self._managed.weights():
            gets_gradient = weight.requires_grad and weight.is_leaf and not is_sharded(weight)
            if gets_gradient and id(weight) not in self._of_weights:
                self._of_weights[id(weight)] = weight.register_post_accumulate_grad_hook(on_gradient)
        for optimizer in list(self._managed.optimizers):
            _hooks_of[optimizer] = weakref.ref(self)
            for patch in _patches_for(type(optimizer)):
                patch.acquire(self._of_weights)
            if optimizer not in self._handles:
                self._handles[optimizer] = optimizer.register_state_dict_pre_hook(_on_save)


#: The later `manage` wins.
_hooks_of: weakref.WeakKeyDictionary[Optimizer, weakref.ref[Hooks]] = weakref.WeakKeyDictionary()


def _manager_of(optimizer: Optimizer) -> Manager | None:
    hooks = reference() if (reference := _hooks_of.get(optimizer)) else None
    return hooks.manager if hooks is not None and hooks.remove.alive else None


@_compat.never_compiled
def _on_gradient(reference: weakref.ref[Hooks], weight: torch.Tensor) -> None:
    hooks = None if torch.compiler.is_compiling() else reference()
    if hooks is not None and hooks.manager is not None:
        hooks.manager.adopt_gradient(weight)


def _around_step(step: Callable[..., Any], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
    manager = None if torch.compiler.is_compiling() else _manager_of(optimizer)
    return (
        step(optimizer, *args, **kwargs)
        if manager is None
        else manager.step(step, optimizer, *args, **kwargs)
    )


def _around_load(load: Callable[..., Any], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
    manager, call = _manager_of(optimizer), functools.partial(load, optimizer, *args, **kwargs)
    return call() if manager is None or manager.listener.is_making else manager.load(optimizer, call)


def _on_save(optimizer: Optimizer) -> None:
    if (manager := _manager_of(optimizer)) is not None:
        manager.before_saving()


#: By the class that each changes.
_patches: dict[type, list[patches.Patch]] = {}


def _patches_for(kind: type) -> list[patches.Patch]:
    if kind not in _patches:
        _patches[kind] = [
            patches.around_optimizer_step(kind, _around_step),
            patches.around_function(kind, "load_state_dict", _around_load),
        ]
    return _patches[kind]


def _remove(handles: Iterable[RemovableHandle]) -> None:
    for handle in list(handles):
        handle.remove()


def _remove_all(managed: Managed, of_weights: dict[int, RemovableHandle], handles: _Handles) -> None:
    _remove(of_weights.values())
    _remove(handles.values())
    for weight in managed.weights():
        _compat.drop_post_accumulate_hooks(weight, lambda hook: False)
    for patch in (_unhooking, *(patch for each in reversed(_patches.values()) for patch in each)):
        patch.release(of_weights)


def _unhook_and_swap(swap: Callable[..., None], *tensors: torch.Tensor) -> None:
    """They would go on with the other tensor. The next block puts them back."""
    for tensor in tensors:
        _compat.drop_post_accumulate_hooks(tensor, lambda hook: isinstance(hook, _compat.OwnHook))
    swap(*tensors)


_unhooking = patches.around_swap(_unhook_and_swap)
