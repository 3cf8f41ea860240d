"""A workload's measurements, and the best peer beside each of the scheduler's."""

from __future__ import annotations

from examples.benchmarks.cli import print_table, sameness
from examples.benchmarks.frontier import lineup
from examples.benchmarks.frontier.results import Family, Frontier, Point
from examples.benchmarks.measuring import CONTROL
from examples.benchmarks.table import markdown_table

_POSITION = ("Method", "Peak MiB", "Time")


def print_frontier(workload: str, frontier: Frontier) -> None:
    header = [*_POSITION, "Step ms", "Gradients", "Kept / recomputed / offloaded MiB"]
    rows = [_measured_row(point) for point in frontier.points]
    rows.insert(1, [CONTROL, "", f"{frontier.control:.3f}"])
    rows += [[f"floor: {name}", "", f"{time:.3f}"] for name, time in frontier.floors.items()]
    rows += [[name, reason] for name, reason in frontier.failures.items()]
    title = f"{workload}{' (tiny)' * frontier.tiny}: time over the plain step, {frontier.rounds} rounds"
    print_table(title, header, rows, frontier.hardware)
    if frontier.point(lineup.COMPILED_BASELINE):
        print(f"Compiled times and gradients are set against `{lineup.COMPILED_BASELINE}`.\n")

    schedulers = [p for p in frontier.points if p.family in (Family.SCHEDULER, Family.SCHEDULER_WITH_DISK)]
    if rows := [_against_peer(point, frontier) for point in schedulers]:
        print(markdown_table([*_POSITION, "Best peer at no more memory"], rows) + "\n")
    _print_own_checkpoint(frontier)


def _measured_row(point: Point) -> list[str]:
    choices = " / ".join(f"{mib:.0f}" for mib in point.choices_mib or ())
    milliseconds = f"{point.step_seconds * 1000:.0f}"
    return [*_position(point), milliseconds, sameness(point.identical), choices]


def _position(point: Point) -> list[str]:
    return [point.name, f"{point.peak_mib:.1f}", f"{point.time:.3f}"]


def _against_peer(point: Point, frontier: Frontier) -> list[str]:
    peer = frontier.best_peer(point.peak_mib)
    text = f"{peer.name}: {peer.time:.3f} at {peer.peak_mib:.1f} MiB"
    return [*_position(point), text if peer.peak_mib <= point.peak_mib else f"none; leanest is {text}"]


def _print_own_checkpoint(frontier: Frontier) -> None:
    own, theirs = frontier.point(lineup.OWN_CHECKPOINT), frontier.point(lineup.TORCH_CHECKPOINT)
    time = frontier.own_checkpoint_time
    if own and theirs and theirs.peak_mib and time is not None:
        memory = own.peak_mib / theirs.peak_mib
        print(f"`recomputed.checkpoint` over torch's: time {time:.3f}, memory {memory:.3f}.\n")
