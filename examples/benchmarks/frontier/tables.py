"""A workload's measurements, and how they stand against the targets."""

from __future__ import annotations

from examples.benchmarks.cli import print_table, sameness, verdict
from examples.benchmarks.frontier import lineup
from examples.benchmarks.frontier.results import Family, Frontier, Point
from examples.benchmarks.measuring import CONTROL, PLAIN
from recomputed._demo.table import markdown_table

_OWN_CHECKPOINT_TIME = 1.02
_OWN_CHECKPOINT_MEMORY = 1.05


def print_frontier(workload: str, frontier: Frontier) -> None:
    header = ["Method", "Peak MiB", "Time", "Step ms", "Gradients", "Kept / recomputed / offloaded MiB"]
    rows = [_measured_row(point) for point in frontier.points]
    rows.insert(1, [CONTROL, "", f"{frontier.control:.3f}"])
    rows += [[name, reason] for name, reason in frontier.failures.items()]
    title = f"{workload}{' (tiny)' * frontier.tiny}: time over the plain step, {frontier.rounds} rounds"
    print_table(title, header, rows, frontier.hardware)
    if frontier.point(lineup.COMPILED_BASELINE):
        print(f"Compiled times and gradients are set against `{lineup.COMPILED_BASELINE}`.\n")

    reference = lineup.is_reference(workload, frontier.tiny)
    if rows := _reference_rows(frontier) if reference else _peer_rows(frontier):
        header = ["Budget", "Peak MiB", "Time", "Best peer at no more memory", "Target", "Result"]
        print(markdown_table(header, rows) + "\n")
    _print_own_checkpoint(frontier)


def _measured_row(point: Point) -> list[str]:
    choices = " / ".join(f"{mib:.0f}" for mib in point.choices_mib or ())
    return [*_position(point), f"{point.step_seconds * 1000:.0f}", sameness(point.identical), choices]


def _position(point: Point) -> list[str]:
    return [point.name, f"{point.peak_mib:.1f}", f"{point.time:.3f}"]


def _against_peer(point: Point, frontier: Frontier) -> list[str]:
    peer = frontier.best_peer(point.peak_mib)
    text = f"{peer.name}: {peer.time:.3f} at {peer.peak_mib:.1f} MiB"
    return [*_position(point), text if peer.peak_mib <= point.peak_mib else f"none; leanest is {text}"]


def _peer_rows(frontier: Frontier) -> list[list[str]]:
    return [
        [
            *_against_peer(point, frontier),
            "no slower than that peer",
            verdict(point.time <= frontier.best_peer(point.peak_mib).time),
        ]
        for point in frontier.points
        if point.family in (Family.SCHEDULER, Family.SCHEDULER_WITH_DISK)
    ]


def _reference_rows(frontier: Frontier) -> list[list[str]]:
    plain = frontier.point(PLAIN)
    assert plain is not None
    rows = []
    for target in lineup.REFERENCE_TARGETS:
        if point := frontier.point(str(target.method)):
            peak_mib = target.peak_mib or 1.02 * plain.peak_mib
            time = target.time or 1.03 * frontier.best_peer(peak_mib).time
            wanted = f"{peak_mib:.0f} MiB, {time:.2f} (aim {target.aim:.2f})"
            result = (
                f"peak {verdict(point.peak_mib <= peak_mib)}, time {verdict(point.time <= time)}, "
                f"aim {verdict(point.time <= target.aim)}"
            )
            rows.append([*_against_peer(point, frontier), wanted, result])
    return rows


def _print_own_checkpoint(frontier: Frontier) -> None:
    own, theirs = frontier.point(lineup.OWN_CHECKPOINT), frontier.point(lineup.TORCH_CHECKPOINT)
    time = frontier.own_checkpoint_time
    if own and theirs and theirs.peak_mib and time is not None:
        memory = own.peak_mib / theirs.peak_mib
        print(
            f"`recomputed.checkpoint` over torch's: time {time:.3f} "
            f"(at most {_OWN_CHECKPOINT_TIME}: {verdict(time <= _OWN_CHECKPOINT_TIME)}), memory {memory:.3f} "
            f"(at most {_OWN_CHECKPOINT_MEMORY}: {verdict(memory <= _OWN_CHECKPOINT_MEMORY)}).\n"
        )
