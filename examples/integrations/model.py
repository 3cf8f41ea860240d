"""The small model and the data that most of these examples train on."""

import torch
from torch import Tensor, nn

WIDTH = 64


def make_model(layers: int = 4) -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, batch_first=True) for _ in range(layers))
    )


def make_batches(count: int = 3, seed: int = 0) -> list[Tensor]:
    """Each is both the input and the target."""
    return list(torch.randn(count, 8, 32, WIDTH, generator=torch.Generator().manual_seed(seed)))
