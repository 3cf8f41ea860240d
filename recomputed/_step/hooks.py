"""Puts the recorder and the saved-tensor hooks on a thread, and routes each call to the block it is for.

torch keeps both per thread. The tasks of an asyncio loop share one, and enter and leave in any order. So a
thread has one set of hooks, however many blocks are open on it, and each block belongs to one task.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from offload.errors import is_out_of_memory
from recomputed import _compat
from recomputed._compat import patches
from recomputed._memory.packed import (
    Flipped,
    Followed,
    Hooked,
    Packed,
    borrow,
    is_borrowed,
    unpack,
)
from recomputed._record.announcements import announced, announcing_saves, take_announcement
from recomputed._record.ops import OPS, Op, describe
from recomputed._record.recipe import tensors_in
from recomputed._step import exclusions
from recomputed._step.block import BLOCK_KEY, Block
from recomputed._step.cross_entropy import can_be_chunked, chunked_cross_entropy
from recomputed._step.functions import RunningFunction
from recomputed._step.identity import Constant, FunctionInput
from recomputed._step.native_run import NativeRun, intercept_known_ops
from recomputed._step.step import Phase, Step, keep

_NO_KWARGS: dict[str, Any] = {}


class ThreadHooks(_compat.DispatchMode):
    feeds_ledger = True

    def __init__(self) -> None:
        super().__init__()
        #: By the task that opened each, or `None` outside any loop.
        self.blocks: dict[object, Block] = {}
        self._outer_hooks = _compat.saved_tensor_hooks()
        self._attached: NativeRun | None = None
        self._is_redispatching = False

    def current_block(self) -> Block | None:
        blocks = self.blocks
        task = _current_task()
        return blocks.get(task) or blocks.get(None) or (None if task else _compat.get_inherited(BLOCK_KEY))

    @_compat.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        self, func: Any, types: tuple[type, ...], args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        op = OPS.get(id(func)) or describe(func)
        kwargs = kwargs or _NO_KWARGS
        if types and isinstance(func, _compat.OpOverload) and any(map(_dispatches, types)):
            # The subclass turns this into ops on ordinary tensors, and those come back here.
            # Fake tensors, with which DTensor works out shapes, leave that to a mode beneath this one.
            return func(*args, **kwargs) if _compat.is_tracing() else NotImplemented
        if op.is_view and _compat.forward_ad_enabled():
            return op.call(*args, **kwargs)
        block = self.blocks.get(None) or self.current_block()
        if block is None:
            return op.call(*args, **kwargs)
        if op.wraps_memory and _compat.forward_ad_enabled() and not args[0].untyped_storage().resizable():
            borrow(args[0].untyped_storage())
        step = block.step
        if step is None and torch.is_grad_enabled():
            for tensor in tensors_in(args):
                if tensor.requires_grad and _compat.is_ordinary(tensor):
                    step = block.step_for(tensor)
                    break
        if step is None or op.wraps_memory:
            return op.call(*args, **kwargs)
        # In a Function, a view may be the only sign that a kernel is about to get the tensor.
        if op.is_view and (not step.storages.place or torch.is_inference_mode_enabled()):
            return op.call(*args, **kwargs)
        if step.phase is Phase.NATIVE:
            if not self._is_redispatching and isinstance(func, _compat.OpOverload):
                return self._redispatch(step, op, args, kwargs)
            step.hand_over()
        return step.recorder.run(op, args, kwargs)

    def _redispatch(self, step: Step, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Send an op round again, for the native path: a step's first, or one of a block that a task owns."""
        assert step.native is not None
        modes, extension = _compat.dispatch_modes(), step.native.extension
        intercept_known_ops(extension)
        try:
            self._is_redispatching, self._attached = True, step.native
            extension.attach(self, step.native.run)
            _compat.set_dispatch_modes([*modes, self])
            return op.call(*args, **kwargs)
        finally:
            self._is_redispatching = False
            _compat.set_dispatch_modes(modes)
            if list(self.blocks) != [None]:
                self.detach()

    def detach(self) -> None:
        """Have every op come here first, which alone can tell whose it is."""
        if self._attached is not None:
            self._attached.extension.attach(None, None)
            self._attached = None

    @_compat.not_users_hook
    @_compat.never_compiled
    def pack(self, tensor: torch.Tensor) -> Packed:
        block = self.blocks.get(None) or self.current_block()
        if block is None:
            if self._outer_hooks is not None:
                return Hooked(tensor, self._outer_hooks)
            return Followed(tensor) if tensor.requires_grad else Constant(tensor, Followed(tensor))
        is_function_input = take_announcement(tensor) if announced.tensors else None
        native = self._attached
        packed: Any = native and not is_borrowed(tensor) and native.extension.pack(block.step, tensor)
        if packed is True:
            packed = keep(tensor)
        elif not packed:
            packed = block.pack(tensor)
            if (
                type(packed) is Followed
                and type(tensor) is torch.Tensor
                and (tensor.is_conj() or tensor.is_neg())
            ):
                packed = Flipped(tensor, block.pack)
        if not tensor.requires_grad:
            return Constant(tensor, packed)
        return FunctionInput(tensor, packed) if is_function_input else packed

    def install(self) -> None:
        try:
            _compat.push_saved_tensor_hooks(self.pack, unpack)
        except RuntimeError as error:
            error.add_note(
                "RecomputeScheduler works through saved-tensor hooks, so it cannot be entered inside "
                "torch.func.grad, vjp, jacrev or hessian. Use torch.autograd.grad in their place."
            )
            raise
        # Beneath the user's modes, which replays leave out: what is recorded is what really ran.
        _compat.set_dispatch_modes([self, *_compat.dispatch_modes()])

    @contextlib.contextmanager
    def paused(self, *, keeps_packing: bool) -> Iterator[None]:
        """For a backward. The engine copies the saved-tensor hooks for each node, with a dozen GIL takes."""
        modes, top = _compat.dispatch_modes(), _compat.saved_tensor_hooks()
        pops = not keeps_packing and self._outer_hooks is None and top is not None and top[0] == self.pack
        try:
            _compat.set_dispatch_modes([mode for mode in modes if mode is not self])
            if pops:
                _compat.pop_saved_tensor_hooks()
            yield
        finally:
            if pops and _compat.saved_tensor_hooks() is None:
                _compat.push_saved_tensor_hooks(self.pack, unpack)
            _compat.set_dispatch_modes(modes)

    def remove(self) -> None:
        """Leave whatever another task has put on top. This can be repeated, after an interruption."""
        _compat.set_dispatch_modes([mode for mode in _compat.dispatch_modes() if mode is not self])
        above = []
        while (hooks := _compat.saved_tensor_hooks()) is not None:
            _compat.pop_saved_tensor_hooks()
            if hooks[0] == self.pack:
                break
            above.append(hooks)
        for hooks in reversed(above):
            _compat.push_saved_tensor_hooks(*hooks)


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
    return _compat.get_inherited(BLOCK_KEY) if hooks is None else hooks.current_block()


