"""The package's one exception, and how to tell that a device has run out of memory."""

from __future__ import annotations

import re

import torch

# To word its `OutOfMemoryError`, torch's allocator asks NVML which processes use the card. Where NVML
# refuses, as on a MIG slice, torch 2.11 fails an assertion instead. That file asks NVML for nothing else.
_NVML_ASSERTION = re.compile(r'NVML_SUCCESS == .* INTERNAL ASSERT FAILED at "[^"]*CUDACachingAllocator\.cpp"')
# A convolution swallows the error for each algorithm whose workspace does not fit, and then says this.
# It says the same of shapes that cuDNN does not support.
_NO_CUDNN_ENGINE = re.compile("(GET|FIND) was unable to find an engine")


class OffloadError(RuntimeError):
    """Bytes could not be moved out or brought back."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether torch's allocator refused a block, so that freeing tensors and trying again may work.

    "CUDA error: out of memory" does not count: it may report an earlier kernel that never ran. Nor does an
    allocation that cuBLAS or cuDNN makes for itself, which no block in torch's cache can serve.
    """
    if isinstance(error, torch.OutOfMemoryError):
        return True
    if not isinstance(error, RuntimeError):
        return False
    if _NO_CUDNN_ENGINE.match(str(error)):
        return bool(torch.cuda.memory_stats().get("num_ooms"))
    return _NVML_ASSERTION.match(str(error)) is not None


class suppress_out_of_memory:
    """Like `contextlib.suppress`, for running out of memory and for the `others`."""

    def __init__(self, *others: type[BaseException]) -> None:
        self._others = others

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return error is not None and (isinstance(error, self._others) or is_out_of_memory(error))
