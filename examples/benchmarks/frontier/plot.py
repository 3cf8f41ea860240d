"""The picture: one panel a workload, where lower and further left is better."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from examples.benchmarks.frontier.results import EAGER_PEERS, Family, Frontier

_TITLES = {"llama": "Llama", "encoder": "Encoder with dropout", "convnet": "Convolutional net with BatchNorm"}
# Each family differs in shape as well as in colour.
_STYLES: dict[Family, dict[str, Any]] = {
    Family.SCHEDULER_WITH_DISK: {"marker": "o", "color": "#D55E00", "markersize": 8, "zorder": 4},
    Family.SCHEDULER: {"marker": "D", "color": "#E69F00", "markersize": 7, "zorder": 4},
    Family.OWN_CHECKPOINT: {"marker": "x", "color": "#D55E00", "zorder": 5},
    Family.PLAIN: {"marker": "*", "color": "black", "markersize": 10},
    Family.CHECKPOINT: {"marker": "s", "color": "#0072B2"},
    Family.SELECTIVE: {"marker": "^", "color": "#56B4E9"},
    Family.COMPILE: {"marker": "P", "color": "#009E73"},
}


def draw(frontiers: Mapping[str, Frontier], path: Path) -> None:
    figure = Figure(figsize=(max(7.5, 4.2 * len(frontiers)), 4.4), layout="constrained")
    panels = figure.subplots(1, len(frontiers), squeeze=False)[0]
    legend: dict[str, Any] = {}
    for axes, (workload, frontier) in zip(panels, frontiers.items(), strict=True):
        _draw_panel(axes, frontier)
        axes.set_title(_TITLES[workload], fontsize=11)
        handles, labels = axes.get_legend_handles_labels()
        legend.update(zip(labels, handles, strict=True))
    panels[0].set_ylabel("Step time over the plain step")
    columns = 4 if len(frontiers) > 2 else 2
    figure.legend(
        list(legend.values()), list(legend), loc="outside lower center", ncols=columns, frameon=False
    )
    hardware = "; ".join(dict.fromkeys(frontier.hardware for frontier in frontiers.values()))
    figure.suptitle(f"Lower and further left is better. {hardware}", fontsize=9, color="dimgray")
    figure.savefig(path, dpi=130)


def _draw_panel(axes: Axes, frontier: Frontier) -> None:
    for family, style in _STYLES.items():
        if points := [point for point in frontier.points if point.family == family]:
            peaks, times = [point.peak_mib for point in points], [point.time for point in points]
            axes.plot(peaks, times, linestyle="none", label=family.value, **style)

    peers = sorted((point.peak_mib, point.time) for point in frontier.points if point.family in EAGER_PEERS)
    best_times = list(itertools.accumulate((time for _, time in peers), min))
    peaks = [peak for peak, _ in peers]
    axes.step(
        peaks, best_times, where="post", color="gray", lw=1, zorder=1, label="best eager peer that fits"
    )

    axes.set_xlim(left=0)
    axes.set_xlabel("Peak memory above the idle model (MiB)")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
