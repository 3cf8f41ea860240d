"""What cuDNN does that the software GPU's kernels do not is acted out here."""

import pytest
import torch

from offload.errors import is_out_of_memory
from tests.support import assert_exact, recomputing


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_a_transposed_convolution_is_replayed_only_if_cudnn_has_to_repeat_itself(
    is_deterministic, monkeypatch
):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", is_deterministic)
    layer, x = torch.nn.ConvTranspose1d(4, 4, 1).cuda(), torch.randn(2, 4, 256, device="cuda")
    report = assert_exact(layer, lambda layer: layer(x).sin().sum().backward(), recomputing())
    assert bool(report.recomputed_bytes) == (is_deterministic or torch.are_deterministic_algorithms_enabled())


def test_having_no_engine_counts_as_out_of_memory_once_the_allocator_has_refused_a_block():
    error = RuntimeError("GET was unable to find an engine to execute this computation")
    torch.zeros(1, device="cuda")
    torch.cuda.reset_accumulated_memory_stats()
    assert not is_out_of_memory(error)
    with pytest.raises(RuntimeError):
        torch.empty(1 << 42, dtype=torch.uint8, device="cuda")
    assert is_out_of_memory(error)
