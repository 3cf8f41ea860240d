"""Draws an estimate."""

from __future__ import annotations

import os

from matplotlib.figure import Figure

from recomputed._estimate.result import Estimate

_MIB = 2**20
# The least budget can be so slow that it would squash the rest flat.
_MOST_RATIO = 2.5


def draw(estimate: Estimate, path: str | os.PathLike[str]) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes, costs = figure.subplots(), estimate.costs
    for label, times in (
        ("no tier", [cost.seconds for cost in costs]),
        ("with a tier", [cost.seconds_with_tier for cost in costs]),
    ):
        points = [
            (cost.activation_bytes / _MIB, seconds / estimate.plain_seconds)
            for cost, seconds in zip(costs, times, strict=True)
            if seconds is not None
        ]
        if points:
            axes.plot(*zip(*points, strict=True), marker="o", label=label)
    axes.axvline(estimate.least_activation_bytes / _MIB, color="black", linestyle="--", label="least budget")
    axes.set(xlabel="activations (MiB)", ylabel="time over the plain step", xlim=(0, None))
    axes.set_ylim(0.95, min(axes.get_ylim()[1], _MOST_RATIO))
    axes.legend(frameon=False)
    figure.savefig(os.fspath(path), dpi=120)
