"""A two-stage pipeline under a scheduler, against the same one with torch's checkpointing.

Each rank holds half of a Llama-shaped decoder. torch checkpoints each block, or whole stages.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from examples.benchmarks import on_ranks
from examples.benchmarks.cli import make_parser
from examples.benchmarks.methods import Method, Runner, Scheduled, torch_checkpoint
from examples.benchmarks.models import REFERENCE
from examples.benchmarks.workload import Workload
from recomputed import MemoryBudget, RecomputeScheduler
from recomputed._demo.decoder import TINY_DECODER, Block, DecoderSize
from recomputed.integrations.pipelining import attach

MICROBATCHES = 4
#: A large micro-batch is the reference workload's batch. There are few layers, as one thread is slow.
SIZES = {
    "large": replace(REFERENCE, layers=4, sequences=MICROBATCHES * REFERENCE.sequences),
    "small": replace(
        REFERENCE, layers=8, hidden=128, intermediate=352, heads=4, sequences=MICROBATCHES, length=256
    ),
}
TINY_SIZE = replace(TINY_DECODER, layers=4, sequences=MICROBATCHES)
SCHEDULES = {"1f1b": Schedule1F1B, "gpipe": ScheduleGPipe}

Unit = Literal["stage", "block"] | None


class Half(nn.Module):
    """The embedding and the first blocks, or the other blocks and the head."""

    def __init__(self, size: DecoderSize, is_first: bool) -> None:
        super().__init__()
        self.enter = nn.Embedding(size.vocabulary, size.hidden) if is_first else nn.Identity()
        self.blocks = nn.ModuleList(Block(size) for _ in range(size.layers // 2))
        head = nn.Sequential(nn.RMSNorm(size.hidden), nn.Linear(size.hidden, size.vocabulary, bias=False))
        self.leave = nn.Identity() if is_first else head
        head_width = size.hidden // size.heads
        rates = 10_000.0 ** -(torch.arange(0, head_width, 2) / head_width)
        angles = torch.outer(torch.arange(size.length), rates).repeat(1, 2)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, x: Tensor, checkpoint_blocks: bool = False) -> Tensor:
        x = self.enter(x)
        rotation = self.cos[: x.shape[1]], self.sin[: x.shape[1]]
        for block in self.blocks:
            x = torch_checkpoint(block, x, *rotation) if checkpoint_blocks else block(x, *rotation)
        output: Tensor = self.leave(x)
        return output


class Checkpointing(nn.Module):
    def __init__(self, half: nn.Module, unit: Unit) -> None:
        super().__init__()
        self.half_of_model, self.unit = half, unit

    def forward(self, x: Tensor) -> Tensor:
        half = self.half_of_model
        output: Tensor = torch_checkpoint(half, x) if self.unit == "stage" else half(x, self.unit == "block")
        return output


def build_half(size: DecoderSize) -> Workload:
    torch.manual_seed(0)
    tokens = torch.randint(size.vocabulary, (size.sequences, size.length))
    is_first = dist.get_rank() == 0
    half = Half(size, is_first)
    small_batch = tokens[:1, :8] if is_first else torch.randn(1, 8, size.hidden)
    return Workload(half, list(half.blocks), lambda batch: half(batch).sum(), tokens, small_batch)


def loss_of(logits: Tensor, tokens: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())


@dataclass(frozen=True)
class Pipelined(Method):
    schedule: str
    torch_unit: Unit = None
    #: The `activations` of each rank. Without any, there is no scheduler.
    budget_bytes: tuple[int, ...] = ()

    @property
    def settling_steps(self) -> int:  # type: ignore[override]
        return Scheduled.settling_steps if self.budget_bytes else 1

    def warm_up(self, workload: Workload) -> None:
        with Pipelined(self.schedule).start(replace(workload, batch=workload.batch[:, :8])) as runner:
            runner.step()

    @contextlib.contextmanager
    def start(self, workload: Workload) -> Iterator[Runner]:
        rank, tokens = dist.get_rank(), workload.batch
        stage = PipelineStage(Checkpointing(workload.model, self.torch_unit), rank, 2, workload.device)
        schedule = SCHEDULES[self.schedule](stage, MICROBATCHES, loss_fn=loss_of)

        def step() -> Tensor:
            losses: list[Tensor] = []
            if stage.is_first:
                schedule.step(tokens)
            else:
                schedule.step(target=tokens, losses=losses, return_outputs=False)
            dist.barrier()
            return torch.tensor([loss.item() for loss in losses]).sum()

        if not self.budget_bytes:
            yield Runner(step)
            return
        budget = MemoryBudget(activations=self.budget_bytes[rank])
        with contextlib.closing(RecomputeScheduler(budget)) as scheduler:
            attach(schedule, scheduler)
            yield Runner(step, scheduler.report)


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__, rounds=9)
    parser.add_argument("--schedule", choices=SCHEDULES, default="1f1b")
    parser.add_argument("--micro-batch", choices=SIZES, default="large")
    parser.add_argument(
        "--against", choices=["block", "stage"], default="block", help="what torch checkpoints"
    )
    args = parser.parse_args(argv)
    size, method = TINY_SIZE if args.tiny else SIZES[args.micro_batch], partial(Pipelined, args.schedule)
    are_identical = on_ranks.compare(
        f"{args.schedule}: {size} in {MICROBATCHES} micro-batches",
        partial(build_half, size),
        method(),
        (f"checkpoint, each {args.against}", method(args.against)),
        partial(method, None),
        args.rounds,
        [1 << 19] * 2 if args.tiny else None,
    )
    return 0 if are_identical else 1


if __name__ == "__main__":
    sys.exit(main())
