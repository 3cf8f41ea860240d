"""Every private torch name that the library uses, each behind a name that says what it is for."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.utils._python_dispatch
import torch.utils._pytree
import torch.utils.checkpoint

_C: Any = torch._C
_Key = _C.DispatchKey
_F = TypeVar("_F", bound=Callable[..., Any])

OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket
HigherOrderOperator = torch._ops.HigherOrderOperator
tree_flatten = torch.utils._pytree.tree_flatten
tree_unflatten = torch.utils._pytree.tree_unflatten

# Tensors and storages

version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")


def base_or_self(tensor: torch.Tensor) -> torch.Tensor:
    base = tensor._base
    return tensor if base is None else base


def is_sole_owner(storage: torch.UntypedStorage) -> bool:
    """Whether no tensor refers to `storage`, so that dropping this object frees its memory."""
    return _C._storage_Use_Count(storage._cdata) == 1  # type: ignore[no-any-return]


address_of: Callable[[torch.UntypedStorage | torch.Generator], int] = operator.attrgetter("_cdata")


def count_tensors_on(storage: torch.UntypedStorage) -> int:
    return _C._storage_Use_Count(storage._cdata) - 1  # type: ignore[no-any-return]


#: `.data` as torch defines it, whatever `patches.around_data` has put in its place.
get_data: Callable[[torch.Tensor], torch.Tensor] = _C.TensorBase.data.__get__
set_data: Callable[[torch.Tensor, torch.Tensor], None] = _C.TensorBase.data.__set__


def _key_set(*keys: Any) -> Any:
    return functools.reduce(operator.or_, map(_C.DispatchKeySet, keys))


ODD_KEYS = _key_set(
    *(_Key.Conjugate, _Key.Negative, _Key.ZeroTensor, _Key.Python, _Key.Functionalize),
    *(_Key.FuncTorchBatched, _Key.FuncTorchGradWrapper),
    *filter(None, [_C._parse_dispatch_key("Named")]),  # Gone in torch 2.13.
)
_ordinary: dict[int, bool] = {}


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether storage, dtype, shape, strides and offset say all that there is to say about `tensor`."""
    kind = type(tensor)
    if kind is not torch.Tensor and kind is not torch.nn.Parameter:
        return False
    keys = _C._dispatch_keys(tensor)
    known = _ordinary.get(keys.raw_repr())
    if known is None:
        known = _ordinary[keys.raw_repr()] = (
            tensor.layout is torch.strided
            and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor.is_inference())
            and not keys.raw_repr() & ODD_KEYS.raw_repr()
        )
    return known


def has_plain_storage(tensor: torch.Tensor) -> bool:
    """Like `is_ordinary`, but a subclass that leaves dispatch alone counts too, such as a 4-bit weight."""
    if type(tensor) is torch.Tensor:
        return is_ordinary(tensor)
    with no_function_modes():
        is_odd = _C._dispatch_keys(tensor).raw_repr() & ODD_KEYS.raw_repr()
        return not (is_odd or tensor.is_nested or tensor.is_meta) and tensor.layout is torch.strided


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    with no_function_modes():
        return tensor.untyped_storage() if _C._has_storage(tensor) else None


def memory_of(subject: object) -> torch.UntypedStorage | None:
    """The storage that holds a tensor's elements, if it has such a one, or else the storage that is given."""
    if isinstance(subject, torch.Tensor):
        return storage_of(subject) if has_plain_storage(subject) else None
    return subject if isinstance(subject, torch.UntypedStorage) else None


# Ops


def schema_of(op: Any) -> Any:
    return op._schema


def is_dispatched(op: Any) -> bool:
    """Whether the dispatcher knows it. Others, such as `prim.device`, are TorchScript's."""
    return bool(_C._dispatch_has_kernel(op.name()))


def as_now_defined(op: Any) -> Any:
    """A mode goes on being given a custom op's old object after that op has been defined anew."""
    if type(op) is not OpOverload or op.namespace == "aten":
        return op
    packet = getattr(getattr(torch.ops, op.namespace), op._opname, None)
    return getattr(packet, op._overloadname, op)


def is_made_of_ops(op: Any) -> bool:
    """Whether one kernel serves all devices, which it can only do by calling other ops."""
    return bool(op.has_kernel_for_dispatch_key(_Key.CompositeExplicitAutograd))


def kernel_of(op: Any) -> Callable[..., Any]:
    """The op without the Python frame of `OpOverload.__call__`."""
    return op._op if type(op) is OpOverload else op  # type: ignore[no-any-return]


# Dispatch keys

