"""Draws a report."""

from __future__ import annotations

import os

from matplotlib.figure import Figure

from recomputed._report.report import Report

_MIB = 2**20
_LANES = {"offload": "#4c78a8", "reload": "#54a24b", "replay": "#f58518", "stall": "#e45756"}
# A budget far above the step would squash the curve flat.
_MOST_HEADROOM = 4


def draw(report: Report, path: str | os.PathLike[str]) -> None:
    figure = Figure(figsize=(10, 5), layout="constrained")
    memory, lanes = figure.subplots(2, 1, sharex=True, height_ratios=(3, 1))
    seconds = [at for at, _ in report.memory]
    held = [nbytes / _MIB for _, nbytes in report.memory]
    memory.fill_between(seconds, held, step="post", color="#9ecae9", label="held by the scheduler")
    memory.step(seconds, held, where="post", color="#4c78a8", linewidth=0.8)
    if report.limit_bytes <= _MOST_HEADROOM * report.peak_activation_bytes:
        memory.axhline(report.limit_bytes / _MIB, color="black", linestyle="--", label="budget")
    else:
        memory.plot([], [], " ", label=f"budget: {report.limit_bytes / _MIB:,.0f} MiB, off the scale")
    memory.set(ylabel="activations (MiB)", ylim=(0, None))
    memory.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)

    for row, (kind, color) in enumerate(_LANES.items()):
        bars = [(s.start_seconds, s.stop_seconds - s.start_seconds) for s in report.spans if s.kind == kind]
        lanes.broken_barh(bars, (row - 0.35, 0.7), color=color, linewidth=0.3)
    lanes.set_yticks(range(len(_LANES)), list(_LANES))
    lanes.set(xlabel="seconds into the step", ylim=(len(_LANES) - 0.5, -0.5), xlim=(0, None))
    figure.savefig(os.fspath(path), dpi=120)
