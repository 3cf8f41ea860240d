"""Selective contexts: a region's forward caches some ops' results, and its replay skips those ops."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch.utils.checkpoint import SAC_IGNORED_OPS, CheckpointPolicy

import offload
from recomputed import _torch
from recomputed._budget.budget import MemoryBudget
from recomputed._ledger.ledger import UNLIMITED
from recomputed._ledger.values import ABSENT, make_witness
from recomputed._record.ops import Op, describe
from recomputed._record.recipe import tensors_in
from recomputed._regions.call import surroundings
from recomputed._step.hooks import current_block
from recomputed._step.saved import Hooked, Kept, Saved
from recomputed._step.step import Step
from recomputed._step.steps import Steps

PolicyFn = Callable[..., CheckpointPolicy | bool]

_RECOMPUTES = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
_OFFLOADS = (CheckpointPolicy.MUST_CPU_OFFLOAD, CheckpointPolicy.PREFER_CPU_OFFLOAD)


class SelectiveCheckpointContext(torch.utils.checkpoint.SelectiveCheckpointContext):
    """The first argument of a selective policy. The policy is asked after the op has run."""

    def __init__(self, *, is_recompute: bool, op_output: Any = None) -> None:
        self.is_recompute = is_recompute
        self.op_output = op_output


def create_selective_checkpoint_contexts(
    policy_fn_or_list: PolicyFn | Sequence[_torch.OpOverload], allow_cache_entry_mutation: bool = False
) -> tuple[Any, Any]:
    """The two contexts of a `context_fn` that replays only some of a region's ops.

    Args:
        policy_fn_or_list: The ops to cache, or `policy(context, op, *args, **kwargs)`, which returns a
            `CheckpointPolicy` member, or `True` to cache and `False` to replay. The forward's answer counts.
        allow_cache_entry_mutation: Whether a replay may use a cached result that has been written since.
    """
    policy = _as_policy(policy_fn_or_list)
    if torch.compiler.is_compiling() or _torch.is_tracing():
        return torch.utils.checkpoint.create_selective_checkpoint_contexts(  # type: ignore[no-any-return]
            functools.partial(_ask_for_compiler, policy), allow_cache_entry_mutation
        )
    cache: dict[tuple[Op, int], _Entry] = {}
    return _Caching(policy, cache), _Skipping(policy, cache, allow_cache_entry_mutation)


def _as_policy(given: PolicyFn | Sequence[_torch.OpOverload]) -> PolicyFn:
    if isinstance(given, list | tuple | set | frozenset):
        for op in given:
            if not isinstance(op, _torch.OpOverload | _torch.HigherOrderOperator):
                hint = f", such as {op}.default" if isinstance(op, _torch.OpOverloadPacket) else ""
                raise ValueError(f"{op!r} in the list of ops is not an OpOverload. Name one overload{hint}.")
        ops = frozenset(given)
        return lambda _context, op, /, *args, **kwargs: op in ops
    if not callable(given):
        raise TypeError(f"policy_fn_or_list must be a function or a list of ops, not {type(given).__name__}.")
    return given


def _ask(policy: PolicyFn, context: Any, op: Any, /, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    answer = policy(context, op, *args, **kwargs)
    if isinstance(answer, bool):
        return CheckpointPolicy.MUST_SAVE if answer else CheckpointPolicy.PREFER_RECOMPUTE
    if not isinstance(answer, CheckpointPolicy):
        raise TypeError(
            f"The policy returned {answer!r} for {op}. Return a CheckpointPolicy member or a bool."
        )
    return answer


def _ask_for_compiler(
    policy: PolicyFn, context: Any, op: Any, /, *args: Any, **kwargs: Any
) -> CheckpointPolicy:
    context = SelectiveCheckpointContext(
        is_recompute=context.is_recompute, op_output=getattr(context, "op_output", None)
    )
    answer = _ask(policy, context, op, *args, **kwargs)
    if answer in _OFFLOADS:
        raise ValueError(
            f"The policy returned {answer.name} for {op}, and torch.compile cannot offload. Return a save or "
            "recompute policy, or put the region around the compiled code."
        )
    return answer


class _Cached(NamedTuple):
    packed: Saved | Kept | Hooked
    witness: torch.Tensor
    version: int


class _Entry(NamedTuple):
    leaves: list[Any]
    structure: Any
    #: Skipping a random op must leave the generator where running it would.
    generator: tuple[torch.Generator, torch.Tensor] | None


class _Counting(_torch.DispatchMode):
    def __init__(self, policy: PolicyFn, cache: dict[tuple[Op, int], _Entry]) -> None:
        super().__init__()
        self._policy = policy
        self._cache = cache
        self._counts: collections.Counter[Op] = collections.Counter()

    def __enter__(self) -> Any:
        self._counts.clear()
        return super().__enter__()

    def _key(self, func: Any, args: tuple[Any, ...]) -> tuple[Op, int] | None:
        """`None` for an op that has to run both times."""
        op = describe(func)
        if op.is_view or op.written or op.reshapes:
            return None
        if func is torch.ops.aten._to_copy.default and args[0].is_leaf and args[0].requires_grad:
            # Autocast casts a weight only once for all its uses, so the two runs would count differently.
            return None
        self._counts[op] += 1
        return op, self._counts[op]


class _Caching(_Counting):
    def __enter__(self) -> Any:
        around = surroundings.get()
        if around is not None:
            around.caches.append(self._cache)
        return super().__enter__()

    @_torch.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in SAC_IGNORED_OPS:
            return result
        context = SelectiveCheckpointContext(is_recompute=False, op_output=result)
        answer = _ask(self._policy, context, func, *args, **kwargs)
        key = self._key(func, args)
        if key is None:
            return result
        tensors = tensors_in(result)
        block = current_block()
        step = block.step if block else None
        if step is not None and answer in (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_SAVE):
            for tensor in tensors:
                step.set_policy(tensor, answer)
        # The scheduler keeps what autograd saves, and may need the room that a mere preference would take.
        if answer not in _RECOMPUTES and (step is None or answer is not CheckpointPolicy.PREFER_SAVE):
            leaves, structure = _torch.tree_flatten(result)
            leaves = [
                _store(leaf, answer, step) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves
            ]
            generator = _generator_of(key[0], args, kwargs, tensors)
            drawn = (generator, generator.get_state()) if generator else None
            self._cache[key] = _Entry(leaves, structure, drawn)
        return result


class _Skipping(_Counting):
    def __init__(self, policy: PolicyFn, cache: dict[tuple[Op, int], _Entry], allows_mutation: bool) -> None:
        super().__init__(policy, cache)
        self._allows_mutation = allows_mutation

    @_torch.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in SAC_IGNORED_OPS:
            return func(*args, **kwargs)
        key = self._key(func, args)
        entry = key and self._cache.get(key)
        if entry is None or any(map(_is_dropped, entry.leaves)):
            result = func(*args, **kwargs)
        else:
            leaves = [self._load(leaf, func) if type(leaf) is _Cached else leaf for leaf in entry.leaves]
            result = _torch.tree_unflatten(leaves, entry.structure)
            if entry.generator is not None:
                entry.generator[0].set_state(entry.generator[1])
            if key and _torch.backward_id() != -1 and not _torch.backward_keeps_graph():
                del self._cache[key]
        _ask(
            self._policy,
            SelectiveCheckpointContext(is_recompute=True, op_output=result),
            func,
            *args,
            **kwargs,
        )
        return result

    def _load(self, cached: _Cached, func: Any) -> torch.Tensor:
        packed, witness, version = cached
        if _torch.version_of(witness) != version and not self._allows_mutation:
            raise RuntimeError(
                f"The result of {func} that a selective context cached has been mutated since. Have the "
                "policy recompute that op, or pass allow_cache_entry_mutation=True if that is harmless."
            )
        if isinstance(packed, Saved):
            tensor = packed.step.unpack(packed)
        else:
            tensor = packed.tensor if isinstance(packed, Kept) else packed.unpack()
        return _torch.detach_below_autograd(tensor)


def _store(tensor: torch.Tensor, answer: CheckpointPolicy, step: Step | None) -> _Cached:
    around = surroundings.get()
    ordinary = _torch.is_ordinary(tensor)
    if step is None and ordinary and answer in _OFFLOADS:
        step = _unscheduled_step(tensor.device)
    packed: Saved | Kept | Hooked
    if around is not None and around.respects_hooks and around.users_hooks and answer not in _OFFLOADS:
        packed = Hooked(_torch.detach_below_autograd(tensor), around.users_hooks)
    else:
        packed = Kept(tensor) if step is None else step.pack(tensor, answer)
    if ordinary:
        with _torch.unobserved():
            witness = make_witness(tensor)
    else:
        witness = _torch.detach_below_autograd(tensor)
    return _Cached(packed, witness, _torch.version_of(witness))


def _is_dropped(leaf: Any) -> bool:
    """Running the op is then the way to get it: rebuilding it could lead back into this very replay."""
    if type(leaf) is not _Cached or not isinstance(leaf.packed, Saved):
        return False
    value = leaf.packed.cell.value
    return value.state is ABSENT and value.parcel is None


def _generator_of(
    op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], results: list[torch.Tensor]
) -> torch.Generator | None:
    if not (op.is_random and results) or op.argument("generator", args, kwargs) is not None:
        return None
    device = offload.device_for(results[0].device)
    return device.default_generator() if device else None


@functools.cache
def _unscheduled_steps() -> Steps:
    # With no budget to fill, looking far ahead would bring everything back at once.
    return Steps(MemoryBudget(activations=UNLIMITED), None, side_stream=False, lookahead=16)


def _unscheduled_step(torch_device: torch.device) -> Step | None:
    """Where an accelerator's tensors are offloaded when there is no scheduler."""
    device = offload.device_for(torch_device)
    if device is None or not device.is_accelerator:
        return None
    steps = _unscheduled_steps()
    step = steps.last
    if step is None or step.runtime.device is not device or not step.saved_cells:
        step = steps.begin(torch_device)
    return step