_DEFAULT_KEYS = _key_set(_Key.BackendSelect, _Key.ADInplaceOrView)
_MODE_KEYS = _key_set(_Key.Python, _Key.PythonTLSSnapshot)
_AUTOCAST_KEYS = _key_set(
    *(key for name, key in _Key.__members__.items() if name.startswith("Autocast")),
    # The enum lacks these, and Dynamo recompiles when their state changes.
    *filter(None, map(_C._parse_dispatch_key, ("AutocastXLA", "AutocastMTIA", "AutocastMAIA"))),
)
_AUTOGRAD_KEYS = _key_set(_Key.AutogradFunctionality, _Key.AutogradOther, _Key.AutogradNestedTensor)

#: The keys that are on, and those that are off, where no dispatch mode, autocast or autograd is to see an op.
UNOBSERVED_KEYS = _DEFAULT_KEYS, _MODE_KEYS | _AUTOCAST_KEYS | _AUTOGRAD_KEYS
unobserved: Callable[[], contextlib.AbstractContextManager[None]] = functools.partial(
    _C._ForceDispatchKeyGuard, *UNOBSERVED_KEYS
)
no_function_modes: Callable[[], contextlib.AbstractContextManager[None]] = _C.DisableTorchFunction
#: Whether subclasses' `__torch_function__` is on. `backward` on a subclass turns it off for the whole pass.
subclass_functions_enabled: Callable[[], bool] = _C._is_torch_function_enabled
with_subclass_functions: Callable[[], contextlib.AbstractContextManager[None]] = _C._EnableTorchFunction


def observed() -> contextlib.AbstractContextManager[None]:
    """Undo `unobserved`, to call the user's code. Autocast starts off."""
    keys = _DEFAULT_KEYS | _MODE_KEYS if _C._len_torch_dispatch_stack() else _DEFAULT_KEYS
    return _C._ForceDispatchKeyGuard(keys, _AUTOCAST_KEYS)  # type: ignore[no-any-return]


