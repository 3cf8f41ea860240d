"""Train one small transformer three ways, and compare peak memory, step time and gradients.

The ways are plain autograd, torch's checkpointing of every layer, and RecomputeScheduler. Nothing is
downloaded. The exit status is 1 if any gradient differs from plain autograd's.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import statistics
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from recomputed import BudgetError, MemoryBudget
from recomputed._demo.decoder import TINY_DECODER, DecoderSize
from recomputed._demo.devices import default_device, parse_device
from recomputed._demo.run import STEPS, WAYS, Outcome, Run, train
from recomputed._native.build import BuildError

_CPU_SIZE = DecoderSize(8, hidden=256, intermediate=704, heads=4, vocabulary=256, sequences=2, length=384)
# A GPU would spend a step of the size above waiting for Python.
_GPU_SIZE = DecoderSize(12, hidden=768, intermediate=2048, heads=12, vocabulary=256, sequences=4, length=1024)
_ROUNDS = 5
_MIB = 1 << 20


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    on_cpu = args.device.type == "cpu"
    size = TINY_DECODER if args.tiny else _CPU_SIZE if on_cpu else _GPU_SIZE
    limits = {"activations": args.activations or _about_one_layer(size)}
    if on_cpu:
        limits["disk"] = "1GiB"
    if args.disk_dir is not None:
        limits["disk_dir"] = args.disk_dir
    try:
        budget = MemoryBudget(**limits)
    except ValueError as error:
        parser.error(str(error))
    print(f"A transformer with {size}, on {args.device}, with torch {torch.__version__}.")
    print(f"The scheduler's budget: {', '.join(f'{name}={value}' for name, value in limits.items())}.\n")
    try:
        return _compare(size, args.device, budget)
    except (BudgetError, BuildError) as error:
        print(f"\n{type(error).__name__}: {error}", file=sys.stderr)
        return 2


def _compare(*setting: Any) -> int:
    outcomes = {}
    for way in WAYS:
        print(f"{way:<12} loss", end="", flush=True)
        outcomes[way] = _train_apart(way, *setting)
        print()
    runs = {way: Run(way, *setting) for way in WAYS}
    # In turns, since a machine's speed drifts. The scheduler learns in its first steps.
    rounds = [{way: run.step()[1] for way, run in runs.items()} for _ in range(STEPS + _ROUNDS)][STEPS:]
    different = [way for way in WAYS if outcomes[way].digest != outcomes["plain"].digest]

    print(f"\nThe scheduler's last step:\n{outcomes['scheduled'].report}\n")
    rows = [("Method", "Peak MiB", "Step ms", "Time / plain", "Gradients"), ("-" * 12,) * 5]
    for way in WAYS:
        seconds, ratio = (statistics.median(r[way] / r.get(by, 1) for r in rounds) for by in ("", "plain"))
        verdict = "" if way == "plain" else "DIFFERENT" if way in different else "identical"
        rows.append(
            (way, f"{outcomes[way].peak_bytes / _MIB:.0f}", f"{seconds * 1e3:.0f}", f"{ratio:.2f}", verdict)
        )
    for row in rows:
        print("| " + " | ".join(cell.ljust(12) for cell in row) + " |")
    print("\nPeak: above the idle model, first step included, each in a process of its own.")
    print(f"Time: median of {_ROUNDS} interleaved rounds, so expect a few percent of noise.")
    if different:
        print(f"Gradients differ from plain in: {', '.join(different)}.", file=sys.stderr)
        return 1
    print(f"Gradients: identical bit for bit in all {STEPS} steps.")
    return 0


def _train_apart(way: str, *setting: Any) -> Outcome:
    # With this, glibc returns each freed tensor at once. It reads it only when a process starts.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    # Without NumPy, torch would repeat this warning in every process.
    os.environ.setdefault("PYTHONWARNINGS", "ignore:Failed to initialize NumPy")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(train, way, *setting).result()


def _about_one_layer(size: DecoderSize) -> str:
    """A little more than one layer saves in fp32, which checkpointing also holds while it replays one."""
    layer_bytes = 4 * size.sequences * size.length * (10 * size.hidden + 4 * size.intermediate)
    return f"{round(1.25 * layer_bytes / _MIB)}MiB"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m recomputed",
        description=__doc__,
        epilog="`python -m recomputed forecast` says what will fit on a card, and "
        "`python -m recomputed build` only compiles the engine.",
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
