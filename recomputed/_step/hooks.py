"""Puts the recorder and the saved-tensor hooks on a thread, and routes each call to the block it is for.

torch keeps both per thread. The tasks of an asyncio loop share one, and enter and leave in any order. So a
thread has one set of hooks, however many blocks are open on it, and each block belongs to one task.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch

from recomputed import _torch
from recomputed._record.functions import is_apply
from recomputed._record.ops import OPS, describe
from recomputed._record.recipe import tensors_in
from recomputed._step.block import Block
from recomputed._step.saved import Flipped, Hooked, Kept, Packed, borrowed_storages, unpack

BLOCK_KEY = "recomputed.block"
_NO_KWARGS: dict[str, Any] = {}


class ThreadHooks(_torch.DispatchMode):
    feeds_ledger = True

    def __init__(self) -> None:
        super().__init__()
        #: By the task that opened each, or `None` outside any loop.
        self.blocks: dict[object, Block] = {}
        self._outer_hooks = _torch.saved_tensor_hooks()

    def current_block(self) -> Block | None:
        blocks = self.blocks
        task = _current_task()
        return blocks.get(task) or blocks.get(None) or (None if task else _torch.get_inherited(BLOCK_KEY))

    @_torch.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        self, func: Any, types: tuple[type, ...], args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        op = OPS.get(id(func)) or describe(func)
        kwargs = kwargs or _NO_KWARGS
        if types and isinstance(func, _torch.OpOverload) and any(map(_dispatches, types)):
            # The subclass turns this into ops on ordinary tensors, and those come back here.
            # Fake tensors, with which DTensor works out shapes, leave that to a mode beneath this one.
            return func(*args, **kwargs) if _torch.is_tracing() else NotImplemented
        if op.is_view and _torch.forward_ad_enabled():
            return op.call(*args, **kwargs)
        block = self.blocks.get(None) or self.current_block()
        if block is None:
            return op.call(*args, **kwargs)
        if op.wraps_memory and _torch.forward_ad_enabled() and not args[0].untyped_storage().resizable():
            borrowed_storages.add(args[0].untyped_storage())
        step = block.step
        if step is None and torch.is_grad_enabled():
            for tensor in tensors_in(args):
                if tensor.requires_grad and _torch.is_ordinary(tensor):
                    step = block.step_for(tensor)
                    break
        if step is None or op.wraps_memory:
            return op.call(*args, **kwargs)
        if step.coast is not None:
            return step.run_loosely(op, args, kwargs)
        return step.recorder.run(op, args, kwargs)

    @_torch.not_users_hook
    @_torch.never_compiled
    def pack(self, tensor: torch.Tensor) -> Packed:
        block = self.blocks.get(None) or self.current_block()
        if block is None:
            return Kept(tensor) if self._outer_hooks is None else Hooked(tensor, self._outer_hooks)
        step = block.step
        if step is not None and step.coast is None and is_apply(sys._getframe().f_back):
            step.recorder.note_saved_by_function(tensor)
        packed = block.pack(tensor)
        if type(packed) is Kept and type(tensor) is torch.Tensor and (tensor.is_conj() or tensor.is_neg()):
            return Flipped(tensor, block.pack)
        return packed

    def install(self) -> None:
        try:
            _torch.push_saved_tensor_hooks(self.pack, unpack)
        except RuntimeError as error:
            error.add_note(
                "RecomputeScheduler works through saved-tensor hooks, so it cannot be entered inside "
                "torch.func.grad, vjp, jacrev or hessian. Use torch.autograd.grad in their place."
            )
            raise
        # Beneath the user's modes, which replays leave out: what is recorded is what really ran.
        _torch.set_dispatch_modes([self, *_torch.dispatch_modes()])

    def remove(self) -> None:
        """Leave whatever another task has put on top. This can be repeated, after an interruption."""
        _torch.set_dispatch_modes([mode for mode in _torch.dispatch_modes() if mode is not self])
        above = []
        while (hooks := _torch.saved_tensor_hooks()) is not None:
            _torch.pop_saved_tensor_hooks()
            if hooks[0] == self.pack:
                break
            above.append(hooks)
        for hooks in reversed(above):
            _torch.push_saved_tensor_hooks(*hooks)


class _Local(threading.local):
    hooks: ThreadHooks | None = None


_local = _Local()


def _dispatches(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _current_task() -> object:
    loop = asyncio.events._get_running_loop()
    return None if loop is None else asyncio.current_task(loop)


def current_block() -> Block | None:
    hooks = _local.hooks
    return _torch.get_inherited(BLOCK_KEY) if hooks is None else hooks.current_block()


def open_block(block: Block) -> None:
    hooks = _local.hooks
    if hooks is None:
        hooks = _local.hooks = ThreadHooks()
        _backward_wrapper.acquire(hooks)
        hooks.install()
    hooks.blocks[_current_task()] = block


def close_block(block: Block) -> None:
    hooks = _local.hooks
    if hooks is not None:
        hooks.blocks = {owner: other for owner, other in hooks.blocks.items() if other is not block}
        if not hooks.blocks:
            hooks.remove()
            _backward_wrapper.release(hooks)
            _local.hooks = None
    # Ctrl-C at the end of a backward can leave it there, and the next block would pass for a nested one.
    if _torch.get_inherited(BLOCK_KEY) is block:
        _torch.set_inherited(BLOCK_KEY, None)


@contextlib.contextmanager
def inheriting(key: str, value: object) -> Iterator[None]:
    before = _torch.get_inherited(key)
    _torch.set_inherited(key, value)
    try:
        yield
    finally:
        _torch.set_inherited(key, before)


def before_backward() -> Block | None:
    block = current_block()
    step = block.step if block else None
    if step is not None and step.is_valid:
        step.runtime.activity += 1
        step.runtime.run(step.end_recording)
        step.tape.forget_unsaved()
    return block


@contextlib.contextmanager
def _around_backward() -> Iterator[None]:
    hooks = _local.hooks
    if hooks is None:
        yield
        return
    block = before_backward()
    modes = _torch.dispatch_modes()
    try:
        _torch.set_dispatch_modes([mode for mode in modes if mode is not hooks])
        with inheriting(BLOCK_KEY, block):
            yield
    finally:
        _torch.set_dispatch_modes(modes)


_backward_wrapper = _torch.BackwardWrapper(_around_backward)


def _leave_blocks_in_child() -> None:
    _backward_wrapper.reset_lock()
    if _local.hooks is not None:
        # The fork may have come from inside an op, so the hooks stay, and pass everything through.
        _local.hooks.blocks = {}
        _torch.set_inherited(BLOCK_KEY, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_blocks_in_child)