def call_composite(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the C++ kernel that breaks `op` into other ops."""
    return op._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)


def detach_below_autograd(tensor: torch.Tensor) -> torch.Tensor:
    """Inside a dispatch mode, a plain `detach` gets a version counter of its own (torch 2.11 to 2.16)."""
    with _C._SetExcludeDispatchKeyGuard(_Key.ADInplaceOrView, False):
        return tensor.detach()


def resolve_lazy_bits() -> None:
    """Inside a dispatch mode, have ops heed the conjugate and negative bits until the mode's call ends."""
    _C._dispatch_tls_set_dispatch_key_excluded(_Key.Conjugate, False)
    _C._dispatch_tls_set_dispatch_key_excluded(_Key.Negative, False)


def callers_autocast(op: Any) -> list[str]:
    """Inside a dispatch mode, the device types whose autocast would otherwise be on in `op`'s kernel."""
    with _C._RestorePythonTLSSnapshot():
        kinds = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    # An op's own autocast rule turns it off for the kernel.
    return [
        kind for kind in kinds if not op.has_kernel_for_dispatch_key(getattr(_Key, f"Autocast{kind.upper()}"))
    ]


# Modes


def never_compiled(function: _F) -> _F:
    """Keep Dynamo out of `function` and of all that it calls.

    `torch.compiler.disable` would do, but it imports Dynamo, and wraps every call.
    """
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def not_compiled_itself(function: _F) -> _F:
    """Keep Dynamo out of `function`, and leave what it calls as that would be without it."""
    frames = _C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


#: Truthy where Dynamo would compile the next Python function to be called.
dynamo_callback: Callable[[], object] = _C._dynamo.eval_frame.get_eval_frame_callback
#: It returns the one before.
set_dynamo_callback: Callable[[Any], object] = _C._dynamo.eval_frame.set_eval_frame


class DispatchMode(torch.utils._python_dispatch.TorchDispatchMode):
    """A mode that leaves compiled code compiled. Mark `__torch_dispatch__` with `never_compiled`."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def dispatch_modes() -> list[Any]:
    """This thread's dispatch modes, outermost first."""
    return [_C._get_dispatch_stack_at(i) for i in range(_C._len_torch_dispatch_stack())]


def set_dispatch_modes(modes: Sequence[Any]) -> None:
    """Replace this thread's mode stack.

    Entering a mode also saves and restores flags of the whole process, which go wrong when threads or tasks
    leave in another order than they came (torch 2.11 to 2.16). This touches the thread's stack alone.
    """
    for _ in range(_C._len_torch_dispatch_stack()):
        _C._pop_torch_dispatch_stack(None)
    for mode in modes:
        _C._push_on_torch_dispatch_stack(mode)


@contextlib.contextmanager
def without_own_modes() -> Iterator[None]:
    modes = dispatch_modes()
    others = [mode for mode in modes if not isinstance(mode, DispatchMode)]
    if len(others) == len(modes):
        yield
        return
    try:
        set_dispatch_modes(others)
        yield
    finally:
        set_dispatch_modes(modes)


def function_modes() -> list[Any]:
    return [_C._get_function_stack_at(i) for i in range(_C._len_torch_function_stack())]


def set_function_modes(modes: Sequence[Any]) -> None:
    for _ in range(_C._len_torch_function_stack()):
        _C._pop_torch_function_stack()
    for mode in modes:
        _C._push_on_torch_function_stack(mode)


def is_selective_checkpoint_mode(mode: object) -> bool:
    return type(mode).__module__ == torch.utils.checkpoint.__name__


def is_tracing() -> bool:
    """Whether ops are being traced into a graph, by Dynamo or after it."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None or (
        _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None
    )


# Autograd

Hooks = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]

push_saved_tensor_hooks: Callable[..., None] = _C._autograd._push_saved_tensors_default_hooks
pop_saved_tensor_hooks: Callable[[], None] = _C._autograd._pop_saved_tensors_default_hooks
#: The id of the backward call that this thread works for, or -1.
backward_id: Callable[[], int] = _C._current_graph_task_id
backward_keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
#: Off inside the forward of a custom `autograd.Function`, and on under a plain `no_grad`.
forward_ad_enabled: Callable[[], bool] = _C._is_fwd_grad_enabled
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
profiler_enabled: Callable[[], bool] = _C._autograd._profiler_enabled
graph_exec_group: Callable[[], Any] = _C._get_graph_exec_group


def running_node() -> Any:
    return _freed_in_turn(_C._current_autograd_node())


def node_of(tensor: torch.Tensor) -> Any:
    return _freed_in_turn(tensor.grad_fn)


def next_nodes(node: Any) -> tuple[tuple[Any, int], ...]:
    return _freed_in_turn(node).next_functions  # type: ignore[no-any-return]


def node_number_of(tensor: torch.Tensor) -> int | None:
    node = node_of(tensor)
    return None if node is None else int(node._sequence_nr())


def _freed_in_turn(node: Any) -> Any:
    """Use it for each node that the library looks at, or a long graph overflows the stack when it is freed.

    torch frees a chain of nodes in a loop, but by recursion once Python has seen them (torch 2.13 on). Python
    bounds the depth to which it frees nested tuples. So the node's last references to the next ones go there.
    """
    if node is not None:
        node.metadata["recomputed.next"] = node.next_functions
    return node


def not_users_hook(pack: _F) -> _F:
    """torch 2.16's selective checkpoint refuses to run under a saved-tensor hook that lacks these marks."""
    pack.__dict__.update(_checkpoint_internal=True, _user_hooks=None)
    return pack


def owner_of(hooks: Hooks | None) -> object:
    """The object whose method the pack hook is, or `None`."""
    return hooks and getattr(hooks[0], "__self__", None)


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def saved_tensor_hooks() -> Hooks | None:
    return _C._autograd._top_saved_tensors_default_hooks(False)  # type: ignore[no-any-return]


def packed_by(context: Any) -> list[Any]:
    """What a custom Function's context holds for each of its saved tensors."""
    return [saved.data for saved in context._raw_saved_tensors]


def new_context(function: Any, needs_input_grad: tuple[bool, ...]) -> Any:
    """A `ctx` for a Function's `forward`, which belongs to no graph."""
    context = function._backward_cls()
    context.needs_input_grad = needs_input_grad
    return context


@contextlib.contextmanager
def like_function_forward() -> Iterator[None]:
    with torch.no_grad(), torch.autograd.forward_ad._set_fwd_grad_enabled(False):
        yield


def is_torchs_own(function: type) -> bool:
    """Not counting those that torch makes for a custom op or a compiled graph."""
    module = function.__module__
    return module.startswith("torch.") and not module.startswith(("torch._library.", "torch._functorch."))


def without_modes(function: type, argument: Any) -> Any:
    """A custom op's Function is told which dispatch keys were on, and a second call has no recorder's key."""
    if function.__module__ == "torch._library.autograd" and dataclasses.is_dataclass(argument):
        keys = argument.keyset.remove(_Key.Python)  # type: ignore[union-attr]
        return dataclasses.replace(argument, keyset=keys)  # type: ignore[type-var]
    return argument


def is_compiled_graph(function: type) -> bool:
    return function.__name__ == "CompiledFunction" and function.__module__.startswith("torch._functorch.")


def call_after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward succeeds. If it fails, `callback` is just dropped."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


class OwnHook(functools.partial[Any]):
    """A hook of this library's, which never uses a gradient's values."""


def may_be_updated_in_backward(parameter: torch.Tensor) -> bool:
    """Whether the program has code that hears of its gradient, as an optimizer inside backward does."""
    has_hook = any(type(hook) is not OwnHook for each in gradient_hooks(parameter) for hook in each.values())
    # torch's own helper hooks the parameter's node, and leaves only this attribute to show it.
    return has_hook or hasattr(parameter, "_in_backward_optimizers")


_builtin_nodes: set[type] = set()


def is_custom_node(node: Any) -> bool:
    kind = type(node)
    if kind in _builtin_nodes:
        return False
    if getattr(_C._functions, kind.__name__, None) is kind and kind.__name__ != "CppFunction":
        _builtin_nodes.add(kind)
    return isinstance(node, torch.autograd.function.BackwardCFunction) or "CppNode" in node.name()


def checkpoint_overrides() -> tuple[bool | None, bool | None]:
    """What `set_checkpoint_early_stop` and `set_checkpoint_debug_enabled` have set."""
    module = torch.utils.checkpoint
    return module._enable_checkpoint_early_stop, module._checkpoint_debug_enabled


def get_inherited(key: str) -> Any:
    """A thread-local value that autograd's own threads inherit from the caller of backward."""
    return _C._get_obj_in_tls(key)[0] if _C._is_key_in_tls(key) else None


def set_inherited(key: str, value: object) -> None:
    # A thread that ends with an object here takes the GIL in its destructor, and can deadlock. torch 2.11
    # has no way to remove one.
    if value is None and hasattr(_C, "_remove_obj_from_tls"):
        _C._remove_obj_from_tls(key)
        return
    # torch 2.11 releases a reference that it never took, and the process crashes. So it is given one, which
    # is taken back if it turns out to take its own.
    box = [value]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(box))
    references = sys.getrefcount(box)
    _C._stash_obj_in_tls(key, box)
    if sys.getrefcount(box) > references:
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(box))


