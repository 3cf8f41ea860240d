"""Puts the recorder and the saved-tensor hooks on a thread, and routes each call to the block it is for.

torch keeps both per thread. The tasks of an asyncio loop share one, and enter and leave in any order. So a
thread has one set of hooks, however many blocks are open on it, and a context variable says which is running.
A block's child tasks inherit that. So do the threads that they hand work to, which get hooks for that long.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from offload.devices import initialized_devices
from offload.errors import is_out_of_memory
from recomputed import _compat
from recomputed._compat import patches
from recomputed._memory.packed import Flipped, Followed, Hooked, Packed, borrow
from recomputed._native import build
from recomputed._record.announcements import announced, announcing_saves, take_announcement
from recomputed._record.ops import Op, describe
from recomputed._record.traits import tensors_in
from recomputed._step import exclusions, windows
from recomputed._step.block import Block
from recomputed._step.cross_entropy import can_be_chunked, chunked_cross_entropy
from recomputed._step.functions import RunningFunction
from recomputed._step.identity import Constant, FunctionInput
from recomputed._step.retrying import BLOCK_KEY
from recomputed._step.tasks import current_task, in_block


class ThreadHooks(_compat.DispatchMode):
    """The engine takes nearly all ops and saved tensors on their way here (`_native/engine/intercept.h`)."""

    feeds_ledger = True

    def __init__(self) -> None:
        super().__init__()
        self.blocks: list[Block] = []
        #: One that was opened outside any loop. It has all that runs on this thread.
        self.whole: Block | None = None
        self._outer_hooks = _compat.saved_tensor_hooks()
        self._extension = build.load()
        self._router = self._extension.Router(self, announced, in_block)
        self._resent: Op | None = None

    def set_blocks(self, blocks: list[Block], whole: Block | None) -> None:
        self.blocks, self.whole = blocks, whole if whole in blocks else None
        self._router.route(self.whole and self.whole.slot, [(block.token, block.slot) for block in blocks])

    def current_block(self) -> Block | None:
        if self.whole is not None:
            return self.whole
        token = in_block.get()
        for block in self.blocks:
            if block.token is token and block.is_open:
                return block
        return _compat.get_inherited(BLOCK_KEY)  # type: ignore[no-any-return]

    @_compat.never_compiled
    def current_slot(self) -> object:
        block = self.current_block()
        return block and block.slot

    @_compat.never_compiled
    def begin_step(self, tensor: torch.Tensor) -> None:
        block = self.current_block()
        if block is not None and _compat.is_ordinary(tensor):
            if tensor.requires_grad:
                block.step_for(tensor)
            # Beside a GPU, work on the host is likely to be no more than the making of a batch.
            elif not (tensor.is_cpu and initialized_devices()):
                block.guess_step(tensor.device)

    @_compat.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        self, func: Any, types: tuple[type, ...], args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        op, kwargs = describe(_compat.as_now_defined(func)), kwargs or {}
        if types and isinstance(func, _compat.OpOverload) and any(map(_dispatches, types)):
            # The subclass turns this into ops on ordinary tensors, and those come back here.
            # Fake tensors, with which DTensor works out shapes, leave that to a mode beneath this one.
            if _compat.is_tracing():
                return func(*args, **kwargs)
            if _compat.dtensor_class() in types and (block := self.current_block()) is not None:
                block.note_dtensors(tensors_in(args))
            return NotImplemented
        if op.names and not op.wraps_memory and op is not self._resent and self._extension.intercept(op):
            return self._resend(op, args, kwargs)
        block = self.current_block()
        if block is not None and op.wraps_memory:
            if _compat.forward_ad_enabled() and not args[0].untyped_storage().resizable():
                borrow(args[0].untyped_storage())
        elif block is not None and block.step is not None and not op.is_view:
            # The engine cannot follow it, as with a higher-order op. It may write any argument.
            block.step.native.disturb(tensors_in((*args, *kwargs.values())))
        return op.call(*args, **kwargs)

    def _resend(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An op comes here the first time that the process runs it in a block."""
        modes, before = _compat.dispatch_modes(), self._resent
        try:
            self._resent = op
            _compat.set_dispatch_modes([*modes, self])
            return op.call(*args, **kwargs)
        finally:
            self._resent = before
            _compat.set_dispatch_modes(modes)

    @_compat.never_compiled
    def pack_in_python(self, tensor: torch.Tensor) -> Packed:
        block = self.current_block()
        if block is None:
            if self._outer_hooks is not None:
                return Hooked(tensor, self._outer_hooks)
            return Followed(tensor) if tensor.requires_grad else Constant(tensor, Followed(tensor))
        is_function_input = take_announcement(tensor) if announced.tensors else None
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

    def owns(self, hooks: _compat.Hooks | None) -> bool:
        return _compat.owner_of(hooks) is self

    def _push_saved_tensor_hooks(self) -> None:
        pack = _compat.not_users_hook(functools.partial(self._extension.pack, self))
        # Like a bound method, so that a region can tell whose hooks it is under.
        vars(pack)["__self__"] = self
        _compat.push_saved_tensor_hooks(pack, self._extension.unpack)

    def install(self) -> None:
        try:
            self._push_saved_tensor_hooks()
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
        pops = not keeps_packing and self._outer_hooks is None and self.owns(top)
        try:
            _compat.set_dispatch_modes([mode for mode in modes if mode is not self])
            if pops:
                _compat.pop_saved_tensor_hooks()
            yield
        finally:
            if pops and _compat.saved_tensor_hooks() is None:
                self._push_saved_tensor_hooks()
            _compat.set_dispatch_modes(modes)

    def remove(self) -> None:
        """Leave whatever another task has put on top. This can be repeated, after an interruption."""
        _compat.set_dispatch_modes([mode for mode in _compat.dispatch_modes() if mode is not self])
        above = []
        while (hooks := _compat.saved_tensor_hooks()) is not None:
            _compat.pop_saved_tensor_hooks()
            if self.owns(hooks):
                break
            above.append(hooks)
        for hooks in reversed(above):
            _compat.push_saved_tensor_hooks(*hooks)


