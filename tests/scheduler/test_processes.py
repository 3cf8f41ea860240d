"""What only a whole process can show: `total`, a container's cap, long runs, and sudden death."""

import contextlib
import os
import signal
import sys
from pathlib import Path

import pytest
import torch

from tests.scheduler.launch import result_of, run
from tests.support import MiB

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_total_follows_the_world():
    outcome = result_of("follows_the_world")
    total, error = outcome.pop("total"), outcome.pop("error")
    assert {name for name, (peak, _) in outcome.items() if peak > total} == set()
    held = {name: held for name, (_, held) in outcome.items()}
    assert held["first"] > 100 * MiB
    assert held["first"] > held["optimizer state"] > held["memory taken"] < held["memory given back"]
    assert "outside the scheduler's control" in error


def test_total_holds_when_memory_is_taken_during_a_step_that_repeats(tmp_path):
    offloaded_before, offloaded, spare_bytes = result_of("squeezed_after_steady_steps", tmp_path)
    assert offloaded > offloaded_before == 0
    assert spare_bytes >= 0


@pytest.fixture
def memory_cap():
    """A function that moves its process into a new cgroup below this one, with little memory."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers in ("memory", ""):
            group = Path("/sys/fs/cgroup", controllers, path.lstrip("/"), f"recomputed-test-{os.getpid()}")
            with contextlib.suppress(OSError), contextlib.ExitStack() as made:
                group.mkdir()
                made.callback(group.rmdir)
                with open(group / ("memory.limit_in_bytes" if controllers else "memory.max"), "r+") as limit:
                    # A build of torch for CUDA takes that much more to import.
                    limit.write(str((640 if torch.version.cuda else 512) * MiB))
                yield lambda group=group: (group / "cgroup.procs").write_text(str(os.getpid()))
                return
    pytest.skip("cannot make a memory cgroup here")


def test_with_no_arguments_it_finishes_a_job_that_a_memory_cap_kills(memory_cap):
    plain = run("capped", "plain", preexec_fn=memory_cap)
    if plain.returncode == 0:
        pytest.skip("the plain job survives by swapping")
    assert plain.returncode == -signal.SIGKILL
    assert result_of("capped", "scheduled", preexec_fn=memory_cap) > 200 * MiB


def test_a_thousand_steps_with_changing_shapes_stay_flat():
    early, late = result_of("long_run")
    assert late.pop("resident") - early.pop("resident") < 2 * MiB
    assert late == early and early["spill files"]


def test_kill_9_leaves_no_file(tmp_path):
    finished = run("killed", tmp_path)
    assert finished.returncode == -signal.SIGKILL
    assert int(finished.stdout.split()[0]) > 0
    assert list(tmp_path.iterdir()) == []