def open_block(block: Block) -> None:
    hooks = _local.hooks
    if hooks is None:
        hooks = _local.hooks = ThreadHooks()
        for patch in _PATCHES:
            patch.acquire(hooks)
        hooks.install()
    hooks.detach()
    hooks.blocks[_current_task()] = block
    for module in exclusions.modules:
        block.until_end(
            patches.around_module_call(module, functools.partial(_around_excluded, type(module).__name__))
        )


def close_block(block: Block) -> None:
    hooks = _local.hooks
    if hooks is not None:
        hooks.detach()
        hooks.blocks = {owner: other for owner, other in hooks.blocks.items() if other is not block}
        if not hooks.blocks:
            hooks.remove()
            for patch in _PATCHES:
                patch.release(hooks)
            announced.tensors.clear()
            _local.hooks = None
    # Ctrl-C at the end of a backward can leave it there, and the next block would pass for a nested one.
    if _compat.get_inherited(BLOCK_KEY) is block:
        _compat.set_inherited(BLOCK_KEY, None)


@contextlib.contextmanager
def inheriting(key: str, value: object) -> Iterator[None]:
    before = _compat.get_inherited(key)
    _compat.set_inherited(key, value)
    try:
        yield
    finally:
        _compat.set_inherited(key, before)


def before_backward() -> Block | None:
    block = current_block()
    step = block.step if block else None
    if step is not None and step.is_valid:
        step.runtime.activity += 1
        step.end_forward()
    return block


