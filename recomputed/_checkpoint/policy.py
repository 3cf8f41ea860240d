"""Asks a selective policy about an op, in eager code and for the compiler."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch.utils.checkpoint
from torch.utils.checkpoint import CheckpointPolicy

from recomputed import _compat

PolicyFn = Callable[..., CheckpointPolicy | bool]

OFFLOADS = (CheckpointPolicy.MUST_CPU_OFFLOAD, CheckpointPolicy.PREFER_CPU_OFFLOAD)


class SelectiveCheckpointContext(torch.utils.checkpoint.SelectiveCheckpointContext):
    """The first argument of a selective policy. The policy is asked after the op has run."""

    def __init__(self, *, is_recompute: bool, op_output: Any = None) -> None:
        self.is_recompute = is_recompute
        self.op_output = op_output


class Policy:
    def __init__(self, given: PolicyFn | Sequence[_compat.OpOverload]) -> None:
        self._function = _as_function(given)
        self._complaint: str | None = None

    def ask(
        self, is_recompute: bool, output: Any, op: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> CheckpointPolicy:
        context = SelectiveCheckpointContext(is_recompute=is_recompute, op_output=output)
        answer = self._function(context, op, *args, **kwargs)
        if isinstance(answer, bool):
            return CheckpointPolicy.MUST_SAVE if answer else CheckpointPolicy.PREFER_RECOMPUTE
        if not isinstance(answer, CheckpointPolicy):
            self._complaint = (
                f"The policy returned {answer!r} for {op}. Return a CheckpointPolicy member or a bool."
            )
            raise TypeError(self._complaint)
        return answer

    def raise_hidden_error(self, error: BaseException | None) -> None:
        """An operator such as `@` turns any `TypeError` beneath it into "unsupported operand type(s)"."""
        if self._complaint is not None and isinstance(error, TypeError) and self._complaint not in str(error):
            raise TypeError(self._complaint) from error


def _as_function(given: PolicyFn | Sequence[_compat.OpOverload]) -> PolicyFn:
    if isinstance(given, list | tuple | set | frozenset):
        for op in given:
            if not isinstance(op, _compat.OpOverload | _compat.HigherOrderOperator):
                remedy = "Name ops as in torch.ops.aten.mm.default."
                if isinstance(op, _compat.OpOverloadPacket):
                    remedy = f"To fix it, update the OpOverloadPacket to a specific OpOverload: {op}.default."
                raise ValueError(f"Expected op in `op_list` to be an OpOverload, and {op!r} is not. {remedy}")
        ops = frozenset(given)
        return lambda _context, op, /, *args, **kwargs: op in ops
    if not callable(given):
        raise TypeError(
            f"Got a {type(given).__name__}, but policy_fn_or_list must be either a function or a list of ops."
        )
    return given


def contexts_for_compiler(policy: Policy, allow_cache_entry_mutation: bool) -> tuple[Any, Any]:
    """torch's own selective contexts, which mark the ops of the graph that is being traced."""

    def translated(context: Any, op: Any, /, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        answer = policy.ask(context.is_recompute, getattr(context, "op_output", None), op, args, kwargs)
        if answer in OFFLOADS:
            raise ValueError(
                f"The policy returned {answer.name} for {op}, and torch.compile cannot offload. Return a "
                "save or recompute policy, or put the region around the compiled code."
            )
        return answer

    forward, replay = torch.utils.checkpoint.create_selective_checkpoint_contexts(
        translated, allow_cache_entry_mutation
    )

    # The compiler accepts only a dispatch mode here, so this cannot be a context around it.
    class Explaining(type(forward)):  # type: ignore[misc]
        def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
            super().__exit__(kind, error, traceback)
            policy.raise_hidden_error(error)

    forward.__class__ = Explaining
    return forward, replay
