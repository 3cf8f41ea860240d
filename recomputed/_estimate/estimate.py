"""Measures a step's least budgets, and predicts its time under larger ones.

It works upwards from a budget of nothing, so it never needs the memory of the plain step.
"""

from __future__ import annotations

import statistics
import sys
import time
import warnings
from collections.abc import Callable

import torch

from recomputed._budget.sizes import resolve
from recomputed._compat import groups
from recomputed._estimate.link import measure_link
from recomputed._estimate.managed import managed_costs
from recomputed._estimate.preserve import Preserved
from recomputed._estimate.result import BudgetCost, Estimate
from recomputed._estimate.trials import SAFE_TOTAL, Trial, Trials
from recomputed._estimate.update import measure_update
from recomputed._plan.pattern import TIMED_STEPS
from recomputed._plan.planner import Planner
from recomputed._plan.trace import Link
from recomputed._plan.tracing import make_trace
from recomputed._report.report import Report

_SHARES = (1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4, 1)
_STEADY_STEPS = 4
# What the monitor leaves free, beside a budget that is met without strain.
_MARGIN_RATIO = 1.05
# The optimizer's step has no cap, so it never finds a way to use less.
_UPDATE_RATIO = 1.02


def estimate(step: Callable[[], object], *, progress: bool = True) -> Estimate:
    """Find out whether a training loop fits, and what each budget costs.

    Args:
        step: Runs one forward and backward, with no scheduler of its own. It is called about 25 times,
            and some of the calls end in a `BudgetError`. Weights, gradients, buffers and random state are
            put back afterwards. If it runs collectives, every rank has to make this call.
        progress: Whether to write a line to `sys.stderr` for each budget that is tried.
    """
    if not callable(step):
        raise TypeError(
            f"estimate() needs a function that runs the step, not a {type(step).__name__}. "
            "Try `estimate(lambda: model(x).sum().backward())`."
        )
    state = Preserved()
    with state.restoring(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The budget slows|The process reached|total=", module="")
        trials = Trials(step, state, _teller() if progress else lambda text: None)
        return max(
            trials.ranks.gather(_estimate(trials, state)), key=lambda found: found.plain_activation_bytes
        )


def _teller() -> Callable[[str], None]:
    start = time.monotonic()

    def say(text: str) -> None:
        if not (groups.has_other_ranks() and torch.distributed.get_rank()):
            print(f"estimate, {time.monotonic() - start:.0f} s: {text}", file=sys.stderr, flush=True)

    return say


def _estimate(trials: Trials, state: Preserved) -> Estimate:
    low_bytes, high_bytes, first = trials.first_fit("activations", 0, total=SAFE_TOTAL)
    device, (_, report), ranks = first.device, first.steps[0], trials.ranks
    low_bytes = ranks.most(max(low_bytes, int(0.8 * min(report.floor_bytes, high_bytes))))
    safe_bytes = resolve(SAFE_TOTAL, device.capacity_bytes)
    # These have no `total`, which would sway the choices. The cap keeps malloc's leftovers from piling up.
    with device.capped(safe_bytes):
        least_bytes, tightest = trials.least("activations", low_bytes, high_bytes, count=TIMED_STEPS + 2)

    trials.say("measuring the optimizer's step")
    update = measure_update(device, first.census, state, ranks, safe_bytes)
    device.trim()
    idle_bytes = device.used_bytes()
    total_bytes = trials.least_total(device, idle_bytes, least_bytes)
    spare_bytes, step_bytes = max(safe_bytes - total_bytes, 0), total_bytes - idle_bytes
    total_bytes -= state.extra_bytes(device.torch_device)
    managed = managed_costs(
        first.census, state.optimizers, device.torch_device, total_bytes - step_bytes, step_bytes
    )
    step_total_bytes = ranks.most(total_bytes + update.absent_bytes)
    total_bytes = ranks.most(max(step_total_bytes, int(_UPDATE_RATIO * update.peak_bytes)))

    taken_bytes = report.kept_bytes + report.recomputed_bytes
    calm_bytes = _planner(first).plan(0).peak_bytes + _cached_bytes(first)
    timed_bytes = max(least_bytes, min(max(calm_bytes, taken_bytes // 4), least_bytes + spare_bytes // 2))
    timed_bytes = ranks.most(timed_bytes)
    _, timed_bytes, timed = trials.first_fit(
        "activations", timed_bytes, TIMED_STEPS + 1 + _STEADY_STEPS, total=SAFE_TOTAL
    )
    times = _Times(timed, timed_bytes)

    roomy_bytes = max(times.planner.plan(2**62).peak_bytes + _cached_bytes(timed), least_bytes)
    budgets = {int(share * roomy_bytes) for share in _SHARES} | {times.calm_bytes}
    least_seconds = times.plain_seconds * (1 + _replay_share(*tightest.steps[-1]))
    costs = [BudgetCost(least_bytes, total_bytes, least_seconds, times.with_tier(least_bytes, least_seconds))]
    for nbytes in sorted(budgets):
        if nbytes > costs[-1].activation_bytes and (seconds := times.without_tier(nbytes)) is not None:
            total = max(total_bytes, int(_MARGIN_RATIO * (step_total_bytes + nbytes - least_bytes)))
            costs.append(BudgetCost(nbytes, total, seconds, times.with_tier(nbytes, seconds)))
    return Estimate(
        plain_activation_bytes=taken_bytes + report.shared_bytes,
        least_activation_bytes=least_bytes,
        least_total_bytes=total_bytes,
        plain_seconds=times.plain_seconds,
        costs=tuple(costs),
        floor_cause=report.floor_cause,
        floor_remedy=report.floor_remedy,
        managed_costs=managed,
    )


def _planner(trial: Trial, link: Link | None = None) -> Planner:
    if trial.pattern is None:
        raise ValueError("This step is too long for estimate(). Give it a single forward and backward.")
    return Planner(make_trace(trial.pattern.infos, trial.pattern.ticks), link)


def _replay_share(seconds: float, report: Report) -> float:
    return report.replay_seconds / (seconds - report.replay_seconds)


def _cached_bytes(trial: Trial) -> int:
    return trial.pattern.cached_bytes if trial.pattern else 0


class _Times:
    """The planner's predictions, scaled so that they are right for the budget that was timed."""

    def __init__(self, trial: Trial, timed_bytes: int) -> None:
        steady = trial.steps[-_STEADY_STEPS:]
        self.planner, self._cached_bytes = _planner(trial), _cached_bytes(trial)
        link = measure_link(trial.device)
        self._tier_planner = link and _planner(trial, link)
        self.calm_bytes = self.planner.plan(0).peak_bytes + self._cached_bytes
        # Other work on the machine can only add to a time, and it leaves a ratio much as it is.
        self.plain_seconds = min(seconds - report.replay_seconds for seconds, report in steady)
        plan = self.planner.plan(timed_bytes - self._cached_bytes)
        is_planned = plan.extra_seconds > 0 and plan.peak_bytes + self._cached_bytes <= timed_bytes
        replay_seconds = self.plain_seconds * statistics.median(_replay_share(*each) for each in steady)
        self._scale = replay_seconds / plan.extra_seconds if is_planned else 1.0

    def without_tier(self, nbytes: int) -> float | None:
        return self._predict(self.planner, nbytes)

    def with_tier(self, nbytes: int, seconds_without: float) -> float | None:
        if self._tier_planner is None:
            return None
        return min(self._predict(self._tier_planner, nbytes) or seconds_without, seconds_without)

    def _predict(self, planner: Planner, nbytes: int) -> float | None:
        plan = planner.plan(nbytes - self._cached_bytes)
        fits = plan.peak_bytes + self._cached_bytes <= nbytes
        return self.plain_seconds + self._scale * plan.extra_seconds if fits else None
