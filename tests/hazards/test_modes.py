"""The recorder is a dispatch mode, and torch runs kernels differently under any of those."""

import pytest
import torch
import torch.nn.functional as F

from tests.hazards.test_state import RoundsProducts
from tests.hazards.ways import N


@torch.library.custom_op("recomputed_tests::power", mutates_args=())
def power(z: torch.Tensor) -> torch.Tensor:
    return z.conj() * z + z.conj().imag


@torch.library.custom_op("recomputed_tests::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    return x @ x


@torch.library.custom_op("recomputed_tests::exact_square", mutates_args=())
def exact_square(x: torch.Tensor) -> torch.Tensor:
    return x @ x


for kind in ("cpu", "cuda"):
    exact_square.register_autocast(kind, torch.float32)


@pytest.mark.parametrize("function", [torch.linalg.pinv, lambda z: power(z.detach())], ids=["pinv", "custom"])
@pytest.mark.parametrize("grad", [True, False])
def test_a_kernel_that_takes_a_lazy_conjugate(way, function, grad):
    def layer(model, x):
        with torch.set_grad_enabled(grad):
            z = function(torch.complex(x[:3, :3], x[3:6, :3]))
        return x * (z.real + z.imag).sin().sum()

    way.check(layer)


def in_autocast(function):
    def layer(model, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return x * function(x).sin().float().mean()

    return layer


CALL_MATMULS = {
    "custom": lambda x: square(x.detach()),
    "custom, with a rule": lambda x: exact_square(x.detach()),
    "bilinear": lambda x: F.bilinear(x[:, :4], x[:, 4:8], x.view(-1, 4, 4)),
    "affine_grid": lambda x: F.affine_grid(x.detach()[None, :2, :3], (1, 1, N, N), align_corners=False),
    "cdist": lambda x: torch.cdist(x, x + 1),
}


@pytest.mark.parametrize("function", CALL_MATMULS.values(), ids=CALL_MATMULS)
def test_autocast_reaches_into_a_kernel_as_far_as_it_would(way, function):
    way.check(in_autocast(function))


def test_the_users_own_mode_still_keeps_autocast_out_of_a_kernel(way):
    way.check(in_autocast(CALL_MATMULS["custom"]), around=RoundsProducts)
