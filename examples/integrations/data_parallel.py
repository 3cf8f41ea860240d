"""Trains with DDP and with FSDP2 on two processes, each under a budget of its own. No adapter is needed."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from examples.integrations.model import make_batches, make_model
from examples.integrations.ranks import run_on_ranks
from recomputed import MemoryBudget, RecomputeScheduler, Report


def train(model: nn.Module, budget: MemoryBudget) -> Report:
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = RecomputeScheduler(budget)
    for batch in make_batches(seed=dist.get_rank()):
        with scheduler:
            F.mse_loss(model(batch), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return scheduler.report()


def train_both() -> dict[str, Report]:
    activations = ["2MiB", "3MiB"][dist.get_rank()]
    sharded, mesh = make_model(), init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*sharded, sharded):
        fully_shard(module, mesh=mesh)
    return {
        "DDP": train(DistributedDataParallel(make_model()), MemoryBudget(activations=activations)),
        "FSDP2": train(sharded, MemoryBudget(activations=activations)),
    }


if __name__ == "__main__":
    for rank, reports in enumerate(run_on_ranks(train_both)):
        for engine, report in reports.items():
            print(f"{engine}, rank {rank}\n{report}\n")
