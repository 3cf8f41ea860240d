"""Small models of the kinds that people train, each with a loss for a batch of a given length."""

import torch
import torch.nn.functional as F
from torch import nn

from recomputed import checkpoint, never_recompute

WIDTH, VOCABULARY = 32, 48


class Decoder(nn.Module):
    def __init__(self, layers=4):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, 0.1, "gelu", batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, length):
        tokens = torch.randint(VOCABULARY, (4, length), device=self.head.weight.device)
        mask = nn.Transformer.generate_square_subsequent_mask(length, device=tokens.device)
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return F.cross_entropy(self.head(x).flatten(0, 1).float(), tokens.flatten())


class EncoderDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.body = nn.Transformer(WIDTH, 2, 2, 2, 4 * WIDTH, batch_first=True)

    def forward(self, length):
        source, target = torch.randint(VOCABULARY, (2, 4, length), device=self.embed.weight.device)
        return self.body(self.embed(source), self.embed(target)).float().sin().mean()


class ConvNet(nn.Module):
    def __init__(self, channels=8):
        super().__init__()
        self.stem = nn.Conv2d(3, channels, 3, padding=1)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(channels, channels, 3, padding=1),
                nn.BatchNorm2d(channels),
                nn.ReLU(inplace=True),
                nn.Conv2d(channels, channels, 3, padding=1),
                nn.BatchNorm2d(channels),
            )
            for _ in range(5)
        )

    def forward(self, length):
        x = self.stem(torch.randn(4, 3, length, 16, device=self.stem.weight.device))
        for block in self.blocks:
            y = block(x)
            y += x
            x = y.relu_()
        return F.max_pool2d(x, 2).float().square().mean()


class Experts(nn.Module):
    def __init__(self, count=4):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.router = nn.Linear(WIDTH, count)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.SiLU(), nn.Linear(2 * WIDTH, WIDTH))
            for _ in range(count)
        )

    def forward(self, x):
        normed = self.norm(x)
        weights, chosen = self.router(normed).softmax(-1).topk(2)
        mixed = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, ranks = torch.where(chosen == number)
            if len(rows):
                mixed.index_add_(0, rows, (expert(normed[rows]) * weights[rows, ranks, None]).to(x.dtype))
        return x + mixed


class MixtureOfExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.Sequential(*(Experts() for _ in range(5)))

    def forward(self, length):
        tokens = torch.randint(VOCABULARY, (4 * length,), device=self.embed.weight.device)
        return self.layers(self.embed(tokens)).square().mean()


class Stack(nn.Module):
    """Each layer saves two tensors of `rows` x `width` floats: a matmul's result, and a GELU's."""

    def __init__(self, layers=8, width=64):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(layers))
        )

    def forward(self, rows=128):
        weight = self.layers[0][0].weight
        return self.layers(torch.randn(rows, weight.shape[1], device=weight.device)).sum()


@never_recompute
class Opaque(torch.autograd.Function):
    """Only a region can replay it."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.cos())
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        (cosine,) = ctx.saved_tensors
        return gradient * cosine


class Blocks(nn.Module):
    """Residual blocks with dropout."""

    def __init__(self, count=5, *, regions=False):
        super().__init__()
        self.regions = regions
        self.ups = nn.ModuleList(nn.Linear(WIDTH, 2 * WIDTH) for _ in range(count))
        self.downs = nn.ModuleList(nn.Linear(2 * WIDTH, WIDTH) for _ in range(count))

    def block(self, number, x):
        y = self.ups[number](F.layer_norm(x, (WIDTH,)))
        y = Opaque.apply(y) if self.regions else F.silu(y)
        # The kernel of a GPU, which takes no generator.
        y = torch.native_dropout(y, 0.1, True)[0]
        return x + self.downs[number](y) * (y.repeat(1, 2)[:, :1])

    def forward(self, length):
        x = torch.randn(4 * length, WIDTH, device=self.ups[0].weight.device)
        for number in range(len(self.ups)):
            x = (
                checkpoint(self.block, number, x, use_reentrant=False)
                if self.regions
                else self.block(number, x)
            )
        return x.square().mean()


def train(length):
    return lambda model: model(length).backward()
