"""A Llama-shaped language model in plain torch. It knows nothing of the scheduler."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class DecoderSize:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    vocabulary: int
    sequences: int
    length: int

    def __str__(self) -> str:
        return f"{self.layers} layers of width {self.hidden}, {self.sequences} x {self.length} tokens"


TINY_DECODER = DecoderSize(12, hidden=64, intermediate=160, heads=2, vocabulary=64, sequences=2, length=64)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin


class Block(nn.Module):
    def __init__(self, size: DecoderSize) -> None:
        super().__init__()
        self.heads = size.heads
        self.attention_norm = nn.RMSNorm(size.hidden, eps=1e-5)
        self.query = nn.Linear(size.hidden, size.hidden, bias=False)
        self.key = nn.Linear(size.hidden, size.hidden, bias=False)
        self.value = nn.Linear(size.hidden, size.hidden, bias=False)
        self.out = nn.Linear(size.hidden, size.hidden, bias=False)
        self.mlp_norm = nn.RMSNorm(size.hidden, eps=1e-5)
        self.gate = nn.Linear(size.hidden, size.intermediate, bias=False)
        self.up = nn.Linear(size.hidden, size.intermediate, bias=False)
        self.down = nn.Linear(size.intermediate, size.hidden, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self._attend(self.attention_norm(x), cos, sin)
        normed = self.mlp_norm(x)
        update: Tensor = self.down(F.silu(self.gate(normed)) * self.up(normed))
        return x + update

    def _attend(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        query, key, value = (
            project(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        query, key = _rotate(query, cos, sin), _rotate(key, cos, sin)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        update: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return update


class Decoder(nn.Module):
    """Maps tokens to the loss of predicting each next one."""

    def __init__(self, size: DecoderSize) -> None:
        super().__init__()
        self.head_width = size.hidden // size.heads
        self.embedding = nn.Embedding(size.vocabulary, size.hidden)
        self.blocks = nn.ModuleList(Block(size) for _ in range(size.layers))
        self.norm = nn.RMSNorm(size.hidden, eps=1e-5)
        self.head = nn.Linear(size.hidden, size.vocabulary, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens[:, :-1])
        rates = 10_000.0 ** -(torch.arange(0, self.head_width, 2, device=x.device) / self.head_width)
        angles = torch.outer(torch.arange(x.shape[1], device=x.device), rates).repeat(1, 2)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for block in self.blocks:
            x = block(x, cos, sin)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1).float(), tokens[:, 1:].flatten())


def build_with_batch(
    size: DecoderSize, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
) -> tuple[Decoder, Tensor]:
    """The decoder is to learn counting, which takes few enough steps to watch."""
    torch.manual_seed(0)
    with torch.device(device):
        model = Decoder(size).to(dtype)
        starts = torch.randint(size.vocabulary, (size.sequences, 1))
        return model, (starts + torch.arange(size.length + 1)) % size.vocabulary
