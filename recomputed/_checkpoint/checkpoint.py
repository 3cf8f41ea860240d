"""The public ways to make a region."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch.utils.checkpoint import noop_context_fn

from recomputed import _compat
from recomputed._checkpoint.call import Call, ContextFn, Options, ReplayHooks
from recomputed._checkpoint.inputs import Arguments
from recomputed._checkpoint.plain import PlainRegion
from recomputed._checkpoint.region import Region
from recomputed._checkpoint.scheduled import ScheduledRegion
from recomputed._checkpoint.sessions import reserve_handle
from recomputed._checkpoint.state import create_recompute_contexts
from recomputed._compat.selftest import check_torch
from recomputed._memory.packed import feeds_ledger
from recomputed._step.block import Block
from recomputed._step.hooks import ThreadHooks, current_block, recorded_block
from recomputed._step.step import Step

_DETERMINISM_CHECKS = ("default", "none")


def checkpoint(
    function: Callable[..., Any] | None = None,
    *args: Any,
    use_reentrant: bool | None = False,
    preserve_rng_state: bool = True,
    context_fn: ContextFn = noop_context_fn,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    respect_saved_tensors_hooks: bool | None = None,
    **kwargs: Any,
) -> Any:
    """Call `function(*args, **kwargs)` as a region, whose saved tensors can be had by calling it again.

    On its own a region keeps only its inputs, and always replays. Under a scheduler it replays only if the
    budget needs that. With no function, this returns a decorator.

    Args:
        use_reentrant: `True` hands the call to torch's reentrant checkpoint, which gives no handle.
        preserve_rng_state: Whether a replay draws the same random numbers as the forward.
        context_fn: Returns two contexts: one for the forward, and one for replays.
        determinism_check: `"default"` compares saved tensors' shapes, dtypes and devices; `"none"` does not.
        debug: Whether a mismatch lists the ops of the forward and of the replay.
        early_stop: Whether a replay ends at the last tensor that is needed.
        respect_saved_tensors_hooks: Whether what a selective context caches goes through the saved-tensor
            hooks around the region.
    """
    if determinism_check not in _DETERMINISM_CHECKS:
        raise ValueError(
            f"determinism_check should be one of {list(_DETERMINISM_CHECKS)}, not {determinism_check!r}."
        )
    if use_reentrant and respect_saved_tensors_hooks is not None:
        raise ValueError("respect_saved_tensors_hooks is only supported when use_reentrant=False.")
    if function is None:
        if args or kwargs:
            problem = f"Unexpected keyword arguments: {','.join(kwargs)}. " if kwargs else ""
            raise ValueError(f"{problem}checkpoint() got arguments, but no function. Pass it first.")
        options = {
            "use_reentrant": use_reentrant,
            "preserve_rng_state": preserve_rng_state,
            "context_fn": context_fn,
            "determinism_check": determinism_check,
            "debug": debug,
            "early_stop": early_stop,
            "respect_saved_tensors_hooks": respect_saved_tensors_hooks,
        }
        return functools.partial(_decorate, options)
    is_traced = torch.compiler.is_compiling() or _compat.is_tracing()
    if use_reentrant or is_traced:
        if not is_traced:
            function = _with_state(function)
        elif not torch.compiler.is_compiling():
            kwargs.update(determinism_check=determinism_check, early_stop=early_stop)
        if context_fn is not noop_context_fn:
            kwargs["context_fn"] = context_fn
        if debug:
            kwargs["debug"] = debug
        return torch.utils.checkpoint.checkpoint(
            function,
            *args,
            use_reentrant=bool(use_reentrant),
            preserve_rng_state=preserve_rng_state,
            **kwargs,
        )
    stop_override, debug_override = _compat.checkpoint_overrides()
    return _run_region(
        function,
        args,
        kwargs,
        Options(
            preserve_rng_state=preserve_rng_state,
            context_fn=context_fn,
            checks_metadata=determinism_check == "default",
            debug=debug if debug_override is None else debug_override,
            early_stop=early_stop if stop_override is None else stop_override,
            respects_hooks=bool(respect_saved_tensors_hooks),
        ),
    )


def _with_state(function: Callable[..., Any]) -> Callable[..., Any]:
    """For torch's reentrant checkpoint, which takes no contexts: every call but the first is a replay."""
    forward, replay = create_recompute_contexts()
    contexts = itertools.chain([forward], itertools.repeat(replay))

    def run(*args: Any) -> Any:
        with next(contexts):
            return function(*args)

    return run


