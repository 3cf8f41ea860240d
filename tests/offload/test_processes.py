"""Forks, exits and kills, each in a process of its own."""

import signal
import subprocess
import sys
from pathlib import Path

PRELUDE = """
import gc, os, signal, sys
import pytest, torch
from offload import OffloadError, Store, device_for
from tests.offload.faults import HeldDisk
from tests.offload.payloads import *
torch.set_num_threads(1)
cpu = device_for(torch.device("cpu"))
store = Store(cpu, disk_bytes=MiB, disk_dir=sys.argv[1])
"""

FORK_THEN_EXIT_UNCLOSED = """
cpu.used_bytes()
with HeldDisk() as disk:
    parcel = offload_payload(store, 64 * KiB)
    disk.wait_until_entered()
    pid = os.fork()
if pid == 0:
    open_files = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
    assert not any(sys.argv[1] in name for name in open_files)
    assert parcel.transfer.done() and not store.has_room(1)
    for call in (parcel.transfer.wait, lambda: store.start_reload(parcel), lambda: offload_payload(store, 1)):
        with pytest.raises(OffloadError, match="parent process"):
            call()
    parcel.transfer.cancel()
    store.close()
    del store, parcel
    gc.collect()
    before, ballast = cpu.used_bytes(), torch.ones(64 * MiB, dtype=torch.uint8)
    assert cpu.used_bytes() > before + 32 * MiB
    with Store(cpu, disk_bytes=MiB, disk_dir=sys.argv[1]) as own:
        assert_reloads(own, offload_payload(own, 64 * KiB, 1), 1)
    sys.exit(0)
assert os.waitpid(pid, 0)[1] == 0
assert_reloads(store, parcel)

paced = Store(cpu, disk_bytes=MiB, disk_bandwidth=1e-3)
never_written = offload_payload(paced, KiB)
"""

KILL = """
parcel = offload_payload(store, 64 * KiB)
parcel.transfer.wait()
os.kill(os.getpid(), signal.SIGKILL)
"""


def run(script, directory):
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", PRELUDE + script, str(directory)]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120)


def test_a_forked_child_is_harmless_and_an_open_store_does_not_delay_exit(tmp_path):
    result = run(FORK_THEN_EXIT_UNCLOSED, tmp_path)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr and "ResourceWarning" not in result.stderr


def test_a_killed_process_leaves_no_file(tmp_path):
    assert run(KILL, tmp_path).returncode == -signal.SIGKILL
    assert not list(tmp_path.iterdir())
