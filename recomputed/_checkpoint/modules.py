"""Shows a replay the modules as its forward found them, and leaves the real ones untouched.

So BatchNorm counts once, spectral norm starts from the same vectors, and a later `eval()` changes nothing.
"""

from __future__ import annotations

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FunctionType
from typing import Any

import torch
from torch.nn import Module
from torch.utils.checkpoint import CheckpointError

from recomputed import _compat
from recomputed._checkpoint.captures import Captures
from recomputed._checkpoint.originals import Loans, Original
from recomputed._compat import patches
from recomputed._memory.aliases import has_alias, has_other_owner

# Small buffers are always copied, since BatchNorm writes its own without changing their versions.
_SMALL_BYTES = 256 * 1024
_PLAIN = (torch.Tensor, torch.nn.Parameter)
# Attributes that choose what a module does, such as an adapter's name. Integers are more often counters.
_SWITCHES = frozenset({bool, str, float, type(None), list, torch.Generator})

_watchers: contextvars.ContextVar[tuple[ModuleStates, ...]] = contextvars.ContextVar("watchers", default=())
#: Modules whose large buffers a forward has left alone, such as masks and frozen weights.
_constant: weakref.WeakSet[Module] = weakref.WeakSet()
_has_compiled_part: weakref.WeakKeyDictionary[Module, bool] = weakref.WeakKeyDictionary()


class _State:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.training = module.training
        self.switches = {name: value for name, value in vars(module).items() if type(value) in _SWITCHES}
        self.parameters = {
            name: (parameter, parameter.requires_grad, _compat.version_of(parameter))
            for name, parameter in _compat.own_parameters(module).items()
            if type(parameter) in _PLAIN and not parameter.is_inference()
        }
        # Now, since the forward is about to make views of them.
        self.aliased = [weight for weight, _, _ in self.parameters.values() if _may_be_written_unseen(weight)]
        self.has_to_finish = _compat.has_closing_hook(module)
        self.buffers = dict(_compat.own_buffers(module))
        self.copies: dict[str, tuple[Original, torch.Tensor]] = {}
        self.versions: dict[str, int] = {}
        for name, buffer in self.buffers.items():
            if buffer is not None and _compat.is_ordinary(buffer) and not buffer.requires_grad:
                if buffer.nbytes > _SMALL_BYTES:
                    self.versions[name] = _compat.version_of(buffer)
                if buffer.nbytes <= _SMALL_BYTES or module not in _constant:
                    with _compat.unobserved():
                        self.copies[name] = Original(buffer), buffer.clone()

    def end_forward(self) -> None:
        attributes = vars(self.module)
        self.switches = {
            name: value
            for name, value in self.switches.items()
            if attributes.get(name) is value and (type(value) is not list or _are_names(value))
        }
        written = [name for name, at in self.versions.items() if _compat.version_of(self.buffers[name]) != at]
        for name in list(self.versions):
            if name not in written:
                self.copies.pop(name, None)
            elif name in self.copies:
                del self.versions[name]
        for original, _ in self.copies.values():
            original.end_forward()
        if written:
            _constant.discard(self.module)
        elif self.versions:
            _constant.add(self.module)
        # A module that writes its own weight, as an embedding with `max_norm` does, does so at every call.
        for name, (parameter, _, version) in self.parameters.items():
            if _compat.version_of(parameter) == version:
                self.versions[name] = version
            else:
                self.has_to_finish = True

    def apply(self, undo: contextlib.ExitStack) -> None:
        module = self.module
        self._check_versions()
        if module.training != self.training:
            undo.callback(setattr, module, "training", module.training)
            module.training = self.training
        attributes = vars(module)
        for name, value in self.switches.items():
            if attributes.get(name, value) is not value:
                undo.callback(attributes.__setitem__, name, attributes[name])
                attributes[name] = value
        parameters, buffers = _compat.own_parameters(module), _compat.own_buffers(module)
        for name, (parameter, requires_grad, _) in self.parameters.items():
            if parameters.get(name) is not parameter and type(parameters.get(name)) in _PLAIN:
                undo.callback(parameters.__setitem__, name, parameters[name])
                parameters[name] = parameter
            if parameter.requires_grad != requires_grad and parameter.is_leaf:
                undo.callback(parameter.requires_grad_, not requires_grad)
                parameter.requires_grad_(requires_grad)
        if self.buffers:
            undo.callback(buffers.update, dict(buffers))
            buffers.update(self.buffers)

    def rewind_buffers(self, loans: Loans) -> None:
        for name, (original, copy) in self.copies.items():
            with _compat.unobserved():
                contents = copy.clone()
            if loans.borrow(original, contents) is None:
                _compat.own_buffers(self.module)[name] = original.stand_in(contents)

    def tensor(self, name: str) -> torch.Tensor:
        return self.parameters[name][0] if name in self.parameters else self.buffers[name]  # type: ignore[no-any-return]

    def _check_versions(self) -> None:
        for name, version in self.versions.items():
            if _compat.version_of(self.tensor(name)) != version:
                raise CheckpointError(
                    f"{type(self.module).__name__}.{name} has been modified by an inplace operation since a "
                    "checkpoint region read it, so its replay would differ. Update it after backward."
                )


