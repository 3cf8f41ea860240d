"""One method alone in its process, from the first step on: peak memory and gradients."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from examples.benchmarks.methods import Method
from examples.benchmarks.peak import Peak, watch_peak
from examples.benchmarks.workload import Build
from recomputed._demo.devices import deterministic_kernels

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


def run_trial(build: Build, method: Method, steps: int) -> Trial:
    workload = build()
    digests, step_seconds = [], []
    with deterministic_kernels(workload.device):
        workload.warm_up()
        method.warm_up(workload)
        with watch_peak(workload.device) as peak, method.start(workload) as runner:
            for _ in range(steps):
                _, seconds = workload.timed(runner.step)
                digests.append(workload.gradient_digest())
                step_seconds.append(seconds)
            report = runner.report()
    return Trial(peak, digests, step_seconds, report)
