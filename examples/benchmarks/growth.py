"""Does the host's time for each op grow with the graph? The tiny workload, at up to 100,000 ops.

It runs on one thread. The scheduler has half of the saved bytes. Its cost is the time that it adds.
"""

from __future__ import annotations

import statistics
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from examples.benchmarks import isolation
from examples.benchmarks.cli import make_parser, print_table, progress, sameness
from examples.benchmarks.measuring import PLAIN
from examples.benchmarks.methods import Plain, Scheduled
from examples.benchmarks.models import build_llama_of
from examples.benchmarks.overhead import SIZE
from examples.benchmarks.timing import paired_ratio, time_methods
from examples.benchmarks.trial import run_trial

LAYERS = (24, 240, 1400)
_HEADER = ["Layers", "Ops in the forward", "Plain ms", "Time", "Added µs an op", "Gradients"]


class _Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **kwargs or {})


def measure(layers: int, rounds: int) -> list[str]:
    progress(f"  {layers} layers")
    torch.set_num_threads(1)
    build = partial(build_llama_of, replace(SIZE, layers=layers))
    workload = build()
    with _Counting() as ops:
        workload.forward()
    methods = {PLAIN: Plain(), "scheduled": Scheduled({"activations": workload.saved_bytes() // 2})}
    del workload
    plain, ours = (run_trial(build, method, Scheduled.settling_steps) for method in methods.values())
    seconds = time_methods({name: (build, method) for name, method in methods.items()}, rounds)
    ratio, plain_seconds = (
        paired_ratio(seconds["scheduled"], seconds[PLAIN]),
        statistics.median(seconds[PLAIN]),
    )
    return [
        *(f"{layers:,}", f"{ops.count:,}", f"{plain_seconds * 1e3:.0f}", f"{ratio:.2f}"),
        f"{(ratio - 1) * plain_seconds / ops.count * 1e6:.1f}",
        sameness(plain.gradient_digests == ours.gradient_digests),
    ]


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser(__doc__, rounds=7).parse_args(argv)
    rows = [
        isolation.in_fresh_process(partial(measure, layers, args.rounds), isolation.MALLOC_FOR_TIME)
        for layers in ((2, 4) if args.tiny else LAYERS)
    ]
    print_table(f"The tiny workload, deeper and deeper, {args.rounds} rounds", _HEADER, rows)
    return 0 if all(row[-1] == sameness(True) for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
