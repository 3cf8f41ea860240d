"""Host time per op. A GPU launches an op in microseconds, so Python's share of each one limits the speed.

The tensors are so small that the arithmetic is next to free. The time that a method adds to the whole plain
step, backward included, is divided by the number of ops in the forward.
"""

from __future__ import annotations

import statistics
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from examples.benchmarks.cli import make_parser, print_table, sameness, verdict
from examples.benchmarks.measuring import CONTROL, PLAIN, measure_time, same_gradients
from examples.benchmarks.peers import PartlyCheckpointed
from recomputed._demo.decoder import DecoderSize, build_decoder
from recomputed._demo.methods import Method, Plain, Scheduled
from recomputed._demo.trial import run_trial

SIZE = DecoderSize(24, hidden=32, intermediate=64, heads=2, vocabulary=32, sequences=1, length=16)
SELECTIVE = "torch selective checkpoint"


class OpCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return op(*args, **(kwargs or {}))


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser(__doc__).parse_args(argv)
    size = replace(SIZE, layers=4) if args.tiny else SIZE
    build = partial(build_decoder, size)
    workload = build()
    with OpCounter() as ops:
        workload.forward()
    methods: dict[str, Method] = {
        PLAIN: Plain(),
        "torch checkpoint": PartlyCheckpointed(full=size.layers),
        SELECTIVE: PartlyCheckpointed(selective=size.layers),
        "scheduler, with room to spare": Scheduled({"activations": "1GiB"}),
        "scheduler, with just enough room": Scheduled({"activations": workload.saved_bytes() * 5 // 4}),
        "scheduler, at half the saved bytes": Scheduled({"activations": workload.saved_bytes() // 2}),
    }
    trials = {name: run_trial(build, method, method.settling_steps + 1) for name, method in methods.items()}
    identical = {name: same_gradients(trial, trials[PLAIN]) for name, trial in trials.items()}
    seconds = measure_time({name: (build, method) for name, method in methods.items()}, args.rounds)
    added = {
        name: statistics.median(a - b for a, b in zip(times, seconds[PLAIN], strict=True)) / ops.count
        for name, times in seconds.items()
    }

    rows = []
    for name, times in seconds.items():
        row = [name, f"{statistics.median(times) * 1000:.1f}", f"{added[name] * 1e6:.1f}"]
        if name != CONTROL:
            row.append(sameness(identical[name]))
            row.append(
                verdict(added[name] < added[SELECTIVE]) if isinstance(methods[name], Scheduled) else ""
            )
        rows.append(row)
    header = ["Method", "Step ms", "Added microseconds an op", "Gradients", "Below selective"]
    print_table(f"Host time for {ops.count} forward ops ({size}), {args.rounds} rounds", header, rows)
    return 0 if all(identical.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
