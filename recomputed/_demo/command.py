"""Train one small transformer three ways, and compare peak memory, step time and gradients.

The ways are plain autograd, torch's checkpointing of every layer, and RecomputeScheduler. Nothing is
downloaded. The exit status is 1 if any gradient differs from plain autograd's.
"""

from __future__ import annotations

import argparse
import statistics
import sys
from collections.abc import Mapping, Sequence
from functools import partial

import recomputed
from recomputed._demo import isolation
from recomputed._demo.decoder import TINY_DECODER, DecoderSize, build_decoder
from recomputed._demo.devices import default_device, describe_hardware, parse_device
from recomputed._demo.methods import Checkpointed, Method, Plain, Scheduled
from recomputed._demo.peak import MiB
from recomputed._demo.table import markdown_table
from recomputed._demo.timing import paired_ratio, time_methods
from recomputed._demo.trial import Trial, run_trial
from recomputed._demo.workload import Build
from recomputed._native.build import BuildError

_CPU_SIZE = DecoderSize(8, hidden=256, intermediate=704, heads=4, vocabulary=256, sequences=2, length=384)
# A GPU would spend a step of the size above waiting for Python.
_GPU_SIZE = DecoderSize(12, hidden=768, intermediate=2048, heads=12, vocabulary=256, sequences=4, length=1024)
_LEARNING_RATE = 0.5
_STEPS = 4
_ROUNDS = 5


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    on_cpu = args.device.type == "cpu"
    size = TINY_DECODER if args.tiny else _CPU_SIZE if on_cpu else _GPU_SIZE
    build = partial(build_decoder, size, args.device)

    budget = {"activations": args.activations or _about_one_layer(size)}
    if on_cpu:
        budget["disk"] = "1GiB"
    if args.disk_dir is not None:
        budget["disk_dir"] = args.disk_dir
    try:
        recomputed.MemoryBudget(**budget)
    except ValueError as error:
        parser.error(str(error))

    scheduled = Scheduled(budget)
    print(f"A transformer with {size}, on {describe_hardware(args.device)}.")
    print(f"The scheduler's budget: {scheduled}.\n")
    try:
        return compare(build, {"plain": Plain(), "checkpointed": Checkpointed(), "scheduled": scheduled})
    except (recomputed.BudgetError, BuildError) as error:
        print(f"\n{type(error).__name__}: {error}", file=sys.stderr)
        return 2


def compare(build: Build, methods: Mapping[str, Method]) -> int:
    """Print how the methods compare with the first of them, and return the exit status."""
    trials: dict[str, Trial] = {}
    for name, method in methods.items():
        print(f"{name:<12} loss", end="", flush=True)
        train = partial(run_trial, build, method, _STEPS, _LEARNING_RATE)
        trials[name] = isolation.in_fresh_process(train, isolation.MALLOC_FOR_MEMORY)
        print(flush=True)
    entries = {name: (build, method) for name, method in methods.items()}
    seconds = isolation.in_fresh_process(partial(time_methods, entries, _ROUNDS), isolation.MALLOC_FOR_TIME)

    baseline = next(iter(methods))
    expected = trials[baseline].gradient_digests
    different = [name for name, trial in trials.items() if trial.gradient_digests != expected]
    rows = [
        [
            name,
            f"{trial.peak.above_idle_bytes / MiB:.0f}",
            f"{statistics.median(seconds[name]) * 1000:.0f}",
            f"{paired_ratio(seconds[name], seconds[baseline]):.2f}",
            "" if name == baseline else "DIFFERENT" if name in different else "identical",
        ]
        for name, trial in trials.items()
    ]
    for trial in trials.values():
        if trial.report is not None:
            print(f"\nThe scheduler's last step:\n{trial.report}")
    print("\n" + markdown_table(["Method", "Peak MiB", "Step ms", f"Time / {baseline}", "Gradients"], rows))
    print(f"\nPeak: above the idle model, first step included, from {trials[baseline].peak.source}.")
    print(f"Time: median of {_ROUNDS} interleaved rounds, so expect a few percent of noise.")
    if different:
        print(f"Gradients differ from {baseline} in: {', '.join(different)}.", file=sys.stderr)
        return 1
    print(f"Gradients: identical bit for bit in all {_STEPS} steps.")
    return 0


def _about_one_layer(size: DecoderSize) -> str:
    """A little more than one layer saves in fp32, which checkpointing also holds while it replays one."""
    layer_bytes = 4 * size.sequences * size.length * (10 * size.hidden + 4 * size.intermediate)
    return f"{round(1.25 * layer_bytes / MiB)}MiB"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m recomputed",
        description=__doc__,
        epilog="`python -m recomputed build` only compiles the engine.",
    )
    parser.add_argument(
        "--device",
        type=parse_device,
        default=default_device(),
        help="cpu, cuda or cuda:N (default: %(default)s)",
    )
    parser.add_argument(
        "--activations", metavar="SIZE", help="the scheduler's budget (default: about what one layer saves)"
    )
    parser.add_argument("--disk-dir", metavar="DIR", help="where to put the spill file, on a CPU")
    parser.add_argument("--tiny", action="store_true", help="only check that it runs: the figures are noise")
    return parser
