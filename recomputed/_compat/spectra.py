"""Keeps the library's dispatch modes from changing the bits of singular values and eigenvalues.

`svdvals`, `eigvalsh` and `eigvals` compute the vectors too if a gradient may be needed, by another
algorithm. With any dispatch mode on the stack they assume that one is (torch 2.11 to 2.16). The mode itself
sees only the inner op, which looks just like a call of `svd`. So each of the three gets a kernel above it, on
autograd's key. That also sees the calls from `matrix_norm`, `cond` and `matrix_rank`.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch

from recomputed import _compat

_aten = torch.ops.aten
_OPS = _aten.linalg_svdvals.default, _aten.linalg_eigvalsh.default, _aten.linalg_eigvals.default


@functools.cache
def install() -> torch.library.Library:
    """The kernels stay, as another thread may be inside one at any time. Alone, they do as torch's do."""
    library = torch.library.Library("aten", "IMPL")
    for op in _OPS:
        for key in ("AutogradCPU", "AutogradCUDA"):
            library.impl(op, functools.partial(_as_with_no_mode, op), key)
    return library


@_compat.never_compiled
def _as_with_no_mode(op: Any, matrix: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    needs_vectors = matrix.requires_grad and torch.is_grad_enabled()
    with contextlib.nullcontext() if needs_vectors else _compat.without_own_modes():
        return _compat.call_composite(op, matrix, *args, **kwargs)
