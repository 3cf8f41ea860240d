"""Lets a step be run many times, and then puts back all that it has changed.

A step is an opaque function, so its state is found in two ways. Gradients and buffers are looked up among
all live objects, and copied first: kernels write them unseen. Anything else, weights above all, is copied
only when an op or an optimizer is about to write it.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import offload
from offload.devices import initialized_devices
from recomputed import _compat
from recomputed._compat import generators
from recomputed._record.ops import describe
from recomputed._record.traits import is_parameter, tensors_in


class Preserved:
    def __init__(self) -> None:
        self._copies: weakref.WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage]
        self._copies = weakref.WeakKeyDictionary()
        #: What the step itself has made needs no copy.
        self._made: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._gradients: dict[int, tuple[weakref.ref[torch.Tensor], torch.Tensor | None]] = {}
        self._dicts: dict[int, tuple[dict[Any, Any], dict[Any, Any]]] = {}
        self._reseeds: dict[object, Callable[[], object]] = {}
        self.optimizers: list[torch.optim.Optimizer] = []
        self.has_seen_collective = False

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        self._note_everything()
        try:
            with register_optimizer_step_pre_hook(self._note_optimizer):
                yield
        finally:
            self._restore()

    def watching(self) -> contextlib.AbstractContextManager[object]:
        """For one whole run at least. It slows the step, so it is left off while that is timed."""
        return _Watcher(self)

    def reseed(self) -> None:
        for reseed in self._reseeds.values():
            reseed()

    def has_stepped(self, optimizer: torch.optim.Optimizer) -> bool:
        return id(optimizer.state) in self._dicts

    def extra_bytes(self, device: torch.device) -> int:
        """What is on `device` only for the sake of restoring."""
        replaced = (
            gradient
            for reference, gradient in self._gradients.values()
            if gradient is not None and getattr(reference(), "grad", None) is not gradient
        )
        storages = {*self._copies.values(), *(storage for each in replaced for storage in _storages_of(each))}
        return sum(storage.nbytes() for storage in storages if storage.device == device)

    def _note_everything(self) -> None:
        for each in gc.get_objects():
            # `isinstance` would run the code of proxies and of lazily imported modules.
            if issubclass(type(each), torch.Tensor):
                self.note_leaf(each)
            elif issubclass(type(each), torch.nn.Module) and "training" in vars(each):
                self._note_dict(buffers := _compat.own_buffers(each))
                self.note_writes(list(buffers.values()))
            elif issubclass(type(each), torch.optim.Optimizer) and "param_groups" in vars(each):
                self.optimizers.append(each)
        cpu = offload.device_for(torch.device("cpu"))
        for device in filter(None, (cpu, *initialized_devices())):
            self.note_generator(device.default_generator())
        self._reseeds[id(random)] = functools.partial(random.setstate, random.getstate())
        if (numpy := sys.modules.get("numpy")) is not None:
            self._reseeds[id(numpy)] = functools.partial(numpy.random.set_state, numpy.random.get_state())

    def note_leaf(self, tensor: torch.Tensor) -> None:
        with _compat.no_function_modes():
            known = self._gradients.get(id(tensor))
            if tensor.requires_grad and tensor.is_leaf and (known is None or known[0]() is not tensor):
                self._gradients[id(tensor)] = weakref.ref(tensor), tensor.grad
                self.note_writes([tensor.grad])

    def note_generator(self, generator: torch.Generator) -> None:
        # Each op is handed a Python object of its own for the same generator.
        if (key := _compat.address_of(generator)) not in self._reseeds:
            self._reseeds[key] = functools.partial(generators.set_state, generator, generator.get_state())

    def note_rnn_reseed(self, device: torch.device) -> None:
        """The program had seeded the generator since cuDNN last drew, and its next net has to see that."""
        known = offload.device_for(device)
        assert known is not None
        self._reseeds[device] = functools.partial(generators.ask_for_rnn_reseed, known.default_generator())

    def note_writes(self, tensors: list[Any]) -> None:
        with _compat.unobserved(), _compat.no_function_modes():
            for storage in (storage for tensor in tensors for storage in _storages_of(tensor)):
                if storage not in self._copies and storage not in self._made:
                    self._copies[storage] = torch.UntypedStorage(storage.nbytes()).copy_(storage)

    def note_results(self, results: list[torch.Tensor], arguments: list[torch.Tensor]) -> None:
        given = set(map(_compat.storage_of, arguments))
        self._made.update(s for s in map(_compat.storage_of, results) if s is not None and s not in given)

    def _note_dict(self, live: dict[Any, Any]) -> None:
        self._dicts.setdefault(id(live), (live, dict(live)))

    def _note_optimizer(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not self.has_stepped(optimizer):
            self._note_dict(vars(optimizer))
            for each in (optimizer.state, *optimizer.state.values(), *optimizer.param_groups):
                self._note_dict(each)
            self.note_writes(_compat.tree_flatten([optimizer.param_groups, [*optimizer.state.values()]])[0])

    def _restore(self) -> None:
        with _compat.unobserved():
            for storage, copy in list(self._copies.items()):
                if storage.nbytes() == copy.nbytes():
                    storage.copy_(copy)
        for reference, gradient in self._gradients.values():
            if (leaf := reference()) is not None and leaf.grad is not gradient:
                leaf.grad = gradient
        for live, before in self._dicts.values():
            live.clear()
            live.update(before)
        self.reseed()


def _storages_of(tensor: object) -> Iterator[torch.UntypedStorage]:
    if not isinstance(tensor, torch.Tensor) or tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _storages_of(getattr(tensor, name))
    elif (storage := _compat.storage_of(tensor)) is not None and storage.device.type != "meta":
        yield storage


class _Watcher(_compat.DispatchMode):
    def __init__(self, state: Preserved) -> None:
        super().__init__()
        self._state = state

    @_compat.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        self, func: Any, types: tuple[type, ...], args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        op, kwargs, state = describe(func), kwargs or {}, self._state
        if _compat.is_tracing():
            return func(*args, **kwargs)
        state.has_seen_collective |= op.is_collective
        if any(map(_compat.is_distributed_type, types)):
            for parameter in filter(is_parameter, tensors_in(args)):
                state.note_leaf(_compat.base_or_self(parameter))
            return NotImplemented  # It comes back as ops on ordinary tensors.
        arguments = tensors_in((*args, *kwargs.values()))
        for tensor in arguments:
            if type(tensor) is torch.nn.Parameter:  # `gc.freeze()` hides it from the search.
                state.note_leaf(tensor)
        # FSDP2 writes only its own buffers, which it frees between uses.
        for name in op.written if getattr(func, "namespace", "") != "fsdp" else ():
            state.note_writes(tensors_in(op.argument(name, args, kwargs)))
        if (generator := op.argument("generator", args, kwargs)) is not None:
            state.note_generator(generator)
        if func is generators.RUN_RNN:
            state.note_writes([op.argument("dropout_state", args, kwargs)])
        result = func(*args, **kwargs)
        if func is generators.SEED_RNN:
            state.note_rnn_reseed(result.device)
        state.note_results(tensors_in(result), arguments)
        return result
