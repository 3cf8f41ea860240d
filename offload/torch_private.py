"""The private torch names that this package needs, checked against torch 2.11 to 2.16."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

_NO_LABEL = contextlib.nullcontext()


def profiler_label(name: str) -> contextlib.AbstractContextManager[Any]:
    """A range in the profiler's trace, if one is being taken.

    The public `record_function` costs microseconds with the profiler off, and shows up in dispatch modes.
    """
    if not torch.autograd.profiler._is_profiler_enabled:
        return _NO_LABEL
    label: contextlib.AbstractContextManager[Any] = torch._C._profiler._RecordFunctionFast(name)
    return label


def hidden_from_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    """`UntypedStorage.copy_` runs tensor ops, which a mode that counts or records ops must not see."""
    guard: contextlib.AbstractContextManager[Any] = torch._C._DisableTorchDispatch()
    return guard


def current_cuda_stream_handle(index: int) -> int:
    """The address of the current stream. The public call is too slow to make at every op."""
    return torch._C._cuda_getCurrentRawStream(index)


def storage_at(address: int, device: torch.device, nbytes: int) -> torch.UntypedStorage:
    """It does not own the memory."""
    return torch._C._construct_storage_from_data_pointer(address, device, nbytes)  # type: ignore[return-value]
