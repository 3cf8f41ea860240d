"""The last resort: regions around a model's repeated blocks, where nothing narrower gives a recipe.

That is for kernels outside any Python Function, such as an autograd Function written in C++, and for work
under `no_grad`. No one has asked for these regions. So they are made only if the step would not fit without
them, each call is watched for what a replay could not undo, and all that they make again is checked.
"""

from __future__ import annotations

import functools
import logging
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.nn import Module
from torch.utils.checkpoint import noop_context_fn

from recomputed import _compat
from recomputed._checkpoint.call import Call, Options
from recomputed._checkpoint.inputs import Arguments
from recomputed._checkpoint.scheduled import ScheduledRegion
from recomputed._checkpoint.state import is_recomputing
from recomputed._compat import patches
from recomputed._graph.opaque import OpaqueCode
from recomputed._record.python_state import CONSTANTS, PythonState, variables_of
from recomputed._step.block import Block
from recomputed._step.hooks import ThreadHooks, recorded_block
from recomputed._step.step import Step

_log = logging.getLogger("recomputed")

_OPTIONS = Options(
    preserve_rng_state=True,
    context_fn=noop_context_fn,
    checks_metadata=True,
    debug=False,
    early_stop=True,
    respects_hooks=False,
)
# Regions are made when the tensors with no recipe, over all blocks, come to this share of the limit.
_STUCK_SHARE = 0.8
# Below this share no one looks.
_NOTABLE_SHARE = 1 / 64
# They go again after so many steps with nothing evicted.
_ROOMY_STEPS = 8


class AutomaticRegions:
    def __init__(self) -> None:
        self._modules: weakref.WeakSet[Module] = weakref.WeakSet()
        self._roomy_steps = 0
        #: Within one block: by class and `id`, what each module has left with no recipe, and who is like it.
        self._stuck: dict[type, dict[int, list[Any]]] = {}
        self._siblings: dict[Module, list[Module]] = {}

    def begin_block(self, block: Block, last: Step | None) -> None:
        block.at_end(self._stuck.clear)
        block.at_end(self._siblings.clear)
        if last is not None and self._modules:
            self._roomy_steps = 0 if last.log.has_evicted else self._roomy_steps + 1
            if self._roomy_steps >= _ROOMY_STEPS:
                self._modules.clear()
        block.on_stuck = self._note_stuck
        for module in self._modules:
            _wrap(block, module)

    @_compat.never_compiled
    def _note_stuck(self, block: Block, step: Step, info: Any) -> None:
        """The step is holding a tensor that has no recipe. `info` is the engine's record of it."""
        limit_bytes = step.advice.limit_bytes
        is_roomy = step.engine.used_bytes + info.nbytes < limit_bytes * _NOTABLE_SHARE
        if is_roomy or step.transfers.has_tier:
            return
        found = self._repeated_block()
        if found is None or found[0] in self._modules or _code_of(step, found[0]).exclusion:
            return
        module, siblings, input_bytes = found
        stuck = self._stuck.setdefault(type(module), {})
        stuck.setdefault(id(module), []).append(info)
        # Those that the program still holds are no burden yet.
        nbytes = max(sum(each.nbytes for each in infos if each.is_released) for infos in stuck.values())
        # A region holds its input instead.
        if nbytes > input_bytes and nbytes * len(siblings) > _STUCK_SHARE * limit_bytes:
            _log.info("each %s becomes a region, as no op can rebuild what it saves", type(module).__name__)
            self._roomy_steps = 0
            for sibling in siblings:
                self._modules.add(sibling)
                _wrap(block, sibling)

    def _repeated_block(self) -> tuple[Module, list[Module], int] | None:
        """The outermost running module that has its like in a list, all of those, and its input's size."""
        calls = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if frame.f_code is _compat.MODULE_CALL:
                calls.append(frame.f_locals)
            frame = frame.f_back
        for call in reversed(calls):
            module = call["self"]
            if module not in self._siblings:
                self._siblings[module] = []
                for owner in module.modules():
                    if isinstance(owner, torch.nn.ModuleList | torch.nn.Sequential):
                        for child in owner.children():
                            self._siblings[child] = [each for each in owner if type(each) is type(child)]
            if len(siblings := self._siblings[module]) > 1:
                first = next((arg for arg in call["args"] if isinstance(arg, torch.Tensor)), None)
                return module, siblings, 0 if first is None else first.numel() * first.element_size()
        return None


def _code_of(step: Step, module: Module) -> OpaqueCode:
    return step.runtime.codes.get(type(module), type(module).__name__)


def _wrap(block: Block, module: Module) -> None:
    block.until_end(
        patches.around_module_call(module, functools.partial(_around_call, weakref.ref(block), module))
    )


@_compat.not_compiled_itself
def _around_call(
    owner: weakref.ref[Block], module: Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    block = recorded_block()
    if block is None or block is not owner():
        return call(*args, **kwargs)
    with block.turn:
        return _call_as_region(block.step, module, call, args, kwargs)


@_compat.not_compiled_itself
def _call_as_region(
    step: Step | None, module: Module, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    hooks = _compat.saved_tensor_hooks()
    is_ours = isinstance(_compat.owner_of(hooks), ThreadHooks)
    if (
        step is None
        or not (is_ours and torch.is_grad_enabled())
        or not step.native.in_ordinary_code
        or _compat.dynamo_callback()
    ):
        return call(*args, **kwargs)
    code = _code_of(step, module)
    arguments, tensors, leaves = Arguments.split(args, kwargs)
    if not code.exclusion and (obstacle := _obstacle_beforehand(module, leaves)):
        code.exclude(obstacle)
    if code.exclusion:
        step.log.obstacle = step.log.obstacle or f"{code} is not called again, as {code.exclusion}"
        return call(*args, **kwargs)
    step.engine.rely_on_opaque_code()
    watched = functools.partial(_run_watched, module, call, weakref.ref(step))
    region = Call(watched, arguments, leaves, _OPTIONS, None, code)
    return ScheduledRegion(region, step).run(args, kwargs, tensors, hooks)


def _obstacle_beforehand(module: Module, leaves: list[Any]) -> str | None:
    for leaf in leaves:
        if not isinstance(leaf, torch.Tensor) and type(leaf) not in CONSTANTS:
            return f"it is given a {type(leaf).__name__}, which it may change"
    return "it has forward hooks" if any(map(_compat.has_forward_hooks, module.modules())) else None


def _run_watched(
    module: Module, call: Callable[..., Any], reference: weakref.ref[Step], /, *args: Any, **kwargs: Any
) -> Any:
    step = reference()
    if step is None or is_recomputing():
        return call(*args, **kwargs)
    native, parts = step.native, list(module.modules())
    containers = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, list | dict)]
    functions = {type(part): type(part).forward for part in parts}
    states = [PythonState(variables_of(*each), ()) for each in functions.items()]
    states.append(PythonState(None, (*parts, *containers)))
    # A region has copies of its inputs and buffers, so it may write those.
    inputs = [leaf for leaf in _compat.tree_flatten((args, kwargs))[0] if isinstance(leaf, torch.Tensor)]
    try:
        probe = native.watch_region([*inputs, *module.buffers()])
        result = call(*args, **kwargs)
    finally:
        native.stop_watching_region()
    obstacle = "it changes Python state" if any(state.has_changed() for state in states) else probe.obstacle()
    if obstacle or native.region_needs_lockstep():
        _code_of(step, module).exclude(obstacle or "it gathers sharded weights")
        native.withdraw_region()
    return result
