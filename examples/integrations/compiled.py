"""Trains compiled blocks. What they save is rebuilt by calling their graphs again."""

import torch
import torch.nn.functional as F

from examples.integrations.model import make_batches, make_model
from recomputed import MemoryBudget, RecomputeScheduler, Report


def main(backend: str = "inductor") -> Report:
    model = make_model()
    for block in model:
        block.compile(backend=backend)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = RecomputeScheduler(MemoryBudget(activations="4MiB"))
    for batch in make_batches():
        with scheduler:
            x = batch.clone().requires_grad_()  # Like the inputs of later blocks, so that all share a graph.
            F.mse_loss(model(x), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return scheduler.report()


if __name__ == "__main__":
    print(main())
