"""Step time against peak memory, for the scheduler and for torch's own ways of saving memory.

Memory: the kernel's peak resident set above the idle model, in a fresh process for each method.
Time: the median ratio to the plain step of the same round, with all the methods in one process.
On the Llama, a run with a disk also times the disk's floor: a plain step beside its traffic.
The exit status is 1 if a method's gradients differ or it does not finish.
"""

from __future__ import annotations

import argparse
import importlib.util
import re
import statistics
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from examples.benchmarks.cli import make_parser
from examples.benchmarks.floors import disk_floor
from examples.benchmarks.frontier import results
from examples.benchmarks.frontier.lineup import OWN_CHECKPOINT, TORCH_CHECKPOINT, Entry, lineup
from examples.benchmarks.frontier.results import Family, Frontier, Point
from examples.benchmarks.frontier.tables import print_frontier
from examples.benchmarks.hardware import describe_hardware
from examples.benchmarks.measuring import (
    CONTROL,
    PLAIN,
    measure_memory,
    measure_time,
    required,
    same_gradients,
)
from examples.benchmarks.models import WORKLOADS
from examples.benchmarks.peak import MiB
from examples.benchmarks.timing import paired_ratio
from examples.benchmarks.trial import Trial


def main(argv: Sequence[str] | None = None) -> int:
    args, frontiers = _parse(argv)
    shown = [name for name in args.workload or WORKLOADS if not args.replot or name in frontiers]
    for workload in shown:
        if not args.replot:
            frontiers[workload] = _measure(workload, args)
            if args.json:
                results.save(frontiers, args.json)
        print_frontier(workload, frontiers[workload])
    if args.plot:
        from examples.benchmarks.frontier.plot import draw  # matplotlib is optional.

        draw({name: frontiers[name] for name in WORKLOADS if name in frontiers}, args.plot)
    return 0 if all(_is_sound(frontiers[workload]) for workload in shown) else 1


def _is_sound(frontier: Frontier) -> bool:
    # The compiler fuses differently under each budget, and does not promise the same bits.
    exact = all(point.identical or point.family == Family.COMPILE for point in frontier.points)
    return exact and not frontier.failures


def _measure(workload: str, args: argparse.Namespace) -> Frontier:
    build = partial(WORKLOADS[workload], args.tiny)
    entries = _select(lineup(workload, build, args.tiny, args.compile), args.only)
    outcomes = {
        entry.name: measure_memory(f"{workload}, {entry.name}", build, entry.method) for entry in entries
    }
    trials = {name: outcome for name, outcome in outcomes.items() if not isinstance(outcome, str)}
    finished = [entry for entry in entries if entry.name in trials]
    for baseline in {PLAIN, *(entry.baseline for entry in finished)}:
        required(outcomes[baseline], baseline)
    uses_disk = any(entry.family == Family.SCHEDULER_WITH_DISK for entry in entries)
    floors = [disk_floor(args.tiny)] if workload == "llama" and uses_disk else []
    timed = {entry.name: entry.method for entry in finished} | {str(floor): floor for floor in floors}
    seconds = measure_time({name: (build, method) for name, method in timed.items()}, args.rounds)

    points = [
        Point(
            name=entry.name,
            family=entry.family,
            peak_mib=trials[entry.name].peak.above_idle_bytes / MiB,
            step_seconds=statistics.median(seconds[entry.name]),
            time=paired_ratio(seconds[entry.name], seconds[entry.baseline]),
            identical=same_gradients(trials[entry.name], trials[entry.baseline]),
            choices_mib=_choices_mib(trials[entry.name]),
        )
        for entry in finished
    ]
    own, theirs = seconds.get(OWN_CHECKPOINT), seconds.get(TORCH_CHECKPOINT)
    return Frontier(
        hardware=describe_hardware(torch.device("cpu")),
        tiny=args.tiny,
        rounds=args.rounds,
        control=paired_ratio(seconds[CONTROL], seconds[PLAIN]),
        points=points,
        failures={name: outcome for name, outcome in outcomes.items() if isinstance(outcome, str)},
        own_checkpoint_time=paired_ratio(own, theirs) if own and theirs else None,
        floors={name: paired_ratio(seconds[name], seconds[PLAIN]) for name in map(str, floors)},
    )


def _choices_mib(trial: Trial) -> list[float] | None:
    if (report := trial.report) is None:
        return None
    return [report.kept_bytes / MiB, report.recomputed_bytes / MiB, report.offloaded_bytes / MiB]


def _select(entries: list[Entry], pattern: re.Pattern[str]) -> list[Entry]:
    chosen = [entry for entry in entries if pattern.search(entry.name)]
    if not chosen:
        names = "".join(f"\n  {entry.name}" for entry in entries)
        raise SystemExit(f"--only {pattern.pattern!r} matches none of the methods:{names}")
    needed = {PLAIN, *(entry.name for entry in chosen), *(entry.baseline for entry in chosen)}
    return [entry for entry in entries if entry.name in needed]


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from error


def _parse(argv: Sequence[str] | None) -> tuple[argparse.Namespace, dict[str, Frontier]]:
    """The options and any saved results. Bad paths are found here, not after minutes of measuring."""
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--workload", action="append", choices=WORKLOADS, help="can be repeated (default: all)")
    add("--only", type=_pattern, default="", metavar="PATTERN", help="run plain and the methods that match")
    add("--compile", action="store_true", help="add torch.compile, which needs a C++ compiler and minutes")
    add("--plot", type=Path, metavar="PATH", help="draw the results, saved ones too, to a .png, .svg or .pdf")
    add("--json", type=Path, metavar="PATH", help="save the results; other workloads in the file stay")
    add("--replot", action="store_true", help="measure nothing: show what --json holds")
    args = parser.parse_args(argv)

    for path in (args.plot, args.json):
        if path and not path.parent.is_dir():
            parser.error(f"the directory {path.parent} does not exist")
    if args.plot and args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        parser.error(f"--plot {args.plot} must end in .png, .svg or .pdf")
    if args.plot and importlib.util.find_spec("matplotlib") is None:
        parser.error('--plot needs matplotlib: pip install ".[plot]"')
    try:
        saved = results.load(args.json) if args.json and args.json.exists() else {}
    except ValueError as error:
        parser.error(str(error))
    if args.replot and not saved:
        parser.error("--replot needs --json with a file of saved results")
    return args, saved