def _may_be_written_unseen(weight: torch.Tensor) -> bool:
    # FSDP2 keeps aliases of the weights that it gathers, and fills them again with the same values.
    if type(weight) is not torch.nn.Parameter or _compat.may_gather_parameters():
        return False
    storage = _compat.memory_of(weight)
    return storage is not None and (has_alias(storage) or has_other_owner(storage))


def _are_names(values: list[object]) -> bool:
    return bool(values) and all(type(value) is str for value in values)


class ModuleStates:
    def __init__(
        self,
        callables: Iterable[object],
        reachable: Sequence[object],
        preserve: Callable[[torch.Generator], None],
        before_rnn: Callable[[torch.nn.RNNBase], None],
    ) -> None:
        self._states: dict[int, _State] = {}
        self._preserve, self._before_rnn = preserve, before_rnn
        roots = [module for module in reachable if isinstance(module, Module)]
        # Compiled code calls no hooks, and warns about them. Its modules are found by looking instead.
        self._hooked = not (
            any(map(_compat.is_compiled_function, callables)) or any(map(_is_compiled, roots))
        )
        # A method, such as `forward`, is called without hooks.
        self._found = roots if self._hooked else [module for root in roots for module in root.modules()]
        for function in reachable:
            if type(function) is FunctionType and _compat.is_compiled_function(function):
                named = [value for value in Captures(function, ()).values if isinstance(value, Module)]
                self._found += [module for root in named for module in root.modules()]

    def find_parameter(self) -> torch.Tensor | None:
        return next((p for module in self._found for p in module.parameters() if type(p) in _PLAIN), None)

    def tensors_read(self) -> list[torch.Tensor]:
        """After the forward: the weights and buffers of which a replay gets no copy."""
        return [state.tensor(name) for state in self._states.values() for name in state.versions]

    def aliased(self) -> list[torch.Tensor]:
        return [weight for state in self._states.values() for weight in state.aliased]

    @property
    def has_to_finish(self) -> bool:
        """Whether a replay that stopped early would skip a hook, or leave a weight changed."""
        return any(state.has_to_finish for state in self._states.values())

    def note(self, module: Module) -> None:
        if isinstance(module, torch.nn.RNNBase):
            self._before_rnn(module)
        if id(module) not in self._states:
            state = self._states[id(module)] = _State(module)
            for value in state.switches.values():
                if type(value) is torch.Generator:
                    self._preserve(value)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        watchers = (*_watchers.get(), self)
        token = _watchers.set(watchers)
        try:
            for module in self._found:
                _note_call(module, ())
            with _hook.applied() if self._hooked else contextlib.nullcontext():
                yield
        finally:
            _watchers.reset(token)
        for state in self._states.values():
            state.end_forward()

    def apply(self, undo: contextlib.ExitStack) -> None:
        """Call it in a throwaway copy of the context."""
        _watchers.set(())
        if self._hooked:
            # A compiled function further in has a guard on the hooks that its forward ran under.
            undo.enter_context(_hook.applied())
        for state in self._states.values():
            state.apply(undo)

    def rewind_buffers(self, loans: Loans) -> None:
        """After `apply`. Of two modules that share a buffer, the one that was called first decides."""
        for state in self._states.values():
            state.rewind_buffers(loans)


def _note_call(module: Module, args: Any) -> None:
    if not torch.compiler.is_compiling():
        for watcher in _watchers.get():
            watcher.note(module)


_hook = patches.before_every_module(_note_call)


def _is_compiled(root: Module) -> bool:
    if root not in _has_compiled_part:
        _has_compiled_part[root] = any(map(_compat.is_compiled_module, root.modules()))
    return _has_compiled_part[root]
