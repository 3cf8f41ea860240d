"""Training on one GPU in bf16, with AdamW. Nothing is downloaded, and each result is printed as it comes.

The models: 1B parameters with a vocabulary of 128k at 16k tokens, and LoRA on 7B parameters at 2k tokens.

Each method has a process of its own, so that none inherits another's cached or pinned memory, and one that
runs out of memory only loses its row. Memory is the whole peak, first step included. Times are taken with the
default kernels; gradients are compared in one more step, with deterministic ones. `--tiny` runs on a CPU too.
"""

from __future__ import annotations

import functools
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from examples.benchmarks.cli import make_parser, sameness
from examples.benchmarks.hardware import describe_hardware
from examples.benchmarks.isolation import MALLOC_DEFAULT
from examples.benchmarks.measuring import GPU_SETTLING_STEPS, PLAIN, attempt, required
from examples.benchmarks.methods import Method, Plain, Scheduled
from examples.benchmarks.peak import MiB, watch_peak
from examples.benchmarks.peers import PartlyCheckpointed, SavedOnCpu
from examples.benchmarks.workload import Build, Workload
from recomputed import Report
from recomputed._demo.decoder import TINY_DECODER, DecoderSize, build_with_batch
from recomputed._demo.devices import default_device, deterministic_kernels, parse_device

SIZES = {
    "full": DecoderSize(
        16, hidden=2048, intermediate=8192, heads=16, vocabulary=128_256, sequences=8, length=2048
    ),
    "lora": DecoderSize(
        32, hidden=4096, intermediate=11_008, heads=32, vocabulary=32_000, sequences=1, length=2048
    ),
}
_RANK = 16
_HEADER = [
    *("Method", "Step ms", "Over the first", "First step ms", "Allocated MiB", "Reserved MiB", "Pinned MiB"),
    *("Link GB/s", "Recomputed / offloaded MiB", "Gradients"),
]


@dataclass(frozen=True)
class Result:
    step_seconds: float
    first_seconds: float
    allocated_bytes: int
    reserved_bytes: int
    pinned_bytes: int
    report: Report | None
    gradient_digest: str


