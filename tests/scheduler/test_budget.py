import dataclasses
import os

import pytest

from offload import directory
from recomputed import MemoryBudget, RecomputeScheduler

GiB = 2**30


@pytest.mark.parametrize(
    ("given", "nbytes"),
    [
        (4096, 4096),
        (8e9, 8 * 10**9),
        ("8GiB", 8 * GiB),
        ("8 gb", 8 * 10**9),
        ("1.5G", 3 * GiB // 2),
        (" 512 mib ", GiB // 2),
        ("1e9", 10**9),
        ("100 bytes", 100),
        ("0", 0),
    ],
)
def test_sizes_are_read_as_people_type_them(given, nbytes):
    assert MemoryBudget(activations=given).activations == nbytes


@pytest.mark.parametrize("field", ["total", "activations", "host", "disk", "disk_bandwidth"])
@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (-1, "negative"),
        ("-2GiB", "negative"),
        ("lots", "not a size"),
        ("", "not a size"),
        ("8 GiB of RAM", "not a size"),
        ("8", "ambiguous"),
        ("1,5GB", "ambiguous"),
        (0.8, "ambiguous"),
        (float("nan"), "ambiguous"),
        (float("inf"), "ambiguous"),
    ],
)
def test_a_bad_size_names_its_field(field, given, cause):
    with pytest.raises(ValueError, match=f"^{field}=.* {cause}"):
        MemoryBudget(**{field: given})


@pytest.mark.parametrize("given", [True, [8], b"8GiB"])
def test_a_size_of_the_wrong_type(given):
    with pytest.raises(TypeError, match=r"^total=.*not a size"):
        RecomputeScheduler(given)


@pytest.mark.parametrize("given", ["0%", "101%"])
def test_a_share_out_of_range(given):
    with pytest.raises(ValueError, match=r"^total=.*out of range"):
        MemoryBudget(total=given)


@pytest.mark.parametrize("field", ["total", "disk_bandwidth"])
def test_a_zero_that_could_never_work(field):
    with pytest.raises(ValueError, match=f"^{field}=0"):
        MemoryBudget(**{field: 0})


def test_a_rate():
    assert MemoryBudget(disk_bandwidth="200MB/s").disk_bandwidth == 200 * 10**6


def test_total_has_a_default_only_when_nothing_else_limits():
    assert RecomputeScheduler().budget == MemoryBudget(total="90%", disk=0)
    assert MemoryBudget(activations="1GiB").total is None
    assert RecomputeScheduler("20GiB").budget.total == 20 * GiB


def test_a_budget_is_frozen_and_can_be_copied_with_changes():
    budget = MemoryBudget(total="80%", activations="100 bytes")
    with pytest.raises(dataclasses.FrozenInstanceError):
        budget.total = 1
    assert dataclasses.replace(budget, host="1GiB") == MemoryBudget(total="80%", activations=100, host=GiB)


def test_a_missing_directory(tmp_path):
    with pytest.raises(ValueError, match=r"^disk_dir.*missing"):
        MemoryBudget(disk="1GiB", disk_dir=tmp_path / "missing")


@pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="needs a directory that even root cannot write")
def test_a_read_only_directory():
    with pytest.raises(ValueError, match=r"^disk_dir.*/proc/self"):
        MemoryBudget(disk="1GiB", disk_dir="/proc/self")


@pytest.mark.skipif(not directory.is_ram_backed("/dev/shm"), reason="needs a tmpfs")
def test_a_ram_backed_directory_warns_at_the_callers_line():
    with pytest.warns(UserWarning, match="saves no memory") as caught:
        MemoryBudget(disk="1GiB", disk_dir="/dev/shm")
    assert caught[0].filename == __file__


@pytest.mark.parametrize("option", ["policy", "side_stream"])
def test_a_bad_option_names_itself(option):
    with pytest.raises(TypeError, match=f"^{option} must"):
        RecomputeScheduler(**{option: "yes"})
