"""Leaves torch's own checkpoints in a model. They replay as ever, and their inputs go to the disk."""

import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from examples.integrations.model import make_batches, make_model
from recomputed import MemoryBudget, RecomputeScheduler, Report


def main() -> Report:
    model = make_model(layers=8)
    scheduler = RecomputeScheduler(MemoryBudget(activations="256KiB", disk="64MiB"))
    for batch in make_batches():
        with scheduler:
            x = batch
            for block in model:
                x = checkpoint(block, x, use_reentrant=False)
            F.mse_loss(x, batch).backward()
    return scheduler.report()


if __name__ == "__main__":
    print(main())
