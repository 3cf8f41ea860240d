"""Trains a pipeline of two processes. The first stage replays while it waits for its gradients."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

from examples.integrations.model import make_batches, make_model
from examples.integrations.ranks import run_on_ranks
from recomputed import MemoryBudget, RecomputeScheduler, Report
from recomputed.integrations.pipelining import attach


def train() -> Report:
    rank = dist.get_rank()
    half = make_model(layers=4)[2 * rank : 2 * rank + 2]
    optimizer = torch.optim.AdamW(half.parameters())
    stage = PipelineStage(half, rank, 2, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, n_microbatches=4, loss_fn=F.mse_loss)
    scheduler = RecomputeScheduler(MemoryBudget(activations="1MiB"))
    attach(schedule, scheduler)
    for batch in make_batches():
        if stage.is_first:
            schedule.step(batch)
        else:
            schedule.step(target=batch)
        optimizer.step()
        optimizer.zero_grad()
    return scheduler.report()


if __name__ == "__main__":
    for rank, report in enumerate(run_on_ranks(train)):
        print(f"Stage {rank}\n{report}\n")