# Modules

#: The code of the frame that a module call opens. Its only locals are the module and its arguments.
MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def is_compiled_function(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


class ModuleWrapper(functools.partial):  # type: ignore[type-arg]
    """What `patches.around_module_call` puts on a module."""


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_closing_hook(module: torch.nn.Module) -> bool:
    """Whether a forward hook has to run at the end of every call, or may undo what a pre-hook has done."""
    if module._forward_hooks_always_called or torch.nn.modules.module._global_forward_hooks_always_called:
        return True
    # FSDP2's pair allows for a replay that stops between them.
    return bool(module._forward_pre_hooks) and any(
        not getattr(hook, "__module__", "").startswith("torch.distributed.")
        for hook in module._forward_hooks.values()
    )


def is_compiled_module(module: torch.nn.Module) -> bool:
    frames, call = sys.modules.get("torch._dynamo.eval_frame"), module._compiled_call_impl
    while isinstance(call, ModuleWrapper):
        call = call.args[0]
    return (call is not None and is_compiled_function(call)) or (
        frames is not None and isinstance(module, frames.OptimizedModule)
    )


def may_gather_parameters() -> bool:
    states = sys.modules.get("torch.distributed._composable_state")
    return states is not None and bool(states._module_state_mapping)


def fsdp_base_class() -> type[object] | None:
    """What FSDP2 adds to the bases of each module that it shards, or `None` if it has not been imported."""
    return getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)


def fsdp_states() -> list[Any]:
    states, base = sys.modules.get("torch.distributed._composable_state"), fsdp_base_class()
    if states is None or base is None:
        return []
    return [
        state() for module, state in list(states._module_state_mapping.items()) if isinstance(module, base)
    ]


def fsdp_records() -> Iterator[Any]:
    """FSDP2's record of each parameter that it shards."""
    for state in filter(None, fsdp_states()):
        has_several = hasattr(state, "_fsdp_param_groups")
        for group in filter(None, state._fsdp_param_groups if has_several else [state._fsdp_param_group]):
            yield from group.fsdp_params


def gathered_parameters() -> Iterator[torch.Tensor]:
    """The parameters whose memory FSDP2 frees and fills again between uses."""
    return (record._unsharded_param for record in fsdp_records() if hasattr(record, "_unsharded_param"))


