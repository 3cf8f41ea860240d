"""What the machine allows: cgroups, ranks, memory and directories."""

import errno
import types

import psutil
import pytest
import torch

from offload import cgroup, device_for, directory, host_memory, ranks
from tests.offload.payloads import MiB

V2_MOUNT = "30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n"


def tree(root, groups, mounts, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.fixture
def no_launcher(monkeypatch):
    for name in ranks._VARIABLES:
        monkeypatch.delenv(name, raising=False)


def test_v2_takes_the_tightest_ancestor_and_discounts_page_cache(tmp_path):
    files = {
        "job/memory.max": 1000,
        "job/memory.current": 900,
        "job/memory.stat": "anon 500\nfile 400\nshmem 100\ninactive_file 200\nactive_file 100",
        "job/step/memory.max": "max",
        "job/step/task/memory.max": 800,
        "job/step/task/memory.current": 100,
    }
    assert cgroup.headroom_bytes(tree(tmp_path, "0::/job/step/task", V2_MOUNT, files)) == 400
    assert cgroup.limit_bytes(tmp_path) == 800


def test_v2_counts_the_throttling_limit(tmp_path):
    files = {"memory.max": "max", "memory.high": 500, "memory.current": 600}
    assert cgroup.headroom_bytes(tree(tmp_path, "0::/", V2_MOUNT, files)) == 0


@pytest.mark.parametrize(("limit", "expected"), [(1000, 700), (9223372036854771712, None)])
def test_v1_in_a_container_that_is_told_the_hosts_name_for_its_group(tmp_path, limit, expected):
    groups = "5:cpu,cpuacct:/other\n4:memory:/docker/abc\n0::/"
    mounts = "35 30 0:31 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory"
    files = {
        "memory/memory.limit_in_bytes": limit,
        "memory/memory.usage_in_bytes": 400,
        "memory/memory.stat": "inactive_file 7\ntotal_inactive_file 100",
    }
    assert cgroup.headroom_bytes(tree(tmp_path, groups, mounts, files)) == expected


def test_missing_or_garbled_files_mean_no_limit(tmp_path):
    assert cgroup.headroom_bytes(tmp_path) is None
    assert cgroup.headroom_bytes(tree(tmp_path, "0::/\n?", V2_MOUNT + "?", {"memory.max": "?"})) is None


@pytest.mark.parametrize(
    ("name", "value", "share"),
    [
        ("LOCAL_WORLD_SIZE", "4", 150),
        ("SLURM_STEP_TASKS_PER_NODE", "2(x3),1", 300),
        ("LOCAL_WORLD_SIZE", "0", 600),
    ],
)
def test_ranks_share_what_is_available(monkeypatch, no_launcher, name, value, share):
    monkeypatch.setenv(name, value)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=1000))
    monkeypatch.setattr(cgroup, "headroom_bytes", lambda: 600)
    monkeypatch.setattr("shutil.disk_usage", lambda path: types.SimpleNamespace(free=600))
    assert host_memory.available_host_bytes() == directory.free_bytes(".") == share


def test_without_a_launcher_the_world_is_taken_to_be_local(monkeypatch, no_launcher):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 8)
    assert ranks.local_ranks() == 8


def test_a_device_reports_its_memory(device):
    found = device_for(device)
    assert found is device_for(device)
    found.trim()
    before, ballast = found.used_bytes(), torch.ones(64 * MiB, dtype=torch.uint8, device=device)
    assert before + ballast.nbytes // 2 < found.used_bytes() < found.capacity_bytes()
    assert device_for(torch.device("meta")) is None


def test_the_resident_set_is_known_without_proc(monkeypatch):
    expected = host_memory.resident_bytes()
    monkeypatch.setattr("os.pread", lambda *args: b"")
    assert host_memory.resident_bytes() == pytest.approx(expected, rel=0.1)


def test_a_directory_must_exist_and_take_files(tmp_path, monkeypatch):
    def refuse(**kwargs):
        raise OSError(errno.EROFS, "Read-only file system")

    directory.check_directory(tmp_path)
    (tmp_path / "file").touch()
    monkeypatch.setattr("tempfile.TemporaryFile", refuse)
    for name, message in [("none", "does not exist"), ("file", "not a directory"), (".", "not writable")]:
        with pytest.raises(ValueError, match=message):
            directory.check_directory(tmp_path / name)


def test_the_default_directory_avoids_ram(tmp_path, monkeypatch):
    mounts = [
        ("/", "ext4"),
        (str(tmp_path), "ext4"),
        (str(tmp_path), "tmpfs"),
        (str(tmp_path / "ssd"), "xfs"),
    ]
    table = [types.SimpleNamespace(device="", mountpoint=point, fstype=kind) for point, kind in mounts]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: table)
    monkeypatch.setattr("tempfile.gettempdir", lambda: str(tmp_path))
    assert directory.is_ram_backed(tmp_path / "ssd2")
    assert not directory.is_ram_backed(tmp_path / "ssd" / "below")
    assert not directory.is_ram_backed(directory.default_directory())