def _around_backward(run_engine: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    hooks = _local.hooks
    if hooks is None:
        return run_engine(*args, **kwargs)
    block = before_backward()
    create_graph = args[3:4] != (False,)
    is_needed = create_graph or block is None or block.step is None or block.step.may_save_in_backward
    with hooks.paused(keeps_packing=is_needed), inheriting(BLOCK_KEY, block):
        try:
            return run_engine(*args, **kwargs)
        except RuntimeError as error:
            if block is not None and is_out_of_memory(error):
                block.note_out_of_memory()
            raise


@_compat.never_compiled
def recorded_block() -> Block | None:
    """The block that ops go to now. In backward, in a replay and inside a kernel there is none."""
    hooks = _local.hooks
    if hooks is None or hooks not in _compat.dispatch_modes() or _compat.is_tracing():
        return None
    return hooks.blocks.get(None) or hooks.current_block()


@_compat.not_compiled_itself
def _around_forward(
    function: type, forward: Callable[..., Any], is_recorded: bool, /, *args: Any, **kwargs: Any
) -> Any:
    block = recorded_block()
    if block is None:
        return forward(*args, **kwargs)
    running = RunningFunction(block, function, forward, args, kwargs)
    try:
        # After a graph break, Dynamo would compile this call, and not a second one.
        running.enter(is_recorded=is_recorded and not _compat.dynamo_callback())
        result = forward(*args, **kwargs)
        running.leave(result)
        return result
    finally:
        running.close()


@_compat.not_compiled_itself
def _around_excluded(name: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    block = recorded_block()
    if block is None:
        return call(*args, **kwargs)
    with contextlib.ExitStack() as undo:
        block.enter_excluded(name, (args, kwargs), undo)
        return call(*args, **kwargs)


@_compat.never_compiled
def _around_cross_entropy(whole: Callable[..., torch.Tensor], /, *args: Any, **kwargs: Any) -> torch.Tensor:
    block = None if torch.compiler.is_compiling() else recorded_block()
    step, hooks, top = block and block.step, _local.hooks, _compat.saved_tensor_hooks()
    # Inside a region or a checkpoint, a replay would have to make the same choice.
    if step and hooks and top and top[0] == hooks.pack and len(args) == 6 and torch.is_grad_enabled():
        logits, target, weight, reduction, ignore_index, label_smoothing = args
        if can_be_chunked(logits, target, weight, label_smoothing) and step.lacks_room_for_loss(logits):
            unrecorded = functools.partial(hooks.paused, keeps_packing=True)
            step.ledger.limit.outlook.overwritten_bytes = logits.nbytes
            with inheriting(BLOCK_KEY, block):  # So that its ops are tried again, as those of backward are.
                return chunked_cross_entropy(logits, target, weight, reduction, ignore_index, unrecorded)
    return whole(*args, **kwargs)


_PATCHES = (
    patches.around_backward(_around_backward),
    patches.around_forward(_around_forward),
    patches.around_cross_entropy(_around_cross_entropy),
    announcing_saves,
)


def _leave_blocks_in_child() -> None:
    if _local.hooks is not None:
        # The fork may have come from inside an op, so the hooks stay, and pass everything through.
        _local.hooks.blocks = {}
        _compat.set_inherited(BLOCK_KEY, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_blocks_in_child)
