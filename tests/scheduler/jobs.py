"""Training jobs that each need a process of their own, because they measure it or are killed."""

import contextlib
import json
import os
import random
import signal
import sys
import threading

import psutil
import torch

from examples.benchmarks.peak import resident_bytes, watch_peak
from recomputed import BudgetError, MemoryBudget, RecomputeScheduler
from tests.models import Stack
from tests.support import KiB, MiB, offloading, scheduler_with

CPU = torch.device("cpu")


def wide_stack():
    """At 2,048 rows it saves 256 MiB, and its weights take 16 MiB."""
    torch.manual_seed(0)
    model = Stack(layers=64, width=256)
    for layer in model.layers:  # Vanishing gradients would be denormal, and slow.
        torch.nn.init.normal_(layer[0].weight, std=0.1)
    model(8).backward()
    torch.compiler.disable(model.forward)  # An optimizer's first step imports the compiler.
    return model


def follows_the_world():
    model = wide_stack()
    total = resident_bytes() + 200 * MiB
    scheduler, optimizer = RecomputeScheduler(total), torch.optim.Adam(model.parameters())
    outcome, others = {"total": total}, []

    def phase(name, rows):
        with watch_peak(CPU) as peak:
            for _ in range(2):
                with scheduler:
                    model(rows).backward()
        outcome[name] = peak.highest_bytes, scheduler.report().peak_activation_bytes

    phase("first", 2048)
    optimizer.step()
    phase("optimizer state", 2048)
    phase("twice as long", 4096)
    others.append(torch.ones(50 * MiB, dtype=torch.uint8))
    phase("memory taken", 2048)
    others.append(torch.ones(200 * MiB, dtype=torch.uint8))
    try:
        phase("too much taken", 2048)
    except BudgetError as error:
        outcome["error"] = str(error)
    others.clear()
    with scheduler:  # malloc keeps what was freed, until this step has it returned.
        model(8).backward()
    phase("memory given back", 2048)
    return outcome


def squeezed_after_steady_steps(directory):
    model = wide_stack()
    total = resident_bytes() + 400 * MiB
    scheduler = RecomputeScheduler(MemoryBudget(total=total, disk="1GiB", disk_dir=directory))
    for _ in range(6):
        with scheduler:
            model(1024).backward()
    offloaded_before, others = scheduler.report().offloaded_bytes, []

    def take_memory(*_):
        others.append(torch.ones(10 * MiB, dtype=torch.uint8))

    for layer in model.layers[32:]:
        layer.register_forward_hook(take_memory)
    with watch_peak(CPU) as peak, scheduler:
        model(1024).backward()
    return offloaded_before, scheduler.report().offloaded_bytes, total - peak.highest_bytes


def capped(method):
    model = wide_stack()
    scheduler = RecomputeScheduler() if method == "scheduled" else contextlib.nullcontext()
    for _ in range(2):
        with scheduler:
            model(4096).backward()
    return scheduler.report().recomputed_bytes if method == "scheduled" else 0


def long_run():
    model, rng, process = Stack(layers=4), random.Random(0), psutil.Process()
    scheduler = RecomputeScheduler(MemoryBudget(activations=200 * KiB, disk="1GiB"))
    policies = [offloading(), scheduler_with(200 * KiB)]
    samples = []
    for step in range(1, 1001):
        for each in (scheduler, policies[step % 2]):
            with each:
                x = torch.randn(rng.randrange(32, 160), 64)
                model.layers[: rng.randrange(3, 5)](x).sum().backward()
        if step in (300, 1000):
            samples.append(
                {
                    "resident": process.memory_info().rss,
                    "threads": threading.active_count(),
                    "descriptors": process.num_fds(),
                    "spill files": sum(os.stat(path).st_size for path in _unnamed_files()),
                }
            )
    return samples


def _unnamed_files():
    paths = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
    return [path for path in paths if os.path.exists(path) and os.readlink(path).endswith("(deleted)")]


def killed(directory):
    with RecomputeScheduler(
        MemoryBudget(activations=200 * KiB, disk="1GiB", disk_dir=directory)
    ) as scheduler:
        loss = Stack(layers=32)()
        print(scheduler.report().offloaded_bytes, loss.item(), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
