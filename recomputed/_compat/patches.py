"""The one place that changes torch for the whole process. A patch is there only while it has users."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import inspect
import os
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from recomputed import _compat

#: Puts a patch in place, and returns what takes it out again. That says whether it could.
_Install = Callable[[], Callable[[], bool]]

_lock = threading.RLock()


class Patch:
    def __init__(self, install: _Install) -> None:
        self._install = install
        self._remove: Callable[[], bool] | None = None
        self._users: set[int] = set()

    def acquire(self, user: object) -> None:
        with _lock:
            self._users.add(id(user))
            if self._remove is None:
                self._remove = self._install()

    def release(self, user: object) -> None:
        """This can be repeated, after an interruption."""
        with _lock:
            self._users.discard(id(user))
            if not self._users and self._remove is not None and self._remove():
                self._remove = None

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        user = object()
        try:
            self.acquire(user)
            yield
        finally:
            self.release(user)


class _Method(functools.partial):  # type: ignore[type-arg]
    """Like a function, it is bound when it is found on a class."""

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


def around_function(owner: object, name: str, around: Callable[..., Any]) -> Patch:
    """Have `owner.name(...)` call `around(function, ...)`."""

    def install() -> Callable[[], bool]:
        inner, is_own = getattr(owner, name), name in getattr(owner, "__dict__", [name])
        outer = functools.update_wrapper(_Method(around, inner), inner)

        def remove() -> bool:
            # If someone has wrapped it in turn, ours stays beneath theirs.
            is_outermost = getattr(owner, name) is outer
            if is_outermost and is_own:
                setattr(owner, name, inner)
            elif is_outermost:
                delattr(owner, name)
            return is_outermost

        setattr(owner, name, outer)
        return remove

    return Patch(install)


def around_backward(around: Callable[..., Any]) -> Patch:
    """Wrap every call into autograd's engine.

    The engine copies the caller's mode stack to every node, and with any dispatch mode on it some gradients
    change their bits (`prod`). torch 2.11 to 2.16 has no hook before that copy. A function mode would see
    `backward` coming, but it turns off the fast path of `nn.MultiheadAttention`, which changes bits as well.
    """
    return around_function(torch.autograd, "_engine_run_backward", around)


class _Applying(threading.local):
    function: type | None = None
    is_recorded = False


def around_forward(around: Callable[..., Any]) -> Patch:
    """Have `Function.apply` call `around(function, forward, is_recorded, ...)` in place of `forward(...)`.

    `apply` itself cannot be wrapped: programs bind it early, and from torch 2.16 it is written in C. But it
    looks up the class of its context under the caller's grad mode, and then `forward` with autograd off
    (torch 2.11 to 2.16). Anyone else who looks up `forward` gets the real one.
    """
    owner: Any = torch.autograd.function.FunctionMeta
    applying = _Applying()

    @_compat.never_compiled
    def look_up(function: type, name: str) -> Any:
        found = type.__getattribute__(function, name)
        if name == "_backward_cls":
            applying.function = function
            applying.is_recorded = torch.is_grad_enabled() and _compat.forward_ad_enabled()
        elif name == "forward" and applying.function is function and not _compat.forward_ad_enabled():
            applying.function = None
            return functools.partial(around, function, found, applying.is_recorded)
        return found

    def remove() -> bool:
        if "__getattribute__" in vars(owner):
            del owner.__getattribute__
        return True

    def install() -> Callable[[], bool]:
        owner.__getattribute__ = look_up
        return remove

    return Patch(install)


def around_cross_entropy(around: Callable[..., Any]) -> Patch:
    """Wrap what `F.cross_entropy` calls in turn, since programs import that function by name."""
    return around_function(torch._C._nn, "cross_entropy_loss", around)


def around_sharded_forward(before: Callable[..., Any], after: Callable[..., Any]) -> list[Patch]:
    """Wrap what FSDP2 calls to gather a group of weights for a forward, and to free them after it."""
    group = importlib.import_module("torch.distributed.fsdp._fully_shard._fsdp_param_group").FSDPParamGroup
    return [around_function(group, "pre_forward", before), around_function(group, "post_forward", after)]


def around_swap(around: Callable[..., Any]) -> Patch:
    """Wrap what `swap_tensors` calls last, since programs import that function by name."""
    return around_function(torch._C, "_swap_tensor_impl", around)


def around_optimizer_step(kind: Any, around: Callable[..., Any]) -> Patch:
    """Have the optimizer's own `step` go through `around(step, ...)`, beneath its hooks and every wrapper.

    No hook runs after a step that has raised. And LR schedulers and Accelerate keep the method that they have
    found. So this replaces the function that torch's wrapper for the hooks has in its closure (torch 2.11 to
    2.16). A class that does without that wrapper has its method replaced.
    """
    code = torch.optim.Optimizer.profile_hook_step(len).__code__
    wrapper = inspect.unwrap(kind.step, stop=lambda each: getattr(each, "__code__", None) is code)
    if getattr(wrapper, "__code__", None) is not code:
        return around_function(kind, "step", around)
    return around_function(wrapper.__closure__[code.co_freevars.index("func")], "cell_contents", around)


def before_compiling(around: Callable[..., Any]) -> Patch:
    """Wrap what Dynamo calls as it begins on a function. `torch.compiler.reset` would forget a callback."""

    def install() -> Callable[[], bool]:
        handler = importlib.import_module("torch._dynamo").callback_handler
        return around_function(handler, "run_start_callbacks", around)._install()

    return Patch(install)


def around_checkpoint_record(around: Callable[..., Any]) -> Patch:
    """Wrap what `torch.save` calls to write each storage."""
    return around_function(torch._C.PyTorchFileWriter, "write_record", around)


def around_extension_import(around: Callable[..., Any]) -> Patch:
    return around_function(importlib.machinery.ExtensionFileLoader, "create_module", around)


def around_saved_tensors(around: Callable[..., tuple[Any, ...]]) -> Patch:
    """Have a custom Function's `ctx.saved_tensors` give `around(read, ctx)`."""
    owner: Any = torch.autograd.function.BackwardCFunction
    inherited = owner.saved_tensors

    def remove() -> bool:
        del owner.saved_tensors
        return True

    def install() -> Callable[[], bool]:
        owner.saved_tensors = property(functools.partial(around, inherited.__get__))
        return remove

    return Patch(install)


