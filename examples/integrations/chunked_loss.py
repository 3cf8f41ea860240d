"""Lowers the floor of a language model. No budget can split its logits, but a chunked loss can."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples.integrations.model import WIDTH, make_model
from recomputed import MemoryBudget, RecomputeScheduler, Report

VOCABULARY, CHUNK_ROWS = 2048, 64

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


def whole_loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight), targets)


def looped_loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """For any torch. Each chunk's logits are still saved, but the scheduler can drop them one by one."""
    chunks = zip(hidden.split(CHUNK_ROWS), targets.split(CHUNK_ROWS), strict=True)
    sums = [F.cross_entropy(F.linear(rows, weight), wanted, reduction="sum") for rows, wanted in chunks]
    return torch.stack(sums).sum() / len(targets)


def fused_loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """Saves no logits at all. Without `options` it would not work in chunks."""
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=CHUNK_ROWS)
    return F.linear_cross_entropy(hidden, weight, targets, options=options)


def run(loss_of: Loss) -> tuple[float, Report]:
    body, embedding = make_model(layers=2), nn.Embedding(VOCABULARY, WIDTH)
    head = nn.Linear(WIDTH, VOCABULARY, bias=False)
    tokens = torch.randint(VOCABULARY, (8, 65))
    scheduler = RecomputeScheduler(MemoryBudget(activations="64MiB"))
    with scheduler:
        loss = loss_of(body(embedding(tokens[:, :-1])).flatten(0, 1), head.weight, tokens[:, 1:].flatten())
        loss.backward()
    return loss.item(), scheduler.report()


def main() -> dict[str, tuple[float, Report]]:
    losses = [whole_loss, looped_loss, *[fused_loss] * hasattr(nn, "LinearCrossEntropyOptions")]
    return {loss_of.__name__: run(loss_of) for loss_of in losses}


if __name__ == "__main__":
    for name, (loss, report) in main().items():
        print(f"{name}: loss {loss:.4f}, floor {report.floor_bytes / 2**20:.2f} MiB, {report.floor_cause}")
