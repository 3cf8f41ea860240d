"""A Llama-shaped model of 1B parameters in bf16, 16k tokens a step, on one GPU. Nothing is downloaded.

Each method has a process of its own, so that none inherits another's cached or pinned memory, and one that
runs out of memory only loses its row. Memory is the whole peak, first step included. Times are taken with the
default kernels; gradients are compared in one more step, with deterministic ones. `--tiny` runs on a CPU too.
"""

from __future__ import annotations

import statistics
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from examples.benchmarks.cli import make_parser, print_table, sameness
from examples.benchmarks.measuring import PLAIN, attempt, required
from examples.benchmarks.peers import PartlyCheckpointed, SavedOnCpu
from recomputed import Report
from recomputed._demo.decoder import TINY_DECODER, DecoderSize, build_decoder
from recomputed._demo.devices import default_device, describe_hardware, deterministic_kernels, parse_device
from recomputed._demo.isolation import MALLOC_DEFAULT
from recomputed._demo.methods import Method, Plain, Scheduled
from recomputed._demo.peak import MiB, watch_peak
from recomputed._demo.workload import Build

SIZE = DecoderSize(18, hidden=2048, intermediate=5632, heads=16, vocabulary=32_000, sequences=8, length=2048)
SCHEDULERS = {"scheduler, side stream": True, "scheduler, no side stream": False}


@dataclass(frozen=True)
class Result:
    step_seconds: float
    allocated_bytes: int
    reserved_bytes: int
    pinned_bytes: int
    report: Report | None
    gradient_digest: str


def count_saved_bytes(build: Build) -> int:
    return build().saved_bytes()


def measure(build: Build, method: Method, rounds: int) -> Result:
    workload = build()
    workload.warm_up()
    with method.start(workload) as runner:
        with watch_peak(workload.device) as peak:
            seconds = [workload.timed(runner.step)[1] for _ in range(method.settling_steps + rounds)]
        report = runner.report()
        reserved_bytes, pinned_bytes = peak.highest_bytes, report.pinned_bytes if report else 0
        if workload.device.type == "cuda":
            reserved_bytes = torch.cuda.max_memory_reserved(workload.device)
            # The peers pin through torch's host allocator, and the scheduler may not.
            pinned_bytes = max(pinned_bytes, torch.cuda.host_memory_stats().get("allocated_bytes.peak", 0))
        with deterministic_kernels(workload.device):
            workload.timed(runner.step)
    return Result(
        step_seconds=statistics.median(seconds[-rounds:]),
        allocated_bytes=peak.highest_bytes,
        reserved_bytes=reserved_bytes,
        pinned_bytes=pinned_bytes,
        report=report,
        gradient_digest=workload.gradient_digest(),
    )


def lineup(layers: int, activation_bytes: int) -> dict[str, Method]:
    peers = [PartlyCheckpointed(full=layers * thirds // 3) for thirds in (3, 2, 1)]
    peers += [PartlyCheckpointed(selective=layers), PartlyCheckpointed(layers // 2, layers - layers // 2)]
    return {
        PLAIN: Plain(),
        **{str(peer): peer for peer in peers},
        "save_on_cpu": SavedOnCpu(),
        **{name: Scheduled({"activations": activation_bytes}, side) for name, side in SCHEDULERS.items()},
    }


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__, rounds=5)
    parser.add_argument("--device", type=parse_device, default=default_device(), help="cuda, cuda:N or cpu")
    args = parser.parse_args(argv)
    on_cpu = args.device.type == "cpu"
    if on_cpu and not args.tiny:
        parser.error("the full size needs a CUDA device. On a CPU, pass --tiny.")
    size = TINY_DECODER if args.tiny else SIZE
    build = partial(build_decoder, size, args.device, torch.float32 if on_cpu else torch.bfloat16)

    counted = attempt(
        "a forward, to count its saved bytes", partial(count_saved_bytes, build), MALLOC_DEFAULT
    )
    saved_bytes = required(counted, "the forward")
    outcomes = {
        name: attempt(name, partial(measure, build, method, args.rounds), MALLOC_DEFAULT)
        for name, method in lineup(size.layers, saved_bytes // 3).items()
    }
    results = {name: outcome for name, outcome in outcomes.items() if not isinstance(outcome, str)}
    # The first peer that fits stands in for a plain step that does not.
    baseline = next(iter(results), PLAIN)

    header = ["Method", "Step ms", f"Over {baseline}", "Allocated MiB", "Reserved MiB", "Pinned MiB"]
    rows = [
        [name, outcome] if isinstance(outcome, str) else _row(name, outcome, results[baseline])
        for name, outcome in outcomes.items()
    ]
    title = f"{size}; the scheduler may hold a third of {saved_bytes / MiB:.0f} MiB saved"
    print_table(title, [*header, "Link GB/s", "Gradients"], rows, describe_hardware(args.device))
    for name in SCHEDULERS:
        result = results.get(name)
        if result is None or result.report is None:
            print(f"- {name}: did not finish.")
        else:
            print(f"- {name}: {_best_peer(result, results)}. {_account(result.report)}")
    if args.tiny:
        print("- This size only shows that the command runs.")
    identical = len({result.gradient_digest for result in results.values()}) == 1
    return 0 if identical and SCHEDULERS.keys() <= results.keys() else 1


def _row(name: str, result: Result, baseline: Result) -> list[str]:
    sizes = (result.allocated_bytes, result.reserved_bytes, result.pinned_bytes)
    link = result.report.link_bytes_per_second if result.report else 0
    return [
        name,
        f"{result.step_seconds * 1000:.0f}",
        f"{result.step_seconds / baseline.step_seconds:.3f}",
        *(f"{nbytes / MiB:.0f}" for nbytes in sizes),
        f"{link / 1e9:.1f}" if link else "",
        sameness(result.gradient_digest == baseline.gradient_digest),
    ]


def _account(report: Report) -> str:
    return (
        f"Its last step recomputed {report.recomputed_bytes / MiB:.0f} MiB and offloaded "
        f"{report.offloaded_bytes / MiB:.0f} MiB, ran {report.replays_ahead} of "
        f"{report.replays_ahead + report.replays_on_demand} replays ahead, and waited "
        f"{report.stall_seconds * 1000:.0f} ms for transfers."
    )


def _best_peer(result: Result, results: Mapping[str, Result]) -> str:
    seconds = {
        name: peer.step_seconds
        for name, peer in results.items()
        if name not in SCHEDULERS and peer.reserved_bytes <= result.reserved_bytes
    }
    if not seconds:
        return "every peer reserves more"
    best = min(seconds, key=seconds.__getitem__)
    return f"the best peer that reserves no more is {best}, at {seconds[best] * 1000:.0f} ms"


if __name__ == "__main__":
    sys.exit(main())
