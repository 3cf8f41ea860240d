"""Whole loops under a real `total`. Each has a process of its own, whose peak the kernel measures."""

import functools
import hashlib
import json
import resource
import signal
import sys
import warnings

import torch

import offload
import recomputed
from recomputed import BudgetError, MemoryBudget, RecomputeScheduler
from recomputed._demo.peak import resident_bytes, watch_peak
from tests.managed.loops import Net, offloaded_bytes, start
from tests.support import MiB

CPU = torch.device("cpu")
#: 64 MiB of weights, a MiB each.
LARGE = functools.partial(Net, 63, 512)


def warm_loop():
    """Imports and the first use of each kernel are over, and all that they have freed has been returned."""
    warm = start(MemoryBudget(total="100%"), make_model=functools.partial(Net, 2, 512))
    warm.step(2)
    warm.block.close()
    loop = start(make_model=LARGE, rows=16)
    offload.device_for(CPU).trim()
    return loop, resident_bytes()


def manage(loop, total_bytes, disk="1GiB"):
    scheduler = RecomputeScheduler(MemoryBudget(total=total_bytes, disk=disk))
    scheduler.manage(loop.model, loop.optimizer)
    loop.block = scheduler


def digest(loop):
    found = hashlib.sha256()
    for weight in loop.model.parameters():
        found.update(weight.detach().numpy())
    return found.hexdigest()


def under(*headrooms_mib):
    outcomes = []
    for mib in headrooms_mib:
        loop, idle = warm_loop()
        if mib != "plain":
            manage(loop, idle + int(mib) * MiB)
        after_manage = resident_bytes() - idle
        with watch_peak(CPU) as peak:
            loop.step(3)
            with torch.no_grad():
                loop.model()
            loop.step(2)
        report = loop.block.report() if mib != "plain" else recomputed.Report()
        outcomes.append(
            {
                "after manage": after_manage / MiB,
                "peak": (peak.highest_bytes - idle) / MiB,
                "offloaded": [nbytes / MiB for nbytes in offloaded_bytes(report)],
                "written": report.disk_written_bytes / MiB,
                "weights": digest(loop),
            }
        )
        del loop
    return outcomes


def refused():
    """With no tier, too small a tier, and a disk that is full."""
    loop, idle = warm_loop()
    before, errors = digest(loop), []
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8 * MiB, resource.RLIM_INFINITY))
    for disk in (0, "16MiB", "1GiB"):
        try:
            manage(loop, idle + 40 * MiB, disk)
        except BudgetError as error:
            errors.append(str(error))
            advised = error.needed_bytes
    is_whole = digest(loop) == before
    manage(loop, advised, 0)
    loop.step(2)
    return errors, is_whole


def estimated():
    loop, _ = warm_loop()
    found = recomputed.estimate(lambda: loop.model(16).backward())
    outcomes = []
    for cost in reversed(found.managed_costs):
        manage(loop, cost.total_bytes + 8 * MiB)
        loop.step(3)
        outcomes.append([list(vars(cost).values())[1:4], offloaded_bytes(loop.block.report())])
        loop.block.close()
    return str(found), outcomes


if __name__ == "__main__":
    warnings.simplefilter("error", RuntimeWarning)
    warnings.filterwarnings("ignore", "The budget slows")
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
