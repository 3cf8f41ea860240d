"""One method alone in its process, from the first step on: peak memory and gradients."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from recomputed._demo.devices import deterministic_kernels
from recomputed._demo.methods import Method
from recomputed._demo.peak import Peak, watch_peak
from recomputed._demo.workload import Build

if TYPE_CHECKING:
    from recomputed import Report


@dataclass(frozen=True)
class Trial:
    peak: Peak
    #: One for each step.
    gradient_digests: list[str]
    step_seconds: list[float]
    #: The scheduler's account of the last step.
    report: Report | None


def run_trial(build: Build, method: Method, steps: int, learning_rate: float | None = None) -> Trial:
    """Run `steps` steps. With a learning rate, train by SGD and print the losses."""
    workload = build()
    digests, step_seconds = [], []
    with deterministic_kernels(workload.device):
        workload.warm_up()
        method.warm_up(workload)
        optimizer = torch.optim.SGD(workload.model.parameters(), learning_rate) if learning_rate else None
        with watch_peak(workload.device) as peak, method.start(workload) as runner:
            for _ in range(steps):
                loss, seconds = workload.timed(runner.step)
                digests.append(workload.gradient_digest())
                step_seconds.append(seconds)
                if optimizer is not None:
                    optimizer.step()
                    print(f" {loss:.4f}", end="", flush=True)
            report = runner.report()
    return Trial(peak, digests, step_seconds, report)
