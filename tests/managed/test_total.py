"""`total` covers the whole loop, and state moves only as far as it must. The jobs are in `jobs.py`."""

import functools
import sys

import pytest

from tests.scheduler import launch
from tests.support import MiB

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs the pool")

result_of = functools.partial(launch.result_of, module="tests.managed.jobs")


def test_the_peak_holds_and_optimizer_state_goes_first_then_gradients_then_weights():
    headrooms = 400, 130, 50, -16
    plain, *managed = result_of("under", "plain", *headrooms)
    assert {outcome["weights"] for outcome in managed} == {plain["weights"]}
    assert plain["peak"] > 3 * 63
    for mib, outcome in zip(headrooms, managed, strict=True):
        assert outcome["after manage"] <= outcome["peak"] <= mib
    moved = [[nbytes > 0 for nbytes in outcome["offloaded"]] for outcome in managed]
    assert moved == [[False, False, False], [True, False, False], [True, True, False], [True, True, True]]
    assert managed[0]["written"] == 0 and managed[1]["offloaded"][0] < 2 * 63


def test_a_loop_that_cannot_fit_is_refused_before_anything_moves():
    (no_tier, small, full), is_whole = result_of("refused")
    assert "126 MiB for optimizer state" in no_tier and 'add disk="' in no_tier
    assert 'only 16 MiB of their tier: raise it to disk="' in small
    assert "File too large" in full and "disk_dir" in full
    assert is_whole


def test_each_total_of_the_estimate_fits_and_moves_no_more_than_it_says():
    text, outcomes = result_of("estimated")
    assert "With manage()" in text and "written each step" in text
    assert [expected for expected, _ in outcomes][::-1] == [
        [0, 0, 0],
        [126 * MiB, 0, 0],
        [126 * MiB, 63 * MiB, 0],
        [126 * MiB, 63 * MiB, 64 * MiB],
    ]
    for expected, actual in outcomes:
        assert all(a <= e for a, e in zip(actual, expected, strict=True))


def test_real_recipes_fit_where_the_plain_one_does():
    for name, (over_mib, is_exact) in result_of("recipes").items():
        # Nothing caps the evaluation that comes before the first block.
        assert is_exact and over_mib <= 4 * (name == "autocast"), name


@pytest.mark.parametrize("how", ["mapped", "filled"])
def test_a_model_that_never_fits_is_loaded_converted_trained_saved_and_resumed(how, tmp_path):
    over_mib, is_exact, is_checkpoint_unwritten = result_of("life", tmp_path, how)
    assert is_exact and is_checkpoint_unwritten
    assert over_mib <= 4  # Nothing caps the evaluation that comes before the first block.


def test_the_report_has_all_that_a_loop_with_accumulation_writes():
    written_bytes, reported_bytes = result_of("accumulating")
    assert reported_bytes == pytest.approx(written_bytes, rel=0.1) and written_bytes > 100 * MiB