def _decorate(options: dict[str, Any], function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def as_region(*args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            return checkpoint(function, *args, **options)
        # The function's own keywords may have the names of the options.
        return checkpoint(
            functools.partial(_call_with, function, tuple(kwargs)), *args, *kwargs.values(), **options
        )

    return as_region


def _call_with(function: Callable[..., Any], names: tuple[str, ...], *values: Any) -> Any:
    count = len(values) - len(names)
    return function(*values[:count], **dict(zip(names, values[count:], strict=True)))


@_compat.never_compiled
def _run_region(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], options: Options
) -> Any:
    check_torch()
    if not callable(function):
        raise TypeError(f"checkpoint() needs a function or a module first, not {type(function).__name__}.")
    if not torch.is_grad_enabled():
        with create_recompute_contexts()[0]:
            return function(*args, **kwargs)
    if (block := recorded_block()) is None:
        return _run_watched(function, args, kwargs, options)
    with block.turn:
        return _run_recorded(block, function, args, kwargs, options)


def _run_recorded(
    block: Block, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], options: Options
) -> Any:
    if (step := block.step) is None or not _may_run_as_plain_code(options):
        return _run_watched(function, args, kwargs, options)
    span = step.native.new_span((args, kwargs))
    if span.is_plain:
        region = PlainRegion(step, span)
        with reserve_handle(region):
            result = region.run(functools.partial(function, *args, **kwargs))
    else:
        result = _run_watched(function, args, kwargs, options)
    # If the block has moved on to an accelerator, this step has not seen what the region holds.
    if block.step is step:
        step.native.end_span(span)
    return result


def _may_run_as_plain_code(options: Options) -> bool:
    # Ranks might differ in what they have found out about a region, and then in their collectives.
    if _compat.is_distributed():
        return False
    is_outermost = isinstance(_compat.owner_of(_compat.saved_tensor_hooks()), ThreadHooks)
    return is_outermost and options.context_fn is noop_context_fn


def _run_watched(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], options: Options
) -> Any:
    arguments, tensors, leaves = Arguments.split(args, kwargs)
    hooks = _compat.saved_tensor_hooks()
    owner = _compat.owner_of(hooks)
    is_ours = isinstance(owner, ThreadHooks | Region | ReplayHooks)
    call = Call(function, arguments, leaves, options, None if is_ours else hooks)
    step = _step_for(call, leaves) if feeds_ledger(hooks) else None
    region = Region(call) if step is None else ScheduledRegion(call, step)
    if isinstance(owner, ReplayHooks) and not owner.keeps_inner_inputs:
        hooks = None
        for tensor in tensors:
            owner.pack(tensor)
    with reserve_handle(region):
        return region.run(args, kwargs, tensors, hooks)


def _step_for(call: Call, leaves: list[Any]) -> Step | None:
    block = current_block()
    if block is None:
        return None
    tensors = [
        leaf
        for leaf in leaves
        if isinstance(leaf, torch.Tensor) and _compat.is_ordinary(_compat.shard_of(leaf))
    ]
    for tensor in tensors:
        if tensor.requires_grad or block.step is None or not tensor.is_cpu:
            block.step_for(tensor)
    # The first region of a step may make its own input, or take a batch that is still on the host.
    if not any(t.requires_grad for t in tensors) and (weight := call.find_parameter()) is not None:
        block.step_for(weight)
    return block.step


_OPTIONS = tuple(checkpoint.__kwdefaults__ or ())


def checkpoint_sequential(
    functions: torch.nn.Sequential | Sequence[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = False,
    **options: Any,
) -> Any:
    """Run `functions` in turn, as `segments` parts of which all but the last are regions.

    `options` are those of `checkpoint`.
    """
    layers = list(functions)
    if isinstance(segments, bool) or not isinstance(segments, int) or not 1 <= segments <= len(layers):
        raise ValueError(f"segments must be from 1 to the {len(layers)} functions given, not {segments!r}.")
    unknown = [name for name in options if name not in _OPTIONS]
    if unknown:
        raise ValueError(
            f"Unexpected keyword arguments: {','.join(unknown)}. "
            "checkpoint_sequential() takes only the options of checkpoint()."
        )
    length = len(layers) // segments
    for start in range(0, length * (segments - 1), length):
        part = functools.partial(_run_in_turn, *layers[start : start + length])
        input = checkpoint(part, input, use_reentrant=use_reentrant, **options)
    return _run_in_turn(*layers[length * (segments - 1) :], input)


def _run_in_turn(*layers_then_input: Any) -> Any:
    *layers, value = layers_then_input
    for layer in layers:
        value = layer(value)
    return value
