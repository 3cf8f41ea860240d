"""`total` holds or speaks, and wastes nothing. The jobs are in `total_jobs.py`."""

import functools
import re
import sys
from decimal import Decimal

import pytest

from tests.scheduler import launch
from tests.support import MiB

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

result_of = functools.partial(launch.result_of, module="tests.scheduler.total_jobs")


def test_the_error_comes_before_the_allocation_and_its_figures_add_up():
    outcomes = result_of("around_the_logits")
    assert [(mib, peak) for mib, peak, _ in outcomes if peak > mib * MiB] == []
    errors = {mib: error for mib, _, error in outcomes if error}
    assert list(errors) == [20, 50, 85]
    assert "The forward of head" in errors[20] and "The backward (LogSoftmaxBackward0)" in errors[85]
    for error in errors.values():
        need, total, *parts = map(Decimal, re.findall(r"([\d.]+) MiB", error)[:5])
        assert need == sum(parts) > total


@pytest.mark.parametrize("disk", ["0", "1GiB"])
def test_what_a_replay_or_a_read_allocates_stays_under_total(disk):
    excesses, has_fitted = zip(*result_of("with_large_masks", disk), strict=True)
    assert max(excesses) <= 0
    assert all(has_fitted[-3:])


def test_following_the_advice_fits_soon_and_does_not_overshoot():
    totals, known_to_fit = result_of("following_advice")
    assert 1 < len(totals) <= 6
    assert totals[-1] <= 2 * known_to_fit


def test_an_optimizer_that_passes_total_gets_one_warning_with_the_real_peak():
    outcome = result_of("with_an_optimizer", 135)
    ((file, message),) = outcome["warnings"]
    assert file.endswith("total_jobs.py") and "optimizer.step()" in message and "fused=True" in message
    reached_mib = float(re.search(r"reached ([\d.]+) MiB", message)[1])
    assert reached_mib == pytest.approx(outcome["peak"] / MiB, abs=8)


def test_the_report_splits_the_peak_that_the_kernel_saw():
    outcome = result_of("with_an_optimizer", 400)
    report, weights = outcome["report"], outcome["weights"]
    assert outcome["warnings"] == []
    assert report["peak_total_bytes"] == pytest.approx(outcome["last peak"], abs=4 * MiB)
    assert report["weight_bytes"] == report["gradient_bytes"] == weights
    assert report["optimizer_bytes"] == pytest.approx(2 * weights, abs=100)
    parts = ("weight", "gradient", "optimizer", "activation", "other")
    assert sum(report[f"{part}_bytes"] for part in parts) == report["peak_total_bytes"]


def test_a_total_that_thrashes_warns_once_and_names_one_that_does_not():
    (warning,), under_the_advised = result_of("thrashing")
    assert re.match(r"The budget slows this step about [\d.]+ times", warning)
    assert under_the_advised == []


def test_the_room_comes_back_within_ten_steps_of_oversized_batches():
    *_, before, large, too_large = (outcomes := result_of("after_a_spike"))[:6]
    assert large > 0 and too_large == "error"
    assert outcomes[-1] == before == 0


def test_a_view_of_a_dataset_takes_no_room_for_its_base():
    assert result_of("on_a_view_of_a_dataset") == 0


def test_other_threads_and_forked_workers_are_not_refused_memory():
    sums, childs_count, (warning,) = result_of("beside_others")
    assert sums == [100 * MiB] * 2 and childs_count == 2
    assert "during a step" in warning


def test_an_estimate_needs_little_memory_and_its_total_fits_closely():
    outcome = result_of("estimated")
    peak, error = outcome["peak"]
    assert outcome["estimate's peak"] < 0.75 * outcome["plain"]
    assert error is None and peak <= outcome["least"]
    assert not outcome["fits in less"]


def test_estimate_advice_and_report_all_count_the_optimizer():
    outcome = result_of("with_large_state")
    assert outcome["error at the least"] is None
    assert outcome["least"] / 1.15 < outcome["peak at the least"] <= outcome["least"] + 8 * MiB
    assert 1 <= len(outcome["messages"]) <= 2 and "manage(" in outcome["messages"][0]
    assert outcome["peak"] <= outcome["totals"][-1]
    assert outcome["reported"] == pytest.approx(outcome["peak"], abs=16 * MiB)
