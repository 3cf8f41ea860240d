import dataclasses
import os
import types

import psutil
import pytest
import torch

from offload import cgroup, directory
from recomputed import MemoryBudget, RecomputeScheduler
from recomputed._budget import slips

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
    assert MemoryBudget(disk="1GiB", disk_bandwidth="200MB/s").disk_bandwidth == 200 * 10**6


def test_total_has_a_default_only_when_nothing_else_limits():
    assert RecomputeScheduler().budget == MemoryBudget(total="90%", disk=0)
    assert MemoryBudget(activations="1GiB").total is None
    assert RecomputeScheduler("1GiB").budget.total == GiB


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


@pytest.fixture
def machine(monkeypatch):
    """16 GiB of RAM, no container and no GPU."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(total=16 * GiB))
    monkeypatch.setattr(cgroup, "limit_bytes", lambda: None)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"disk": "1GiB", "disk_bandwidth": 200}, "disk_bandwidth=200 means 200 bytes a second.*'200MB/s'"),
        ({"disk": "1GiB", "disk_bandwidth": 3e3}, "disk_bandwidth=3000.0 means 3000 bytes a second"),
        ({"disk": 50}, "disk=50 means 50 bytes.*'50GiB'"),
        ({"disk": 50_000}, "disk=50000 means 50000 bytes.*'50000MiB'"),
        ({"total": 81_920}, "total=81920 means 81920 bytes"),
        ({"activations": 8}, "activations=8 means 8 bytes"),
        ({"host": 16}, "host=16 means 16 bytes"),
        ({"total": "17GiB"}, "total='17GiB' is 17 GiB.* 16 GiB"),
        ({"host": "1TB"}, "host='1TB' is .* 16 GiB"),
        ({"disk_dir": "."}, r"disk_dir='\.' has no effect.*disk="),
        ({"disk_bandwidth": "1GB/s"}, "disk_bandwidth='1GB/s' has no effect.*disk="),
        ({"disk": "1GiB", "disk_dir": ""}, "disk_dir='' is empty.*working directory"),
    ],
)
def test_a_slip_warns_once_at_the_callers_line(machine, monkeypatch, fields, message):
    monkeypatch.setattr(directory, "is_ram_backed", lambda path: False)
    with pytest.warns(UserWarning, match=f"^{message}") as caught:
        MemoryBudget(**fields)
    assert [warning.filename for warning in caught] == [__file__]


def test_a_slip_in_a_schedulers_size_points_at_the_caller_and_is_used_as_given(machine):
    with pytest.warns(UserWarning, match="^total=24 means") as caught:
        assert RecomputeScheduler(24).budget.total == 24
    assert caught[0].filename == __file__


def test_what_may_be_meant_does_not_warn(machine):
    budget = MemoryBudget(total="16GiB", activations="1TiB", host=0, disk="50 bytes", disk_bandwidth="1KB/s")
    assert (budget.disk, budget.disk_bandwidth) == (50, 1000)


def test_a_containers_limit_is_the_machines_memory(machine, monkeypatch):
    monkeypatch.setattr(cgroup, "limit_bytes", lambda: 4 * GiB)
    with pytest.warns(UserWarning, match="^total='8GiB'.* 4 GiB"):
        MemoryBudget(total="8GiB")


def test_total_may_be_a_gpus_memory_and_cuda_is_not_asked_before_it_is_initialised(machine, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(slips, "_GPU_DRIVERS", [os.devnull])
    for name in ("is_available", "device_count", "get_device_properties"):
        monkeypatch.setattr(torch.cuda, name, lambda *args: pytest.fail("this can initialise CUDA"))
    assert MemoryBudget(total="140GiB").total == 140 * GiB
    with pytest.warns(UserWarning, match="^total='80TiB'"):
        MemoryBudget(total="80TiB")

    gpus = [types.SimpleNamespace(total_memory=size * GiB) for size in (24, 80)]
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", gpus.__len__)
    monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)
    assert MemoryBudget(total="80GiB").total == 80 * GiB
    with pytest.warns(UserWarning, match="^total='140GiB'.* 80 GiB"):
        MemoryBudget(total="140GiB")


@pytest.mark.parametrize("option", ["policy", "side_stream"])
def test_a_bad_option_names_itself(option):
    with pytest.raises(TypeError, match=f"^{option} must"):
        RecomputeScheduler(**{option: "yes"})
