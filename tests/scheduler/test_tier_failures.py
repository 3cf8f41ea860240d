"""What a scheduler says about a disk that fails, and what it does once the disk works again."""

import contextlib
import errno
import warnings

import pytest

from offload import OffloadError
from recomputed import BudgetError
from recomputed import CheckpointPolicy as Policy
from tests.models import Stack, train
from tests.offload.faults import failing, short
from tests.scheduler.test_faults import TENSOR, opaque_step, spilling, warned_once
from tests.support import always, assert_exact, outcome, scheduler_with

pytestmark = pytest.mark.filterwarnings("ignore:Offloading has stopped short")

SETTLING_STEPS = 6
WRITE_FAULTS = {
    "Input/output error": lambda: failing("write"),
    "No space left": lambda: failing("write", errno.ENOSPC),
    "were transferred": lambda: short("write"),
}
ADVISES_A_TIER = "(host=, disk=)"


@pytest.fixture
def model():
    return Stack(layers=16)


@contextlib.contextmanager
def settled(model, step, policy=Policy.PREFER_CPU_OFFLOAD):
    """A scheduler whose steps offload, and go by `path`."""
    with contextlib.closing(spilling(policy=policy)) as scheduler:
        report = assert_exact(model, step, scheduler, SETTLING_STEPS)
        assert report.offloaded_bytes
        yield scheduler


def saved_bytes_in(report):
    return report.kept_bytes + report.recomputed_bytes + report.offloaded_bytes


@pytest.mark.parametrize("fault", WRITE_FAULTS.values(), ids=WRITE_FAULTS)
def test_a_write_that_failed_is_not_reported_as_offloaded(model, fault):
    with settled(model, train(128)) as scheduler:
        before = scheduler.report()
        with fault():
            report = assert_exact(model, train(128), scheduler)
    assert report.offloaded_bytes == report.disk_written_bytes == 0
    assert not any(module.offloaded_bytes for module in report.modules)
    assert saved_bytes_in(report) == saved_bytes_in(before)


def test_the_writes_before_a_failure_still_count(model):
    with settled(model, train(128)) as scheduler, failing("write", after=1):
        report = assert_exact(model, train(128), scheduler)
    assert report.offloaded_bytes == report.disk_written_bytes > 0


@pytest.mark.parametrize("cause", WRITE_FAULTS)
def test_a_budget_error_names_the_failure_and_advises_no_tier(model, cause):
    with settled(model, opaque_step) as scheduler, WRITE_FAULTS[cause]():
        for _ in range(3):  # One meets the fault, one tries the disk again, and one waits.
            with pytest.raises(BudgetError, match=f"Offloading has failed: .*{cause}") as caught:
                outcome(model, opaque_step, scheduler)
            assert ADVISES_A_TIER not in str(caught.value)


@pytest.mark.parametrize("disk", [0, 2 * TENSOR])
def test_a_budget_error_advises_a_tier_only_where_there_is_none(model, disk):
    with pytest.raises(BudgetError) as caught:
        outcome(model, opaque_step, spilling(disk=disk))
    assert (ADVISES_A_TIER in str(caught.value)) == (not disk)
    assert "has failed" not in str(caught.value)


@pytest.mark.parametrize("step", [train(128), opaque_step], ids=["could recompute", "needs the disk"])
def test_a_disk_that_recovers_is_used_again_and_each_outage_warns_once(model, step):
    with settled(model, step) as scheduler:
        before = scheduler.report()
        for _ in range(2):
            with warned_once(), failing("write"):
                for _ in range(2):
                    with contextlib.suppress(BudgetError):
                        assert not assert_exact(model, step, scheduler).offloaded_bytes
            with warnings.catch_warnings(action="error"):
                for _ in range(16):  # More than the longest wait that four failed steps can lead to.
                    with contextlib.suppress(BudgetError):
                        outcome(model, step, scheduler)
                report = assert_exact(model, step, scheduler)
            assert report.disk_written_bytes and report.offloaded_bytes == before.offloaded_bytes


def test_a_budget_error_says_that_the_tiers_are_full(model):
    with pytest.raises(BudgetError, match=r"The tiers are full.*raise host or disk"):
        outcome(model, opaque_step, spilling(disk=2 * TENSOR))


def test_the_report_advises_no_tier_while_its_own_has_failed(model):
    scheduler = scheduler_with(disk="1GiB", policy=always(Policy.PREFER_CPU_OFFLOAD))

    with failing("grow", errno.ENOSPC):
        report = assert_exact(model, opaque_step, scheduler, steps=2)
    assert "no recorded op can rebuild" in report.floor_cause
    assert "No space left" in report.floor_remedy and "add a tier" not in report.floor_remedy


def test_must_offload_is_refused_for_as_long_as_the_disk_fails(model):
    scheduler = scheduler_with(disk="1GiB", policy=always(Policy.MUST_CPU_OFFLOAD))
    with failing("grow", errno.ENOSPC):
        with contextlib.suppress(OffloadError):  # The first step may end before its first write does.
            outcome(model, train(128), scheduler)
        for _ in range(3):
            with pytest.raises(OffloadError, match=r"MUST_CPU_OFFLOAD.*No space left"):
                outcome(model, train(128), scheduler)
