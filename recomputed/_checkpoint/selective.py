"""Selective contexts: a region's forward caches some ops' results, and its replay skips those ops."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import SAC_IGNORED_OPS, CheckpointError, CheckpointPolicy

from recomputed import _compat
from recomputed._checkpoint.call import surroundings
from recomputed._checkpoint.draws import generator_of, in_use_for
from recomputed._checkpoint.offloaded import Offloaded, offload_result
from recomputed._checkpoint.policy import OFFLOADS, Policy, PolicyFn, contexts_for_compiler
from recomputed._checkpoint.policy import SelectiveCheckpointContext as SelectiveCheckpointContext
from recomputed._checkpoint.state import is_recomputing
from recomputed._compat import generators
from recomputed._memory.geometry import make_witness
from recomputed._memory.packed import Hooked, Kept
from recomputed._record.ops import Op, describe
from recomputed._record.traits import tensors_in
from recomputed._step.hooks import current_block
from recomputed._step.step import Saved, Step

_RECOMPUTES = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
_PREFERENCES = (CheckpointPolicy.PREFER_SAVE, CheckpointPolicy.PREFER_CPU_OFFLOAD)

#: An op, and which of its calls in the region, from 1.
_Key = tuple[Op, int]


def create_selective_checkpoint_contexts(
    policy_fn_or_list: PolicyFn | Sequence[_compat.OpOverload], allow_cache_entry_mutation: bool = False
) -> tuple[Any, Any]:
    """The two contexts of a `context_fn` that replays only some of a region's ops.

    Args:
        policy_fn_or_list: The ops to cache, or `policy(context, op, *args, **kwargs)`, which returns a
            `CheckpointPolicy` member, or `True` to cache and `False` to replay. The forward's answer counts.
        allow_cache_entry_mutation: Whether a replay may use a cached result that has been written since.
    """
    policy = Policy(policy_fn_or_list)
    if torch.compiler.is_compiling() or _compat.is_tracing():
        return contexts_for_compiler(policy, allow_cache_entry_mutation)
    cache = _Cache()
    in_replay = policy if _compat.asks_policy_in_replay() else None
    return _Caching(policy, cache), _Skipping(in_replay, cache, allow_cache_entry_mutation)


class _Cached(NamedTuple):
    packed: Saved | Offloaded | Kept | Hooked
    witness: torch.Tensor
    version: int


class _Draw(NamedTuple):
    generator: torch.Generator
    before: torch.Tensor
    after: torch.Tensor

    def skip(self) -> None:
        # Anywhere else, the generator is not one that the replay has rewound and will put back.
        generator = in_use_for(self.generator)
        with _compat.unobserved():
            if torch.equal(generator.get_state(), self.before):
                generators.set_state(generator, self.after)


class _Entry(NamedTuple):
    leaves: list[Any]
    structure: Any
    #: Skipping a random op must leave the generator where running it would.
    draw: _Draw | None


class _Cache(dict[_Key, _Entry]):
    """The cached results, and what is known of the forward even after they have been released."""

    def __init__(self) -> None:
        super().__init__()
        self.forward_counts: collections.Counter[Op] = collections.Counter()
        #: The policy's answer for each result that has been cached, by op and call.
        self.answers: dict[Op, dict[int, CheckpointPolicy]] = {}


class _Counting(_compat.DispatchMode):
    def __init__(self, policy: Policy | None, cache: _Cache, counts: collections.Counter[Op]) -> None:
        super().__init__()
        self._policy = policy
        self._cache = cache
        self._counts = counts

    def __enter__(self) -> Any:
        self._counts.clear()
        return super().__enter__()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        if self._policy is not None:
            self._policy.raise_hidden_error(error)

    def _key(self, func: Any, args: tuple[Any, ...]) -> _Key | None:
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
    _policy: Policy

    def __init__(self, policy: Policy, cache: _Cache) -> None:
        super().__init__(policy, cache, cache.forward_counts)

    def __enter__(self) -> Any:
        around = surroundings.get()
        if around is not None:
            around.caches.append(self._cache)
        return super().__enter__()

    @_compat.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        _compat.resolve_lazy_bits()
        kwargs = kwargs or {}
        if func in SAC_IGNORED_OPS:
            return func(*args, **kwargs)
        op = describe(func)
        generator = generator_of(op, args, kwargs) if op.is_random else None
        before = None if generator is None else generator.get_state()
        result = op.call(*args, **kwargs)
        answer = self._policy.ask(False, result, func, args, kwargs)
        key = self._key(func, args)
        # When an outer region's replay runs this forward again, nothing will read its cache.
        if key is None or is_recomputing():
            return result
        block = current_block()
        step = block.step if block else None
        if step is not None and answer in (CheckpointPolicy.PREFER_SAVE, CheckpointPolicy.MUST_RECOMPUTE):
            step.hint(tensors_in(result), answer)
        # The scheduler keeps what autograd saves, and may need the room that a mere preference would take.
        if answer not in _RECOMPUTES and (step is None or answer is not CheckpointPolicy.PREFER_SAVE):
            leaves, structure = _compat.tree_flatten(result)
            leaves = [
                _store(leaf, answer, step) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves
            ]
            draw = None
            if generator is not None and before is not None:
                draw = _Draw(generator, before, generator.get_state())
            self._cache[key] = _Entry(leaves, structure, draw)
            self._cache.answers.setdefault(key[0], {})[key[1]] = answer
        return result


class _Skipping(_Counting):
    def __init__(self, policy: Policy | None, cache: _Cache, allows_mutation: bool) -> None:
        super().__init__(policy, cache, collections.Counter())
        self._allows_mutation = allows_mutation

    @_compat.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        _compat.resolve_lazy_bits()
        kwargs = kwargs or {}
        if func in SAC_IGNORED_OPS:
            return func(*args, **kwargs)
        key = self._key(func, args)
        entry = key and self._take(key)
        if entry is None:
            result = describe(func).call(*args, **kwargs)
        else:
            leaves = [self._load(leaf, func) if type(leaf) is _Cached else leaf for leaf in entry.leaves]
            result = _compat.tree_unflatten(leaves, entry.structure)
            if entry.draw is not None:
                entry.draw.skip()
        if self._policy is not None:
            self._policy.ask(True, result, func, args, kwargs)
        return result

    def _take(self, key: _Key) -> _Entry | None:
        """`None` if the op is to run."""
        (op, number), cache = key, self._cache
        answers = cache.answers.get(op)
        if answers is None:
            return None
        if number > cache.forward_counts[op]:
            raise CheckpointError(
                f"{op.func} invocation index {number - 1} was not found in storage: the replay calls this op "
                "more often than the forward did, so its cached results may have gone to the wrong calls. "
                "Make the function do the same both times."
            )
        entry, answer = cache.get(key), answers.get(number)
        if entry is None or any(map(_is_dropped, entry.leaves)):
            if answer is CheckpointPolicy.MUST_SAVE:
                raise CheckpointError(
                    f"A replay needs the result of {op.func}, which the policy marked MUST_SAVE, after its "
                    "region has released it. Return PREFER_SAVE, which lets the op run again, or raise the "
                    "budget."
                )
            return None
        # Any region may replay again, so what must not run again stays until the region's graph is freed.
        if answer in _PREFERENCES and _compat.backward_id() != -1 and not _compat.backward_keeps_graph():
            del cache[key]
        return entry

    def _load(self, cached: _Cached, func: Any) -> torch.Tensor:
        packed, witness, version = cached
        if _compat.version_of(witness) != version and not self._allows_mutation:
            raise RuntimeError(
                f"Tensor cached during selective activation checkpoint has been mutated: a result of {func}. "
                "Have the policy recompute that op, or pass allow_cache_entry_mutation=True if that is "
                "harmless."
            )
        if isinstance(packed, Kept):
            tensor = packed.tensor
        else:
            tensor = packed.unpack() if isinstance(packed, Hooked) else packed.load()
        return _compat.detach_below_autograd(tensor)


def _store(tensor: torch.Tensor, answer: CheckpointPolicy, step: Step | None) -> _Cached:
    around = surroundings.get()
    ordinary = _compat.is_ordinary(tensor)
    packed: Saved | Offloaded | Kept | Hooked
    if around is not None and around.respects_hooks and around.users_hooks and answer not in OFFLOADS:
        packed = Hooked(_compat.detach_below_autograd(tensor), around.users_hooks)
    elif step is not None:
        packed = step.pack(tensor, answer)
    else:
        packed = (offload_result(tensor) if ordinary and answer in OFFLOADS else None) or Kept(tensor)
    if ordinary:
        with _compat.unobserved():
            witness = make_witness(tensor)
    else:
        witness = _compat.detach_below_autograd(tensor)
    return _Cached(packed, witness, _compat.version_of(witness))


def _is_dropped(leaf: Any) -> bool:
    """Running the op is then the way to get it: rebuilding it could lead back into this very replay."""
    return type(leaf) is _Cached and not isinstance(leaf.packed, Kept | Hooked) and leaf.packed.is_dropped()