class _Local(threading.local):
    hooks: ThreadHooks | None = None


_local = _Local()


def _dispatches(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def current_block() -> Block | None:
    hooks = _local.hooks
    return _compat.get_inherited(BLOCK_KEY) if hooks is None else hooks.current_block()


def is_on_whole_thread(block: Block) -> bool:
    """Or on one of autograd's, for its backward."""
    return _local.hooks is None or _local.hooks.whole is block


def open_block(block: Block) -> None:
    _attach(block, is_whole=current_task() is None)
    in_block.set(block.token)
    for kind in asyncio.AbstractEventLoop.__subclasses__():  # asyncio's own, and such as uvloop's
        block.until_end(_loop_patch(kind))  # type: ignore[arg-type]
    for patch in _sharding_patches() if _compat.fsdp_base_class() else ():
        block.until_end(patch)
    for module in exclusions.modules:
        block.until_end(
            patches.around_module_call(module, functools.partial(_around_excluded, type(module).__name__))
        )


def close_block(block: Block) -> None:
    _detach(block)
    if in_block.get() is block.token:
        in_block.set(block.outer_token)
    # Ctrl-C at the end of a backward can leave it there, and the next block would pass for a nested one.
    if _compat.get_inherited(BLOCK_KEY) is block:
        _compat.set_inherited(BLOCK_KEY, None)


def _attach(block: Block, *, is_whole: bool) -> None:
    hooks = _local.hooks
    if hooks is None:
        hooks = _local.hooks = ThreadHooks()
        for patch in _PATCHES:
            patch.acquire(hooks)
        hooks.install()
    hooks.set_blocks([*hooks.blocks, block], block if is_whole else hooks.whole)


def _detach(block: Block) -> None:
    hooks = _local.hooks
    if hooks is not None:
        hooks.set_blocks([other for other in hooks.blocks if other is not block], hooks.whole)
        if not hooks.blocks:
            hooks.remove()
            for patch in _PATCHES:
                patch.release(hooks)
            announced.tensors.clear()
            _local.hooks = None


@_compat.never_compiled
def _around_handing_over(run: Callable[..., Any], loop: object, executor: Any, func: Any, *args: Any) -> Any:
    """`asyncio.to_thread` comes through here too."""
    is_to_thread = executor is None or isinstance(executor, concurrent.futures.ThreadPoolExecutor)
    block = recorded_block() if is_to_thread else None
    # Code that has the turn could be waiting for this work.
    if block is None or block.turn._is_owned():  # type: ignore[attr-defined]
        return run(loop, executor, func, *args)
    block.slot.take_turns_by(block.turn)
    return run(loop, executor, _run_in_block, block, func, *args)


@functools.cache
def _loop_patch(kind: type) -> patches.Patch:
    return patches.around_function(kind, "run_in_executor", _around_handing_over)


def _run_in_block(block: Block, work: Callable[..., Any], /, *args: Any) -> Any:
    outer = in_block.set(block.token)
    try:
        block.threads.add(threading.get_ident())
        _attach(block, is_whole=False)
        return work(*args)
    finally:
        _detach(block)
        block.threads.discard(threading.get_ident())
        in_block.reset(outer)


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
        step.engine.activity += 1
        step.native.before_backward()
    return block


@contextlib.contextmanager
def in_backward(block: Block | None, roots: Iterable[object]) -> Iterator[None]:
    """On the thread that calls autograd's engine."""
    step = block and block.step
    with inheriting(BLOCK_KEY, block), step.runtime.in_backward(roots) if step else contextlib.nullcontext():
        try:
            yield
        except RuntimeError as error:
            if block is not None and is_out_of_memory(error):
                block.note_out_of_memory()
            raise


def _around_backward(run_engine: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    hooks = _local.hooks
    if hooks is None:
        return run_engine(*args, **kwargs)
    block = before_backward()
    create_graph = args[3:4] != (False,)
    is_needed = create_graph or block is None or block.step is None or block.step.may_save_in_backward
    # This thread holds the engine's lock during a replay, so autograd's threads must not ask it for room.
    if block is not None and block.step is not None and block.step.engine.is_working:
        block = None
    step = None if block is None else block.step
    with hooks.paused(keeps_packing=is_needed), in_backward(block, args[0]):
        result = run_engine(*args, **kwargs)
    if step is not None and _compat.backward_id() == -1:
        step.runtime.service.resume()
    return result


@_compat.never_compiled
def recorded_block() -> Block | None:
    """The block that ops go to now. In backward, in a replay and inside a kernel there is none."""
    hooks = _local.hooks
    if hooks is None or hooks not in _compat.dispatch_modes() or _compat.is_tracing():
        return None
    return hooks.current_block()


@_compat.not_compiled_itself
def _around_forward(
    function: type, forward: Callable[..., Any], is_recorded: bool, /, *args: Any, **kwargs: Any
) -> Any:
    block = recorded_block()
    if block is None:
        return forward(*args, **kwargs)
    running = RunningFunction(block, function, forward, args, kwargs)
    with block.turn:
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
    with block.turn, contextlib.ExitStack() as undo:
        block.enter_excluded(name, (args, kwargs), undo)
        return call(*args, **kwargs)


@_compat.never_compiled
def _around_cross_entropy(whole: Callable[..., torch.Tensor], /, *args: Any, **kwargs: Any) -> torch.Tensor:
    block = None if torch.compiler.is_compiling() else recorded_block()
    step, hooks, top = block and block.step, _local.hooks, _compat.saved_tensor_hooks()
    # Inside a region or a checkpoint, a replay would have to make the same choice.
    if step and hooks and hooks.owns(top) and len(args) == 6 and torch.is_grad_enabled():
        logits, target, weight, reduction, ignore_index, label_smoothing = args
        if can_be_chunked(logits, target, weight, label_smoothing) and step.lacks_room_for_loss(logits):
            unrecorded = functools.partial(hooks.paused, keeps_packing=True)
            step.runtime.limit.outlook.overwritten_bytes = logits.nbytes
            with inheriting(BLOCK_KEY, block):  # So that its ops are tried again, as those of backward are.
                return chunked_cross_entropy(logits, target, weight, reduction, ignore_index, unrecorded)
    return whole(*args, **kwargs)


@_compat.never_compiled
def _around_sharding(around: Callable[..., Any], call: Callable[..., Any], /, *args: Any) -> Any:
    block, hooks = recorded_block(), _local.hooks
    if block is None or hooks is None:
        return call(*args)
    with block.turn, hooks.paused(keeps_packing=True):
        return around(block, call, *args)


@functools.cache
def _sharding_patches() -> list[patches.Patch]:
    arounds = windows.around_gathering, windows.around_freeing
    return patches.around_sharded_forward(*(functools.partial(_around_sharding, each) for each in arounds))


_PATCHES = (
    patches.around_backward(_around_backward),
    patches.around_forward(_around_forward),
    patches.around_cross_entropy(_around_cross_entropy),
    announcing_saves,
)


def _leave_blocks_in_child() -> None:
    if _local.hooks is not None:
        # The fork may have come from inside an op, so the hooks stay, and pass everything through.
        _local.hooks.set_blocks([], None)
        _compat.set_inherited(BLOCK_KEY, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_blocks_in_child)
