"""Whole loops under a real `total`. Each has a process of its own, whose peak the kernel measures."""

import asyncio
import functools
import gc
import hashlib
import json
import resource
import signal
import sys
import warnings
from pathlib import Path

import psutil
import torch

import offload
import recomputed
from examples.benchmarks.peak import resident_bytes, watch_peak
from recomputed import BudgetError, MemoryBudget, RecomputeScheduler
from tests.managed.loops import Loop, Net, adamw, offloaded_bytes, start
from tests.managed.optimizers import ScheduleFree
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


def accumulating():
    """What a loop of four micro-batches has written: by the kernel's count, and by the report's."""
    loop, idle = warm_loop()
    manage(loop, idle - 16 * MiB)
    for _ in range(2):
        before = psutil.Process().io_counters().write_chars
        for _ in range(4):
            with loop.block:
                loop.model(16).backward()
        loop.optimizer.step()
        loop.optimizer.zero_grad()
    return psutil.Process().io_counters().write_chars - before, loop.block.report().disk_written_bytes


def _peak_over(total_bytes, program):
    with watch_peak(CPU) as peak:
        result = program()
    return (peak.highest_bytes - total_bytes) / MiB, result


def _two_forwards(loop):
    with loop.block:
        (loop.model(8) - loop.model(8) + loop.model(8)).backward()
    loop.optimizer.step()


def _awaited(loop):
    with loop.block:
        loss = loop.model(8) - loop.model(8) + loop.model(8)
        is_plain = not isinstance(loop.block, RecomputeScheduler)
        loss.backward() if is_plain else asyncio.run(loop.block.backward(loss))
    loop.optimizer.step()


def _under_autocast(loop):
    with torch.autocast("cpu"), torch.no_grad():
        loop.model(8)
    for forwards in (1, 2):
        with loop.block:
            with torch.autocast("cpu"):
                loss = sum(loop.model(8) for _ in range(forwards))
            loss.backward()
        loop.optimizer.step()
        loop.optimizer.zero_grad()


def _with_another_optimizer(loop):
    loop.optimizer = ScheduleFree(loop.model.parameters(), foreach=True)
    if isinstance(loop.block, RecomputeScheduler):
        loop.block.manage(loop.optimizer)
    loop.step(2)


RECIPES = {
    "two forwards": _two_forwards,
    "awaited": _awaited,
    "autocast": _under_autocast,
    "another optimizer": _with_another_optimizer,
}


def recipes():
    """With room for a third of the weights: how far each is past `total`, and whether it is exact."""
    outcomes = {}
    for name, recipe in RECIPES.items():
        recipe(plain := warm_loop()[0])
        expected = digest(plain)
        del plain
        loop, idle = warm_loop()
        manage(loop, total := idle - 40 * MiB)
        outcomes[name] = _peak_over(total, functools.partial(recipe, loop))[0], digest(loop) == expected
        del loop
    return outcomes


def life(folder, how):
    """From loading to resuming, with room for under half of the weights."""
    first, later = Path(folder, "first.pt"), Path(folder, "later.pt")
    plain = warm_loop()[0]
    torch.save(plain.model.state_dict(), first)
    torch.manual_seed(1)
    plain.model.double()
    plain.step(2)
    expected, before = digest(plain), first.read_bytes()
    del plain
    offload.device_for(CPU).trim()
    total = resident_bytes() + 56 * MiB

    def begin():
        with torch.device("meta"):
            model = LARGE()
        if how == "mapped":
            model.load_state_dict(torch.load(first, mmap=True), assign=True)
        else:
            model.to_empty(device="cpu")
        model.head.weight = model.embedding.weight
        model.layers[1].requires_grad_(False)
        scheduler = RecomputeScheduler(MemoryBudget(total=total, disk="1GiB"))
        scheduler.manage(model)
        if how == "filled":
            model.load_state_dict(torch.load(first, mmap=True))
        with torch.no_grad():
            model(8)
        scheduler.manage(optimizer := adamw(model.double().parameters()))
        return Loop(model, optimizer, scheduler, rows=16)

    def program():
        loop = begin()
        torch.manual_seed(1)
        loop.step()
        torch.save([loop.model.state_dict(), loop.optimizer.state_dict(), torch.get_rng_state()], later)
        del loop
        gc.collect()
        loop = begin()
        for load, saved in zip(
            (loop.model.load_state_dict, loop.optimizer.load_state_dict, torch.set_rng_state),
            torch.load(later, mmap=True),
            strict=True,
        ):
            load(saved)
        later.write_bytes(b"")  # As the next checkpoint would begin.
        loop.step()
        return loop

    over_mib, loop = _peak_over(total, program)
    loop.block.close()
    return over_mib, digest(loop) == expected, first.read_bytes() == before


if __name__ == "__main__":
    warnings.simplefilter("error", RuntimeWarning)
    warnings.filterwarnings("ignore", "The budget slows")
    if sys.argv[1] in ("life", "recipes"):  # They give their peaks.
        warnings.filterwarnings("ignore", "The process reached")
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
