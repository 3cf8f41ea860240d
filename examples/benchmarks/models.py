"""The three workloads: the reference Llama, an encoder with dropout and a convolutional net."""

from __future__ import annotations

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples.benchmarks.workload import Workload
from recomputed._demo.decoder import TINY_DECODER, DecoderSize

LAYERS = 12
REFERENCE = DecoderSize(
    LAYERS, hidden=384, intermediate=1024, heads=6, vocabulary=2048, sequences=2, length=512
)


def build_llama(tiny: bool, layers: int = LAYERS) -> Workload:
    return build_llama_of(replace(TINY_DECODER if tiny else REFERENCE, layers=layers))


def build_llama_of(size: DecoderSize) -> Workload:
    # Imported here because it takes seconds, and the other workloads do without it.
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        hidden_size=size.hidden,
        intermediate_size=size.intermediate,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        vocab_size=size.vocabulary,
        use_cache=False,
    )
    model = LlamaForCausalLM(config)
    tokens = torch.randint(size.vocabulary, (size.sequences, size.length))

    def loss_of(batch: Tensor) -> Tensor:
        loss: Tensor = model(input_ids=batch, labels=batch).loss
        return loss

    return Workload(model, list(model.model.layers), loss_of, tokens, tokens[:1, :8])


def build_encoder(tiny: bool) -> Workload:
    width, heads, sequences, length = (32, 2, 2, 32) if tiny else (256, 4, 4, 128)
    vocabulary = 2 * width
    torch.manual_seed(0)
    layers = [
        nn.TransformerEncoderLayer(width, heads, 4 * width, dropout=0.1, activation="gelu", batch_first=True)
        for _ in range(LAYERS)
    ]
    model = nn.Sequential(nn.Embedding(vocabulary, width), *layers, nn.Linear(width, vocabulary))
    tokens = torch.randint(vocabulary, (sequences, length))

    def loss_of(batch: Tensor) -> Tensor:
        return F.cross_entropy(model(batch).flatten(0, 1), batch.flatten())

    return Workload(model, layers, loss_of, tokens, tokens[:1, :8])


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(channels, channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(channels),
            nn.ReLU(inplace=True),
            nn.Conv2d(channels, channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(channels),
        )

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.body(x)
        out += x
        return out.relu_()


def build_convnet(tiny: bool) -> Workload:
    channels, count, side = (8, 4, 16) if tiny else (32, 32, 32)
    classes = 10
    torch.manual_seed(0)
    blocks = [ResidualBlock(channels) for _ in range(LAYERS)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)]
    model = nn.Sequential(nn.Conv2d(3, channels, 3, padding=1), *blocks, *head)
    images = torch.randn(count, 3, side, side)

    def loss_of(batch: Tensor) -> Tensor:
        return F.cross_entropy(model(batch), torch.arange(len(batch)) % classes)

    return Workload(model, blocks, loss_of, images, images[:2, :, :8, :8])


WORKLOADS = {"llama": build_llama, "encoder": build_encoder, "convnet": build_convnet}
