"""What the recorder needs to know about each op, worked out once from its schema."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from recomputed import _compat
from recomputed._record.calling import bumping_versions, heeding_lazy_bits, under_callers_autocast

# These return an alias, and their schemas do not say so.
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk"}
# These write their running statistics, and their schemas do not all say so. In training the results do not
# depend on those.
_BATCH_NORMS = {
    "native_batch_norm",
    "_native_batch_norm_legit",
    "cudnn_batch_norm",
    "miopen_batch_norm",
}
_UNDECLARED_WRITES = {
    *_BATCH_NORMS,
    "batch_norm_gather_stats",
    "batch_norm_gather_stats_with_counts",
    "batch_norm_update_stats",
}
_STORAGE_CHANGES = {"resize_", "resize_as_", "set_"}
# Of their first argument these read the shape, dtype and strides only.
_SHAPE_READERS = {
    *(f"{name}_like" for name in ("zeros", "ones", "full", "rand", "randn", "randint")),
    *(f"new_{name}" for name in ("zeros", "ones", "full")),
}
_OVERWRITERS = {
    *("bernoulli_", "normal_", "uniform_", "random_", "exponential_", "cauchy_", "log_normal_", "geometric_"),
    *("copy_", "fill_", "zero_"),
}
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
# The dropout state of cuDNN's recurrent nets is written as it is read, and lives outside any generator.
_HIDDEN_STATE = {"_cudnn_rnn", "miopen_rnn", "_cudnn_init_dropout_state"}
# On an accelerator these add up in an order that changes from run to run.
_ATOMIC = {
    *("index_add", "index_reduce", "index_put", "_index_put_impl", "_unsafe_index_put", "index_copy", "put"),
    *("scatter", "scatter_add", "scatter_reduce", "cumsum", "bincount", "histc", "median", "nanmedian"),
    *(
        "kthvalue",
        "max_unpool2d",
        "max_unpool3d",
        "nll_loss2d_forward",
        "cumprod",
        "logcumsumexp",
        "_logcumsumexp",
    ),
}
# With `cudnn.benchmark` each thread times their algorithms for itself, and replays run on autograd's thread.
_TUNED = {"convolution", "_convolution", "cudnn_convolution", "cudnn_convolution_transpose"}
# Frequent ops whose kernels take no lazy conjugate, and are spared the cost of allowing for one.
_COMMON_AND_PLAIN = {"mean", "sum", "_softmax", "native_layer_norm", "empty_like", "copy_", "bernoulli_"}
# Like pointwise ops and reductions, these call no library that keeps a workspace for each stream.
_LIGHT = {
    *("native_layer_norm", "_fused_rms_norm", "native_group_norm", "native_batch_norm", "_softmax"),
    *("_log_softmax", "native_dropout", "embedding", "index_select", "gather", "constant_pad_nd", "stack"),
    *("max_pool2d_with_indices", "avg_pool2d", "upsample_nearest2d", "upsample_bilinear2d", "mean", "sum"),
    *("arange", "full", "ones", "zeros", "scalar_tensor", *_SHAPE_READERS, *_OVERWRITERS),
}
# These have several results, some of them large, and set every byte of each.
_FILLED = {
    *("native_dropout", "native_group_norm", "sort", "topk", "max", "min", "cummax", "cummin"),
    *("max_pool2d_with_indices", "max_pool3d_with_indices", "adaptive_max_pool2d", "adaptive_max_pool3d"),
}
# Any kernel may call ops that autocast reaches. These are known to, and a replay has autocast off.
_AUTOCAST_INSIDE = {"_trilinear", "affine_grid_generator"}
# These stand in for an op that the program calls. If that has an autocast rule, autocast is off in here.
_CALLED_BY = {
    "_trilinear": torch.ops.aten.bilinear.default,
    "_safe_softmax": torch.ops.aten.scaled_dot_product_attention.default,
    "_cdist_forward": torch.ops.aten.cdist.default,
    "_euclidean_dist": torch.ops.aten.cdist.default,
}
# Attention is tagged as random with or without dropout, and BatchNorm writes only in training. On a CPU only
# an accumulating `index_put` adds up in a changing order, and among convolutions only a transposed one.
_SWITCHES = ("dropout_p", "training", "accumulate", "transposed")
_COLLECTIVE_NAMESPACES = {
    "c10d",
    "_c10d_functional",
    "_c10d_functional_autograd",
    "_dtensor",
    "fsdp",
    "symm_mem",
}
# Other libraries call NCCL from their own kernels, and only the name says so.
_COLLECTIVE_NAME = re.compile(r"all_?(reduce|gather)|reduce_?scatter|all_?to_?all|broadcast$|(send|recv)_?$")
_aten = torch.ops.aten
_SAME_FLOPS_AS = {
    _aten._scaled_dot_product_flash_attention_for_cpu: _aten._scaled_dot_product_flash_attention
}
_STATEFUL_TYPE = re.compile(r"__torch__|PyObject|Any")


@dataclasses.dataclass(slots=True, weakref_slot=True, eq=False, repr=False)
class Op:
    func: Any
    call: Callable[..., Any]
    #: Its name and its overload's, unless the dispatcher does not know it.
    names: tuple[str, str] | None = None
    positions: dict[str, int] = dataclasses.field(default_factory=dict)
    written: tuple[str, ...] = ()
    #: Touches no bytes.
    is_view: bool = False
    #: Changes a tensor's geometry in place, and with it the version.
    reshapes: bool = False
    #: Not one of torch's own, so its schema may not tell the whole truth.
    is_foreign: bool = True
    is_collective: bool = False
    is_replayable: bool = False
    is_random: bool = False
    is_atomic: bool = False
    is_tuned: bool = False
    #: Its results differ from run to run, whatever the random state.
    is_erratic: bool = False
    #: It is there for some effect other than on tensors.
    is_stateful: bool = False
    is_batch_norm: bool = False
    #: On CUDA it returns a seed and an offset, and fills them only if there is dropout.
    is_attention: bool = False
    #: Its kernel may call other ops, which autocast would reach.
    calls_ops: bool = False
    #: It writes its first argument, and nothing else.
    is_in_place: bool = False
    ignores_first_bytes: bool = False
    overwrites_first: bool = False
    fills_outputs: bool = False
    wraps_memory: bool = False
    #: It needs no workspace of cuBLAS or the like.
    is_light: bool = False
    #: The scalar argument that decides what it does, as far as the recorder is concerned.
    switch: str | None = None
    flops: Callable[..., int] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.func, _compat.OpOverload):
            self._read_schema(self.func)

    def _read_schema(self, func: Any) -> None:
        schema, tags = _compat.schema_of(func), func.tags
        name = schema.name.partition("::")[2]
        arguments = schema.arguments
        self.names = (schema.name, schema.overload_name) if _compat.is_dispatched(func) else None
        self.positions = {argument.name: i for i, argument in enumerate(arguments)}
        self.written = tuple(a.name for a in arguments if a.alias_info is not None and a.alias_info.is_write)
        self.is_collective = func.namespace in _COLLECTIVE_NAMESPACES
        self.is_random = torch.Tag.nondeterministic_seeded in tags
        self.is_erratic = name in _HIDDEN_STATE or torch.Tag.nondeterministic_bitwise in tags
        if func.namespace in ("prim", "profiler"):
            self.is_view = True
        elif func.namespace != "aten":
            self.call = under_callers_autocast(heeding_lazy_bits(self.call), func)
            self.is_collective |= bool(_COLLECTIVE_NAME.search(name))
            parts = (*arguments, *schema.returns)
            has_objects = any(_STATEFUL_TYPE.search(str(part.type)) for part in parts)
            self.is_stateful = has_objects or not (self.written or schema.returns)
            self.is_replayable = not (
                self.is_stateful or self.is_collective or any(p.alias_info for p in parts)
            )
        if func.namespace != "aten":
            return

        self.is_foreign = False
        if name.startswith("_foreach_") and self.written:
            self.call = bumping_versions(self.call, self.written_arguments)
        self.wraps_memory = name == "lift_fresh"
        self.reshapes = torch.Tag.inplace_view in tags and name not in _STORAGE_CHANGES
        aliases = func.is_view and torch.Tag.maybe_aliasing_or_mutating not in tags
        self.is_view = (aliases or name in _UNDECLARED_VIEWS) and not self.wraps_memory
        self.is_in_place = (
            self.written == (arguments[0].name,) and str(arguments[0].type) == "Tensor"
            if arguments
            else False
        )
        self.is_batch_norm = name in _BATCH_NORMS and "running_mean" in self.positions
        if name in _UNDECLARED_WRITES and "running_mean" in self.positions:
            self.written = ("running_mean", "running_var")
        self.is_replayable = (
            (self.is_in_place or self.is_batch_norm or not self.written)
            and name not in _UNINITIALISED | _STORAGE_CHANGES
            and name not in _AUTOCAST_INSIDE
        )
        self.is_atomic = name.removesuffix("_") in _ATOMIC
        self.is_tuned = name in _TUNED
        is_elementwise = torch.Tag.pointwise in tags or name in ("_to_copy", "cat")
        self.is_light = is_elementwise or name in _LIGHT
        self.ignores_first_bytes = name in _SHAPE_READERS
        self.overwrites_first = name in _OVERWRITERS
        formula = flop_registry.get(_SAME_FLOPS_AS.get(func.overloadpacket, func.overloadpacket))
        # Only the wrapped ones work on shapes.
        self.flops = inspect.unwrap(formula) if hasattr(formula, "__wrapped__") else None  # type: ignore[arg-type]
        self.switch = next((name for name in _SWITCHES if name in self.positions), None)
        if self.is_random and self.switch != "dropout_p":
            self.switch = None
        is_plain = bool(is_elementwise or self.flops or name in _COMMON_AND_PLAIN)
        self.is_attention = self.switch == "dropout_p"
        self.fills_outputs = (is_plain or name in _FILLED) and not self.is_attention
        if not (is_plain or self.is_view):
            self.call = heeding_lazy_bits(self.call)
        self.calls_ops = not (is_plain or self.is_view) or (
            torch.Tag.pointwise in tags and _compat.is_made_of_ops(func)
        )
        if self.calls_ops:
            self.call = under_callers_autocast(self.call, _CALLED_BY.get(name, func))

    def written_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return [self.argument(name, args, kwargs) for name in self.written]

    def argument(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], default: Any = None) -> Any:
        position = self.positions.get(name)
        return args[position] if position is not None and position < len(args) else kwargs.get(name, default)

    def count_flops(self, shapes: list[Any], out_shape: list[int]) -> int:
        """-1 if the formula, which covers the usual overloads and ranks, does not cover this call."""
        assert self.flops is not None
        try:
            return self.flops(*shapes, out_shape=out_shape)
        except (AssertionError, TypeError, ValueError):
            return -1

    def taking_generator(self) -> Op | None:
        """The op itself if it can be given a generator, or else its overload that can, as `rand` has one."""
        if "generator" in self.positions:
            return self
        packet, own = self.func.overloadpacket, _compat.schema_of(self.func).arguments
        for func in (getattr(packet, name) for name in packet.overloads() if self.is_random):
            arguments = _compat.schema_of(func).arguments
            others = [(a.name, a.type) for a in arguments if not (a.name == "generator" and a.kwarg_only)]
            if others == [(a.name, a.type) for a in own] and len(others) < len(arguments):
                return describe(func)
        return None

    @property
    def is_repeatable(self) -> bool:
        """Whether it can be tried again after it ran out of memory. Others may have got half way."""
        return not self.is_foreign and (self.is_in_place or not self.written)

    def __str__(self) -> str:
        return str(self.func)


# By identity, because hashing an op runs Python. An `Op` keeps its function alive.
_ops: dict[int, Op] = {}


def describe(func: Any) -> Op:
    return _ops.get(id(func)) or _ops.setdefault(id(func), Op(func, _compat.kernel_of(func)))


CLONE, CAST = describe(torch.ops.aten.clone.default), describe(torch.ops.aten._to_copy.default)
