"""Tells the engine when FSDP2 has a module's weights whole. `_native/engine/windows.h` says what for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from recomputed import _compat
from recomputed._step.block import Block


def around_gathering(block: Block, gather: Callable[..., Any], group: Any, *args: Any) -> Any:
    """`group` is FSDP2's record of the parameters that it gathers together."""
    result = gather(group, *args)
    weights = [
        shard for shard in map(_compat.shard_of, _compat.gathered_by(group)) if _compat.is_ordinary(shard)
    ]
    step = block.step_for(weights[0]) if weights and torch.is_grad_enabled() else block.step
    if step is not None and step.is_usable:
        step.native.open_window(id(group), weights if _compat.gathers_in_backward(group) else [])
    return result


def around_freeing(
    block: Block, free: Callable[..., Any], group: Any, module: Any, given: Any, output: Any
) -> Any:
    if block.step is not None and block.step.is_usable:
        nodes = map(_compat.node_number_of, _compat.hooked_by_fsdp(output))
        block.step.native.close_window(
            id(group), max((node for node in nodes if node is not None), default=None)
        )
    return free(group, module, given, output)
