"""Every private torch name that the library uses, each behind a name that says what it is for."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import operator
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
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
base_of: Callable[[torch.Tensor], torch.Tensor | None] = operator.attrgetter("_base")


def base_or_self(tensor: torch.Tensor) -> torch.Tensor:
    base = tensor._base
    return tensor if base is None else base


def is_sole_owner(storage: torch.UntypedStorage) -> bool:
    """Whether no tensor refers to `storage`, so that dropping this object frees its memory."""
    return _C._storage_Use_Count(storage._cdata) == 1  # type: ignore[no-any-return]


address_of: Callable[[torch.UntypedStorage], int] = operator.attrgetter("_cdata")


def sole_owners(addresses: Iterable[int]) -> Iterator[bool]:
    """`is_sole_owner` for many live storages, with no Python call for each."""
    return map(_IS_ONE, map(_C._storage_Use_Count, addresses))


_IS_ONE = (1).__eq__
_ODD_KEYS = (
    _Key.Conjugate,
    _Key.Negative,
    _Key.ZeroTensor,
    _Key.Python,
    _Key.Functionalize,
    _Key.FuncTorchBatched,
    _Key.FuncTorchGradWrapper,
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
            and not any(keys.has(key) for key in _ODD_KEYS)
            and "Named" not in repr(keys)
        )
    return known


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    return tensor.untyped_storage() if _C._has_storage(tensor) else None


# Ops


def schema_of(op: Any) -> Any:
    return op._schema


def kernel_of(op: Any) -> Callable[..., Any]:
    """The op without the Python frame of `OpOverload.__call__`."""
    return op._op if type(op) is OpOverload else op  # type: ignore[no-any-return]


# Dispatch keys


def _key_set(*keys: Any) -> Any:
    return functools.reduce(operator.or_, map(_C.DispatchKeySet, keys))


_DEFAULT_KEYS = _key_set(_Key.BackendSelect, _Key.ADInplaceOrView)
_MODE_KEYS = _key_set(_Key.Python, _Key.PythonTLSSnapshot)
_AUTOCAST_KEYS = _key_set(
    *(key for name, key in _Key.__members__.items() if name.startswith("Autocast")),
    # The enum lacks these, and Dynamo recompiles when their state changes.
    *filter(None, map(_C._parse_dispatch_key, ("AutocastXLA", "AutocastMTIA", "AutocastMAIA"))),
)
_AUTOGRAD_KEYS = _key_set(_Key.AutogradFunctionality, _Key.AutogradOther, _Key.AutogradNestedTensor)

#: A scope whose ops are seen by no dispatch mode, no autocast and no autograd.
unobserved: Callable[[], contextlib.AbstractContextManager[None]] = functools.partial(
    _C._ForceDispatchKeyGuard, _DEFAULT_KEYS, _MODE_KEYS | _AUTOCAST_KEYS | _AUTOGRAD_KEYS
)
no_function_modes: Callable[[], contextlib.AbstractContextManager[None]] = _C.DisableTorchFunction
#: Whether subclasses' `__torch_function__` is on. `backward` on a subclass turns it off for the whole pass.
subclass_functions_enabled: Callable[[], bool] = _C._is_torch_function_enabled
with_subclass_functions: Callable[[], contextlib.AbstractContextManager[None]] = _C._EnableTorchFunction


def observed() -> contextlib.AbstractContextManager[None]:
    """Undo `unobserved`, to call the user's code. Autocast starts off."""
    keys = _DEFAULT_KEYS | _MODE_KEYS if _C._len_torch_dispatch_stack() else _DEFAULT_KEYS
    return _C._ForceDispatchKeyGuard(keys, _AUTOCAST_KEYS)  # type: ignore[no-any-return]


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
running_node: Callable[[], Any] = _C._current_autograd_node
#: Off inside the forward of a custom `autograd.Function`, and on under a plain `no_grad`.
forward_ad_enabled: Callable[[], bool] = _C._is_fwd_grad_enabled
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
profiler_enabled: Callable[[], bool] = _C._autograd._profiler_enabled
graph_exec_group: Callable[[], Any] = _C._get_graph_exec_group


def not_users_hook(pack: _F) -> _F:
    """torch 2.16's selective checkpoint refuses to run under a saved-tensor hook that lacks these marks."""
    pack.__dict__.update(_checkpoint_internal=True, _user_hooks=None)
    return pack


def saved_tensor_hooks() -> Hooks | None:
    return _C._autograd._top_saved_tensors_default_hooks(False)  # type: ignore[no-any-return]


def call_after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward succeeds. If it fails, `callback` is just dropped."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def has_post_accumulate_hooks(parameter: torch.Tensor) -> bool:
    return bool(parameter._post_accumulate_grad_hooks)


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


