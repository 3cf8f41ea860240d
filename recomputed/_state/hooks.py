"""The hooks through which a manager hears of gradients and optimizer steps. None of them keeps it alive."""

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
from recomputed._state import split_step
from recomputed._state.inventory import Managed, is_sharded
from recomputed._state.manager import Manager

_Handles = MutableMapping[Optimizer, list[RemovableHandle]]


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
        on_gradient = _compat.OwnHook(self._weakly(_on_gradient))
        for key, handle in list(self._of_weights.items()):
            if handle.id not in (handle.hooks_dict_ref() or ()):
                del self._of_weights[key]
        for weight in self._managed.weights():
            gets_gradient = weight.requires_grad and weight.is_leaf and not is_sharded(weight)
            if gets_gradient and id(weight) not in self._of_weights:
                self._of_weights[id(weight)] = weight.register_post_accumulate_grad_hook(on_gradient)
        for optimizer, can_split in list(self._managed.optimizers.items()):
            if can_split:
                # Anew each time, to come after the hooks that the user has added since.
                _remove(self._handles.get(optimizer, []))
                self._handles[optimizer] = [
                    optimizer.register_step_pre_hook(self._weakly(_on_step)),
                    optimizer.register_load_state_dict_post_hook(self._weakly(_on_load)),
                    optimizer.register_state_dict_pre_hook(self._weakly(_on_save)),
                ]

    def is_last_to_hear(self, optimizer: Optimizer) -> bool:
        handle = self._handles[optimizer][0]
        return bool(next(reversed(handle.hooks_dict_ref() or ())) == handle.id)

    def _weakly(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(_call, weakref.ref(self), hook)


def _call(reference: weakref.ref[Hooks], hook: Callable[..., Any], *args: Any) -> Any:
    # A compiled step is left whole: in parts it would be other kernels, with other bits.
    hooks = None if torch.compiler.is_compiling() else reference()
    return None if hooks is None or hooks.manager is None else hook(hooks, hooks.manager, *args)


@_compat.never_compiled
def _on_gradient(hooks: Hooks, manager: Manager, weight: torch.Tensor) -> None:
    manager.adopt_gradient(weight)


def _on_step(hooks: Hooks, manager: Manager, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    # A later hook could take the closure away, or count on running before the update.
    is_last = hooks.is_last_to_hear(optimizer)
    return split_step.redirect(optimizer, args, kwargs, manager.step) if is_last else None


def _on_load(hooks: Hooks, manager: Manager, optimizer: Optimizer) -> None:
    manager.take_stock()


def _on_save(hooks: Hooks, manager: Manager, optimizer: Optimizer) -> None:
    manager.before_saving()


def _remove(handles: Iterable[RemovableHandle]) -> None:
    for handle in list(handles):
        handle.remove()


def _remove_all(managed: Managed, of_weights: dict[int, RemovableHandle], handles: _Handles) -> None:
    _remove(of_weights.values())
    _remove(handle for each in handles.values() for handle in each)
    for weight in managed.weights():
        _compat.drop_post_accumulate_hooks(weight, lambda hook: False)
    _unhooking.release(of_weights)


def _unhook_and_swap(swap: Callable[..., None], *tensors: torch.Tensor) -> None:
    """They would go on with the other tensor. The next block puts them back."""
    for tensor in tensors:
        _compat.drop_post_accumulate_hooks(tensor, lambda hook: isinstance(hook, _compat.OwnHook))
    swap(*tensors)


_unhooking = patches.around_swap(_unhook_and_swap)
