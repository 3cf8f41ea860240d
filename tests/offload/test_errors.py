import pytest
import torch

from offload.errors import OffloadError, is_out_of_memory, suppress_out_of_memory


def assertion(condition, file):
    return RuntimeError(
        f'{condition} INTERNAL ASSERT FAILED at "/pytorch/c10/cuda/{file}":1165, please report a bug.'
    )


NVML_REFUSAL = assertion("NVML_SUCCESS == r", "CUDACachingAllocator.cpp")


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB."),
        NVML_REFUSAL,
        assertion("NVML_SUCCESS == DriverAPI::get()->nvmlInit_v2_()", "CUDACachingAllocator.cpp"),
    ],
)
def test_a_refused_block_is_out_of_memory(error):
    assert is_out_of_memory(error)
    with suppress_out_of_memory():
        raise error


@pytest.mark.parametrize(
    "error",
    [
        assertion("NVML_SUCCESS == DriverAPI::get()->nvmlInit_v2_()", "PeerToPeerAccess.cpp"),
        assertion("!block->allocated", "CUDACachingAllocator.cpp"),
        torch.AcceleratorError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        OffloadError(f"could not reload: {NVML_REFUSAL}"),
        KeyboardInterrupt(),
    ],
)
def test_other_failures_get_through_unless_they_are_named(error):
    assert not is_out_of_memory(error)
    with pytest.raises(type(error)), suppress_out_of_memory():
        raise error
    with suppress_out_of_memory(type(error)):
        raise error
