"""Settings that change what an op returns: read at the forward, put back for a replay."""

from __future__ import annotations

import contextlib
import functools
import operator
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.torch_version import TorchVersion

_C: Any = torch._C
# From its bits, because parsing or arithmetic would give 0 if denormals are flushed at import.
(_DENORMAL,) = struct.unpack("<d", (1).to_bytes(8, "little"))

Setting = tuple[Callable[[], Any], Callable[[Any], object]]


#: The private functions that this torch should have and lacks. The self-test refuses to go on without them.
MISSING: list[str] = []
#: The settings that have one private getter and one private setter, by the getter's name.
PRIVATE: dict[str, Setting] = {}


def _has(*names: str, since: str = "0") -> bool:
    """`since` is the first release with these names. A nightly that leads up to it may lack them."""
    absent = [f"torch._C.{name}" for name in names if not hasattr(_C, name)]
    if absent and TorchVersion(torch.__version__) >= since:
        MISSING.extend(absent)
    return not absent


def _setting(getter: str, setter: str | None = None, *, since: str = "0") -> list[Setting]:
    getter, setter = f"_get_{getter}", f"_set_{setter or getter}"
    if not _has(getter, setter, since=since):
        return []
    write = getattr(_C, setter)
    PRIVATE[getter] = getattr(_C, getter), lambda v: write(*v) if isinstance(v, tuple) else write(v)
    return [PRIVATE[getter]]


def _precisions(backend: str) -> list[Setting]:
    if not _has("_get_fp32_precision_getter", "_set_fp32_precision_setter"):
        return []
    return [
        (
            functools.partial(_C._get_fp32_precision_getter, backend, op),
            functools.partial(_C._set_fp32_precision_setter, backend, op),
        )
        for op in ("matmul", "conv", "rnn")
    ]


def _determinism() -> list[Setting]:
    getter = "_get_deterministic_algorithms"
    if not _has(getter, f"{getter}_warn_only", "_set_deterministic_algorithms"):
        return []
    PRIVATE[getter] = getattr(_C, getter), _set_deterministic
    return [PRIVATE[getter]]


def _matmul_precision() -> str | None:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # The program uses the per-backend settings, which are then the ones that count.
        return None


def _set_matmul_precision(precision: str | None) -> None:
    torch.set_float32_matmul_precision(precision or "highest")


def _set_deterministic(on: bool) -> None:
    _C._set_deterministic_algorithms(on, warn_only=_C._get_deterministic_algorithms_warn_only())


def flushes_denormals() -> bool:
    """torch has no getter. It is a flag of this thread's processor, so Python's floats obey it too."""
    return bool(_DENORMAL == 0)


GENERAL_SETTINGS: list[Setting] = [
    (flushes_denormals, torch.set_flush_denormal),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_num_threads, torch.set_num_threads),
]
_KERNEL_SETTINGS: list[Setting] = [
    *_determinism(),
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
    *_setting("cudnn_depthwise_kernel", since="2.13"),
    *_setting("cublaslt_prefer_grouped_gemm", since="2.14"),
    *_setting("native_aot_enabled", since="2.15"),
]
ATTENTION_SETTINGS: list[Setting] = [
    *_setting("flash_sdp_enabled", "sdp_use_flash"),
    *_setting("mem_efficient_sdp_enabled", "sdp_use_mem_efficient"),
    *_setting("math_sdp_enabled", "sdp_use_math"),
    *_setting("cudnn_sdp_enabled", "sdp_use_cudnn"),
    *_setting("overrideable_sdp_enabled", "sdp_use_overrideable"),
    *_setting("math_sdp_allow_fp16_bf16_reduction"),
]
#: On an H100, torch itself changes this, in the process's first call of attention.
ATTENTION_ORDER: list[Setting] = [*_setting("sdp_priority_order")]


class Settings:
    def __init__(self, settings: Sequence[Setting]) -> None:
        self._getters = [getter for getter, _ in settings]
        self._setters = [setter for _, setter in settings]
        self._last: list[Any] = []

    def read(self) -> list[Any]:
        """The result is shared among the recipes that saw the same values."""
        if (values := list(map(operator.call, self._getters))) != self._last:
            self._last = values
        return self._last

    @contextlib.contextmanager
    def applied(self, values: list[Any]) -> Iterator[None]:
        before = self.read()
        try:
            self._write(values)
            yield
        finally:
            self._write(before)

    def _write(self, values: list[Any]) -> None:
        # Each is read just before it is written, because one setter can change several.
        for getter, setter, value in zip(self._getters, self._setters, values, strict=True):
            if getter() != value:
                setter(value)
