"""Ten times the layers under the same budget: what does each added layer cost in memory and in time?

The deep model needs about 2 GiB for weights and gradients, 4 GiB more for the plain step that its gradients
are checked against, and as much free disk.
"""

from __future__ import annotations

import statistics
import sys
from collections.abc import Sequence
from functools import partial

from examples.benchmarks.cli import make_parser, print_table, sameness
from examples.benchmarks.measuring import (
    CONTROL,
    PLAIN,
    measure_memory,
    measure_time,
    required,
    same_gradients,
)
from examples.benchmarks.methods import Plain, Scheduled
from examples.benchmarks.models import LAYERS, build_llama
from examples.benchmarks.peak import MiB
from examples.benchmarks.timing import paired_ratio

FACTOR = 10


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser(__doc__).parse_args(argv)
    shallow = 2 if args.tiny else LAYERS
    deep = FACTOR * shallow
    scheduled = Scheduled({"activations": "1MiB" if args.tiny else "32MiB", "disk": "8GiB"})
    builds = {layers: partial(build_llama, args.tiny, layers) for layers in (shallow, deep)}

    peak_mib, identical = {}, {}
    for layers, build in builds.items():
        plain, trial = (
            required(measure_memory(f"{layers} layers, {name}", build, method), name)
            for name, method in ((PLAIN, Plain()), (str(scheduled), scheduled))
        )
        peak_mib[layers] = trial.peak.above_idle_bytes / MiB
        identical[layers] = same_gradients(trial, plain)
    entries = {str(layers): (build, scheduled) for layers, build in builds.items()}
    seconds = measure_time({PLAIN: (builds[shallow], Plain()), **entries}, args.rounds)

    rows = [
        [
            str(layers),
            f"{peak_mib[layers]:.1f}",
            f"{statistics.median(seconds[str(layers)]) / layers * 1000:.1f}",
            sameness(identical[layers]),
        ]
        for layers in builds
    ]
    header = ["Layers", "Peak MiB", "Step ms a layer", "Gradients"]
    print_table(f"Depth under {scheduled}, {args.rounds} rounds", header, rows)
    mib_per_layer = (peak_mib[deep] - peak_mib[shallow]) / (deep - shallow)
    growth = paired_ratio(seconds[str(deep)], seconds[str(shallow)]) / FACTOR - 1
    print(
        f"- Peak per added layer: {mib_per_layer:.3f} MiB.\n"
        f"- Time per layer: {growth:+.1%}.\n"
        f"- {CONTROL}: {paired_ratio(seconds[CONTROL], seconds[PLAIN]):.3f}."
    )
    return 0 if all(identical.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