class BackwardWrapper:
    """Puts a scope around every call into autograd's engine, for as long as it has users.

    The engine copies the caller's mode stack to every node, and with any dispatch mode on it some gradients
    change their bits (`prod`). torch 2.11 to 2.16 has no hook before that copy. A function mode would see
    `backward` coming, but it turns off the fast path of `nn.MultiheadAttention`, which changes bits as well.
    """

    def __init__(self, scope: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._scope = scope
        self._users: set[int] = set()
        self._lock = threading.RLock()
        self._inner: Any = None
        self._outer: Any = None

    def acquire(self, user: object) -> None:
        with self._lock:
            if self._outer is None:
                inner = self._inner = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

                @functools.wraps(inner)
                def run_backward(*args: Any, **kwargs: Any) -> Any:
                    with self._scope():
                        return inner(*args, **kwargs)

                self._outer = torch.autograd._engine_run_backward = run_backward  # type: ignore[attr-defined]
            self._users.add(id(user))

    def release(self, user: object) -> None:
        with self._lock:
            self._users.discard(id(user))
            # If someone has wrapped it in turn, ours stays beneath theirs, and does nothing outside a step.
            if not self._users and torch.autograd._engine_run_backward is self._outer:  # type: ignore[attr-defined]
                torch.autograd._engine_run_backward = self._inner  # type: ignore[attr-defined]
                self._inner = self._outer = None

    def reset_lock(self) -> None:
        self._lock = threading.RLock()


# Settings that decide which kernel runs, or how it rounds

Setting = tuple[Callable[[], Any], Callable[[Any], None]]


def _setting(getter: str, setter: str | None = None) -> list[Setting]:
    if not hasattr(_C, f"_get_{getter}"):
        return []
    write = getattr(_C, f"_set_{setter or getter}")
    return [(getattr(_C, f"_get_{getter}"), lambda v: write(*v) if isinstance(v, tuple) else write(v))]


def _precisions(backend: str) -> list[Setting]:
    return [
        (
            functools.partial(_C._get_fp32_precision_getter, backend, op),
            functools.partial(_C._set_fp32_precision_setter, backend, op),
        )
        for op in ("matmul", "conv", "rnn")
    ]


def _matmul_precision() -> str | None:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # The program uses the per-backend settings, which are then the ones that count.
        return None


def _set_matmul_precision(precision: str | None) -> None:
    torch.set_float32_matmul_precision(precision or "highest")


def _set_deterministic(on: bool) -> None:
    _C._set_deterministic_algorithms(on, warn_only=_C._get_deterministic_algorithms_warn_only())


GENERAL_SETTINGS: list[Setting] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_num_threads, torch.set_num_threads),
]
_KERNEL_SETTINGS: list[Setting] = [
    (_C._get_deterministic_algorithms, _set_deterministic),
    (_matmul_precision, _set_matmul_precision),
]
HOST_SETTINGS: list[Setting] = [
    *_KERNEL_SETTINGS,
    *_precisions("mkldnn"),
    *_setting("mkldnn_enabled"),
    *_setting("mkldnn_deterministic"),
    *_setting("nnpack_enabled"),
    *_setting("cpu_allow_fp16_reduced_precision_reduction"),
]
ACCELERATOR_SETTINGS: list[Setting] = [
    *_KERNEL_SETTINGS,
    *_precisions("cuda"),
    *_setting("cudnn_enabled"),
    *_setting("cudnn_benchmark"),
    *_setting("cudnn_deterministic"),
    *_setting("cublas_allow_bf16_reduced_precision_reduction"),
    *_setting("cublas_allow_fp16_reduced_precision_reduction"),
    *_setting("cublas_allow_fp16_accumulation"),
    *_setting("blas_preferred_backend"),
    *_setting("linalg_preferred_backend"),
    *_setting("sm_carveout_experimental"),
    *_setting("cudnn_depthwise_kernel"),
    *_setting("cublaslt_prefer_grouped_gemm"),
]
ATTENTION_SETTINGS: list[Setting] = [
    *_setting("flash_sdp_enabled", "sdp_use_flash"),
    *_setting("mem_efficient_sdp_enabled", "sdp_use_mem_efficient"),
    *_setting("math_sdp_enabled", "sdp_use_math"),
    *_setting("cudnn_sdp_enabled", "sdp_use_cudnn"),
    *_setting("overrideable_sdp_enabled", "sdp_use_overrideable"),
    *_setting("math_sdp_allow_fp16_bf16_reduction"),
    *_setting("sdp_priority_order"),
]

# Modules

#: The code of the frame that a module call opens. Its only locals are the module and its arguments.
MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def global_forward_pre_hooks() -> dict[int, Any]:
    """To add a hook under a fixed key: Dynamo guards on the keys, and the public call makes a new one."""
    return torch.nn.modules.module._global_forward_pre_hooks


def is_compiled_function(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


def is_compiled_module(module: torch.nn.Module) -> bool:
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return module._compiled_call_impl is not None or (
        frames is not None and isinstance(module, frames.OptimizedModule)
    )


def may_gather_parameters() -> bool:
    states = sys.modules.get("torch.distributed._composable_state")
    return states is not None and bool(states._module_state_mapping)


def gathered_parameters() -> Iterator[torch.Tensor]:
    """The parameters whose memory FSDP2 frees and fills again between uses."""
    states = sys.modules.get("torch.distributed._composable_state")
    for reference in list(states._module_state_mapping.values()) if states else ():
        state = reference()
        groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
        for group in filter(None, groups):
            for parameter in group.fsdp_params:
                if hasattr(parameter, "_unsharded_param"):
                    yield parameter._unsharded_param