class Adapted(nn.Module):
    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        linear = functools.partial(nn.Linear, bias=False, device=base.weight.device, dtype=base.weight.dtype)
        self.base, self.down, self.up = (
            base,
            linear(base.in_features, _RANK),
            linear(_RANK, base.out_features),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + 2 * self.up(self.down(x))


def build(kind: str, size: DecoderSize, device: torch.device) -> Workload:
    model, tokens = build_with_batch(size, device, torch.float32 if device.type == "cpu" else torch.bfloat16)
    workload = Workload(model, list(model.blocks), model, tokens, tokens[:1, :9])
    if kind == "lora":
        workload.model.requires_grad_(False)
        for block in workload.layers:
            for name, child in list(block.named_children()):
                if isinstance(child, nn.Linear):
                    setattr(block, name, Adapted(child))
    return workload


def count_saved_bytes(build: Build) -> int:
    return build().saved_bytes()


def measure(build: Build, method: Method, rounds: int) -> Result:
    workload = build()
    workload.warm_up()
    on_gpu = workload.device.type == "cuda"
    # It does all of its work, and leaves the weights as they are, so that gradients can be compared.
    optimizer = torch.optim.AdamW(
        (p for p in workload.model.parameters() if p.requires_grad), lr=0, fused=True
    )
    settling_steps = GPU_SETTLING_STEPS if on_gpu and isinstance(method, Scheduled) else 1
    with method.start(workload) as runner:

        def step() -> Tensor:
            loss = runner.step()
            optimizer.step()
            return loss

        with watch_peak(workload.device) as peak:
            seconds = [workload.timed(step)[1] for _ in range(settling_steps + rounds)]
        report = runner.report()
        reserved_bytes, pinned_bytes = peak.highest_bytes, report.pinned_bytes if report else 0
        if on_gpu:
            reserved_bytes = torch.cuda.max_memory_reserved(workload.device)
            # The peers pin through torch's host allocator, and the scheduler may not.
            pinned_bytes = max(pinned_bytes, torch.cuda.host_memory_stats().get("allocated_bytes.peak", 0))
        with deterministic_kernels(workload.device):
            workload.timed(runner.step)
    return Result(
        step_seconds=statistics.median(seconds[-rounds:]),
        first_seconds=seconds[0],
        allocated_bytes=peak.highest_bytes,
        reserved_bytes=reserved_bytes,
        pinned_bytes=pinned_bytes,
        report=report,
        gradient_digest=workload.gradient_digest(),
    )


def lineup(
    kind: str, build: Build, layers: int, on_gpu: bool, results: Mapping[str, Result]
) -> Iterator[tuple[str, Method]]:
    """The most telling come first. `results` has those that have run so far."""
    checkpointed = PartlyCheckpointed(full=layers)
    yield PLAIN, Plain()
    yield str(checkpointed), checkpointed
    if (peer := results.get(str(checkpointed))) is not None:
        # On a CPU, peaks of this size are noise.
        spare_bytes = 0 if on_gpu else 256 * MiB
        yield "scheduler, total as checkpointing", Scheduled({"total": peer.reserved_bytes + spare_bytes})
    yield 'scheduler, total="90%"', Scheduled({"total": "90%"})
    if kind == "full":
        saved = attempt(
            "a forward, to count its saved bytes", partial(count_saved_bytes, build), MALLOC_DEFAULT
        )
        yield (
            "scheduler, activations a third",
            Scheduled({"activations": required(saved, "the forward") // 3}),
        )
        for other in (PartlyCheckpointed(full=layers // 2), PartlyCheckpointed(selective=layers)):
            yield str(other), other
        yield "save_on_cpu", SavedOnCpu()


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__, rounds=5)
    parser.add_argument("--device", type=parse_device, default=default_device(), help="cuda, cuda:N or cpu")
    parser.add_argument("--workload", action="append", choices=SIZES, help="can be repeated (default: all)")
    args = parser.parse_args(argv)
    if args.device.type == "cpu" and not args.tiny:
        parser.error("the full size needs a CUDA device. On a CPU, pass --tiny.")
    is_sound = True
    for kind in args.workload or SIZES:
        size = replace(TINY_DECODER, layers=4) if args.tiny else SIZES[kind]
        print(f"### {kind}: {size}\n\n{describe_hardware(args.device)}\n")
        _print_row(_HEADER)
        _print_row(["---"] * len(_HEADER))
        builder, results = partial(build, kind, size, args.device), {}
        for name, method in lineup(kind, builder, size.layers, args.device.type == "cuda", results):
            outcome = attempt(name, partial(measure, builder, method, args.rounds), MALLOC_DEFAULT)
            if isinstance(outcome, str):
                _print_row([name, outcome])
                is_sound &= not isinstance(method, Scheduled)
            else:
                results[name] = outcome
                # The first peer that fits stands in for a plain step that does not.
                _print_row(_row(name, outcome, next(iter(results.values()))))
        print(flush=True)
        is_sound &= len({result.gradient_digest for result in results.values()}) == 1
    return 0 if is_sound else 1


def _print_row(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _row(name: str, result: Result, baseline: Result) -> list[str]:
    sizes, report = (result.allocated_bytes, result.reserved_bytes, result.pinned_bytes), result.report
    account = ["", ""]
    if report is not None:
        evicted = f"{report.recomputed_bytes / MiB:.0f} / {report.offloaded_bytes / MiB:.0f}"
        account = [f"{report.link_bytes_per_second / 1e9:.1f}", evicted]
    return [
        name,
        f"{result.step_seconds * 1000:.0f}",
        f"{result.step_seconds / baseline.step_seconds:.3f}",
        f"{result.first_seconds * 1000:.0f}",
        *(f"{nbytes / MiB:.0f}" for nbytes in sizes),
        *account,
        sameness(result.gradient_digest == baseline.gradient_digest),
    ]


if __name__ == "__main__":
    sys.exit(main())