class _Data(property):
    """`__torch_function__` is handed this object's `__get__`, and asks its owner for a name."""

    __name__ = "data"


def around_data(get: Callable[..., torch.Tensor], set: Callable[..., None]) -> Patch:
    """Have `tensor.data` call these two."""
    owner: Any = torch.Tensor

    def remove() -> bool:
        del owner.data
        return True

    def install() -> Callable[[], bool]:
        owner.data = _Data(get, set)
        return remove

    return Patch(install)


def around_module_call(module: torch.nn.Module, around: Callable[..., Any]) -> Patch:
    """Have `module(...)` call `around(call, ...)`, where `call` runs its hooks and its `forward`.

    It takes the place that `Module.compile` uses, which is left out when a module is copied or pickled.
    """

    def install() -> Callable[[], bool]:
        before = module._compiled_call_impl
        outer = module._compiled_call_impl = _compat.ModuleWrapper(around, before or module._call_impl)

        def remove() -> bool:
            layer: Any = module._compiled_call_impl
            if layer is outer and before is None:
                del module._compiled_call_impl
            elif layer is outer:
                module._compiled_call_impl = before
            return True

        return remove

    return Patch(install)


def before_every_module(hook: Callable[..., None]) -> Patch:
    """A forward pre-hook under a fixed key: Dynamo guards on the keys, and the public call makes new ones."""
    hooks, key = torch.nn.modules.module._global_forward_pre_hooks, -0x7EC0

    def remove() -> bool:
        hooks.pop(key, None)
        return True

    def install() -> Callable[[], bool]:
        hooks[key] = hook
        return remove

    return Patch(install)


def _replace_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_lock)