def gathered_by(group: Any) -> list[torch.Tensor]:
    return [record._unsharded_param for record in group.fsdp_params if hasattr(record, "_unsharded_param")]


def gathers_in_backward(group: Any) -> bool:
    return bool(group.unshard_in_backward)


def hooked_by_fsdp(output: object) -> list[torch.Tensor]:
    """The tensors in a module's result at which FSDP2 gathers its weights again."""
    state = sys.modules["torch.distributed.fsdp._fully_shard._fsdp_state"]
    if hasattr(state, "collect_grad_tensors"):  # Newer versions of torch also look into dataclasses.
        return list(state.collect_grad_tensors(output))
    return [leaf for leaf in tree_flatten(output)[0] if isinstance(leaf, torch.Tensor)]


def dtensor_class() -> Any:
    """`None` if it has not been imported."""
    return getattr(sys.modules.get("torch.distributed.tensor._api"), "DTensor", None)


def shard_of(tensor: Any) -> Any:
    """This rank's part of a DTensor. Anything else is returned as it is."""
    return tensor._local_tensor if type(tensor) is dtensor_class() else tensor


def is_distributed_type(kind: type) -> bool:
    """A DTensor, or what stands for the result of a collective that may still be running."""
    module = sys.modules.get("torch.distributed._functional_collectives")
    return kind is dtensor_class() or kind is getattr(module, "AsyncCollectiveTensor", None)


def unwrap_distributed(tensor: Any) -> tuple[torch.Tensor, Any]:
    """The ordinary tensor inside either of those two, once it is there, and what `as_dtensor` needs."""
    shard = shard_of(tensor)
    spec = None if shard is tensor else tensor._spec
    return shard.trigger_wait() if is_distributed_type(type(shard)) else shard, spec


def as_dtensor(shard: torch.Tensor, spec: Any) -> torch.Tensor:
    return dtensor_class()(shard, spec, requires_grad=False)  # type: ignore[no-any-return]


# Regions


def set_version(tensor: torch.Tensor, version: int) -> None:
    _C._autograd._unsafe_set_version_counter((tensor,), (version,))


def with_class(kind: type[torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    """Unlike the result of `as_subclass`, it is no view."""
    return torch.Tensor._make_subclass(kind, tensor)


def gradient_hooks(tensor: torch.Tensor) -> list[dict[Any, Any]]:
    return [hooks for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks) if hooks]


def backward_reaches_all_leaves() -> bool:
    """Whether this thread works for a `backward` that was given no `inputs`."""
    return backward_id() != -1 and bool(torch.autograd._is_checkpoint_valid())


def has_compiled_code() -> bool:
    """Whether Dynamo has looked at any function since it was last reset. If it cannot say, it may have."""
    frames = sys.modules.get("torch._dynamo.convert_frame")
    return frames is not None and bool(getattr(getattr(frames, "input_codes", None), "seen", True))


@functools.cache
def asks_policy_in_replay() -> bool:
    """torch 2.11 and 2.12 ask a selective policy in both runs. Later ones give the replay no policy."""
    _, replay = torch.utils.checkpoint.create_selective_checkpoint_contexts([])
    return getattr(replay, "policy_fn", None) is not None


# Managed state


def drop_post_accumulate_hooks(tensor: Any, is_dropped: Callable[[object], bool]) -> None:
    """If none is left, their dict goes too.

    A tensor that has one when it is swapped runs no such hook again, even a new one (torch 2.11 to 2.14).
    """
    with no_function_modes():
        if (hooks := tensor._post_accumulate_grad_hooks) is not None:
            for key in [key for key, hook in hooks.items() if is_dropped(hook)]:
                del hooks[key]
            if not hooks:
                tensor._post_accumulate_grad_hooks = None


def after_backend_select(keys: Any) -> Any:
    return keys & _C._dispatch_keyset_full_after(_Key.BackendSelect)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill a stretch of memory, each once."""
    return tensor.is_contiguous() or tensor.permute(tensor.dim_order()).is_contiguous()


def caches_casts() -> bool:
    """Inside autocast's own kernel autocast is off, and only its count of scopes tells."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0 and torch.is_autocast_cache_enabled()


def is_held_by_python_alone(tensor: Any) -> bool:
    return bool(tensor._use_count() == 1)


def is_only_a_gradient(tensor: Any) -> bool:
    """Whether only its parameter and Python refer to it, and no other tensor to its storage."""
    with no_function_modes():
        storage = tensor.untyped_storage()
        return bool(tensor._use_count() <= 2 and _C._storage_Use_Count(storage._cdata) <= 2)
