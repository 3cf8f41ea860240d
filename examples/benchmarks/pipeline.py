"""A two-stage GPipe pipeline under a scheduler, against the same one with torch's checkpointing.

Two gloo processes with one thread each hold half of a Llama-shaped decoder. torch checkpoints whole stages,
or each block, and the budgets match its memory. A peak is the resident set above the idle rank, from the
first step on. A step's time runs from one barrier to the next.
"""

from __future__ import annotations

import contextlib
import io
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

from examples.benchmarks.cli import make_parser, print_table, progress, sameness
from examples.benchmarks.measuring import same_gradients
from examples.benchmarks.models import REFERENCE
from examples.integrations import ranks
from recomputed import MemoryBudget, RecomputeScheduler, Report
from recomputed._demo import isolation
from recomputed._demo.decoder import TINY_DECODER, Block, DecoderSize
from recomputed._demo.devices import describe_hardware
from recomputed._demo.methods import Method, Runner, Scheduled, torch_checkpoint
from recomputed._demo.peak import MiB
from recomputed._demo.timing import paired_ratio, time_methods
from recomputed._demo.trial import Trial, run_trial
from recomputed._demo.workload import Workload
from recomputed.integrations.pipelining import attach

T = TypeVar("T")

MICROBATCHES = 4
#: A micro-batch is the reference workload's batch. There are few layers, as one thread is slow.
SIZE = replace(REFERENCE, layers=4, sequences=MICROBATCHES * REFERENCE.sequences)
TINY_SIZE = replace(TINY_DECODER, layers=4, sequences=MICROBATCHES)
#: By what torch checkpoints: the `activations` of each rank without a disk, and with one.
BUDGETS_MIB = {"stage": ((54, 84), (50, 80)), "block": ((34, 64), (32, 60))}

CONTROL = "the same again (control)"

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
    torch_unit: Unit = None
    #: The `activations` of each rank. Without any, there is no scheduler.
    budget_bytes: tuple[int, ...] = ()
    disk: str | int = 0

    @property
    def settling_steps(self) -> int:  # type: ignore[override]
        return Scheduled.settling_steps if self.budget_bytes else 1

    def warm_up(self, workload: Workload) -> None:
        with Pipelined().start(replace(workload, batch=workload.batch[:, :8])) as runner:
            runner.step()

    @contextlib.contextmanager
    def start(self, workload: Workload) -> Iterator[Runner]:
        rank, tokens = dist.get_rank(), workload.batch
        stage = PipelineStage(Checkpointing(workload.model, self.torch_unit), rank, 2, workload.device)
        schedule = ScheduleGPipe(stage, MICROBATCHES, loss_fn=loss_of)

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
        budget = MemoryBudget(activations=self.budget_bytes[rank], disk=self.disk)
        with contextlib.closing(RecomputeScheduler(budget)) as scheduler:
            attach(schedule, scheduler)
            yield Runner(step, scheduler.report)


def make_scheduled(against: str, tiny: bool) -> dict[str, Pipelined]:
    unit = MiB // 128 if tiny else MiB
    methods = {}
    for (first, last), disk in zip(BUDGETS_MIB[against], (0, "1GiB"), strict=True):
        name = f"activations={first}MiB and {last}MiB" + f", disk={disk}" * bool(disk)
        methods[name] = Pipelined(None, (first * unit, last * unit), disk)
    return methods


def on_fresh_ranks(function: Callable[[], T], malloc: Mapping[str, str]) -> list[T]:
    with isolation._environment(malloc):
        return ranks.run_on_ranks(function)


def time_on_a_rank(size: DecoderSize, methods: Mapping[str, Method], rounds: int) -> dict[str, list[float]]:
    build = partial(build_half, size)
    with contextlib.redirect_stderr(io.StringIO()) if dist.get_rank() else contextlib.nullcontext():
        return time_methods({name: (build, method) for name, method in methods.items()}, rounds)


def by_rank(trials: Sequence[Trial], describe: Callable[[Report], str]) -> str:
    return " and ".join(describe(trial.report) for trial in trials if trial.report)


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__, rounds=9)
    parser.add_argument("--against", choices=BUDGETS_MIB, default="stage", help="what torch checkpoints")
    args = parser.parse_args(argv)
    size, rival = TINY_SIZE if args.tiny else SIZE, f"torch checkpoint, each {args.against}"
    lineup = {rival: Pipelined(args.against), **make_scheduled(args.against, args.tiny)}
    trials: dict[str, list[Trial]] = {}
    for name, method in lineup.items():
        progress(f"running {name}")
        trial = partial(run_trial, partial(build_half, size), method, max(method.settling_steps, 2))
        trials[name] = on_fresh_ranks(trial, isolation.MALLOC_FOR_MEMORY)
    timing = partial(time_on_a_rank, size, {**lineup, CONTROL: lineup[rival]}, args.rounds)
    seconds = on_fresh_ranks(timing, isolation.MALLOC_FOR_TIME)[0]

    def time_cells(name: str) -> list[str]:
        ratio = paired_ratio(seconds[name], seconds[rival])
        return [f"{statistics.median(seconds[name]) * 1000:.0f}", f"{ratio:.3f}"]

    rows, all_identical = [], True
    for name, own in trials.items():
        identical = all(same_gradients(*pair) for pair in zip(own, trials[rival], strict=True))
        all_identical &= identical
        rows.append(
            [
                name,
                *time_cells(name),
                " and ".join(f"{trial.peak.above_idle_bytes / MiB:.1f}" for trial in own),
                by_rank(own, lambda r: f"{r.recomputed_bytes / MiB:.0f} / {r.offloaded_bytes / MiB:.0f}"),
                by_rank(own, lambda r: f"{r.replays_ahead} / {r.replays_on_demand}"),
                sameness(identical),
            ]
        )
    rows.insert(1, [CONTROL, *time_cells(CONTROL)])
    header = [
        "Method",
        "ms",
        "Time",
        "Peak MiB by rank",
        "MiB recomputed / offloaded",
        "Replays ahead / on demand",
        "Gradients",
    ]
    hardware = describe_hardware(torch.device("cpu"))
    hardware = hardware.replace(f"{torch.get_num_threads()} threads", "2 ranks of 1 thread")
    print_table(
        f"GPipe: {size} in {MICROBATCHES} micro-batches, {args.rounds} rounds", header, rows, hardware
    )
    return 0 if all_identical else 1


if __name__ == "__main__":
    sys.exit(main())
