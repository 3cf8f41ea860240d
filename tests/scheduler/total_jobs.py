"""Jobs under `total`. Each has a process of its own, whose peak the kernel measures."""

import json
import os
import re
import sys
import threading
import warnings

import torch
import torch.nn.functional as F
from torch import nn

import recomputed
from examples.benchmarks.peak import resident_bytes, watch_peak
from recomputed import BudgetError, MemoryBudget, RecomputeScheduler
from recomputed._step import slowdown
from tests.models import Stack
from tests.support import MiB

CPU = torch.device("cpu")


class LanguageModel(nn.Module):
    """At 512 rows its logits take 32 MiB, and the plain step has three such tensors at once."""

    def __init__(self):
        super().__init__()
        self.body, self.head = Stack(layers=12).layers, nn.Linear(64, 16384)

    def forward(self, rows):
        # `cross_entropy` would run in chunks.
        return F.nll_loss(self.head(self.body(torch.randn(rows, 64))).log_softmax(1), torch.arange(rows))


def warmed_up(model):
    with RecomputeScheduler("100%"):
        model(8).backward()
    return model


def attempt(scheduler, step):
    """The peak of one step, and its `BudgetError` or `None`."""
    failure = None
    with watch_peak(CPU) as peak:
        try:
            with scheduler:
                step()
        except BudgetError as error:
            failure = error.with_traceback(None)
    return peak.highest_bytes, failure


def around_the_logits():
    model = warmed_up(LanguageModel())
    outcomes, idle = [], resident_bytes()
    for mib in (20, 50, 85, 125, 200):
        scheduler = RecomputeScheduler(idle + mib * MiB)
        for _ in range(5):
            peak, error = attempt(scheduler, lambda: model(512).backward())
            outcomes.append([mib, peak - idle, error and str(error)])
    return outcomes


def with_large_masks(disk):
    """The masks take 24 MiB each, and it is the scheduler that allocates them for a replay or a read."""
    model = warmed_up(Stack(layers=4, width=16))
    for layer in model.layers:
        layer[1] = nn.Dropout()
    outcomes = []
    for mib in (125, 155, 185):
        total = resident_bytes() + mib * MiB
        scheduler = RecomputeScheduler(MemoryBudget(total=total, disk=disk))
        for _ in range(3):
            peak, error = attempt(scheduler, lambda: model(3 * 2**17).backward())
            outcomes.append([peak - total, error is None])
    return outcomes


def following_advice():
    model = warmed_up(LanguageModel())
    totals = [resident_bytes() // 2]
    while error := attempt(RecomputeScheduler(totals[-1]), lambda: model(512).backward())[1]:
        totals.append(error.needed_bytes)
    return totals, resident_bytes() + 125 * MiB


def with_an_optimizer(spare_mib):
    model = nn.Sequential(nn.Embedding(16384, 512), nn.Linear(512, 512), nn.GELU())
    optimizer = torch.optim.AdamW(model.parameters())
    warmed_up(Stack())
    scheduler = RecomputeScheduler(resident_bytes() + int(spare_mib) * MiB)
    with warnings.catch_warnings(record=True, action="always") as caught, watch_peak(CPU) as whole:
        for batch in torch.randint(16384, (3, 1024)):
            with scheduler:
                model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    last_peak, _ = attempt(scheduler, lambda: model(batch).square().mean().backward())
    return {
        "warnings": [[each.filename, str(each.message)] for each in caught],
        "peak": whole.highest_bytes,
        "last peak": last_peak,
        "weights": sum(weight.nbytes for weight in model.parameters()),
        "report": scheduler.report().to_dict(),
    }


def thrashing():
    slowdown._NOTABLE_OPS = 0
    model = warmed_up(Stack(layers=48, width=32))
    total = resident_bytes() + 20 * MiB

    def said_under(total):
        scheduler = RecomputeScheduler(total)
        with warnings.catch_warnings(record=True, action="always") as caught:
            for _ in range(2):
                with scheduler:
                    model(16384).backward()
        return [str(each.message) for each in caught]

    while True:
        try:
            said = said_under(total)
            break
        except BudgetError:
            total += 2 * MiB
    return said, said_under(re.search(r"total=(\S+ MiB)", said[0])[1])


def after_a_spike():
    model = warmed_up(Stack(layers=12, width=16))
    scheduler, outcomes = RecomputeScheduler(resident_bytes() + 80 * MiB), []
    for rows in [2**14] * 4 + [2**17, 2**19] + [2**14] * 10:
        _, error = attempt(scheduler, lambda rows=rows: model(rows).backward())
        outcomes.append("error" if error else scheduler.report().recomputed_bytes)
    return outcomes


def on_a_view_of_a_dataset():
    layers, data = warmed_up(Stack(layers=12)).layers, torch.ones(2**20, 64)
    scheduler = RecomputeScheduler(resident_bytes() + 80 * MiB)
    for batch in data.split(4096)[:4]:
        with scheduler:
            layers(batch).sum().backward()
    return scheduler.report().recomputed_bytes


def beside_others():
    """What a data loader's thread and its forked worker can allocate while a step is at its cap."""
    model, sums = warmed_up(Stack()), []
    scheduler = RecomputeScheduler(resident_bytes() + 40 * MiB)

    def load():
        sums.append(torch.ones(100 * MiB, dtype=torch.uint8).count_nonzero().item())

    with warnings.catch_warnings(record=True, action="always") as caught, scheduler:
        loss = model(1024)
        thread = threading.Thread(target=load)
        thread.start()
        thread.join()
        if not (child := os.fork()):
            torch.set_num_threads(1)
            load()
            os._exit(len(sums))
        _, status = os.waitpid(child, 0)
        loss.backward()
    load()
    return sums, os.waitstatus_to_exitcode(status), [str(each.message) for each in caught]


def estimated():
    model = warmed_up(Stack(layers=32, width=128))

    def step():
        model(2048).backward()

    with watch_peak(CPU) as peak:
        found = recomputed.estimate(step)
    least = found.least_total_bytes
    return {
        "plain": found.plain_activation_bytes,
        "estimate's peak": peak.above_idle_bytes,
        "least": least,
        "peak": attempt(RecomputeScheduler(least), step),
        "fits in less": attempt(RecomputeScheduler(int(least / 1.15)), step)[1] is None,
    }


def _whole_loop(model, optimizer, scheduler, microbatches=1):
    """Its peak, and its `BudgetError` or `None`."""
    optimizer.state.clear()
    optimizer.zero_grad()
    with watch_peak(CPU) as peak:
        try:
            for _ in range(2):
                for _ in range(microbatches):
                    with scheduler:
                        model(64).backward()
                optimizer.step()
                optimizer.zero_grad()
        except BudgetError as error:
            return peak.highest_bytes, error.with_traceback(None)
    return peak.highest_bytes, None


def with_large_state():
    """The weights take 48 MiB, and AdamW has yet to make its moments."""
    warnings.simplefilter("ignore")
    model = warmed_up(Stack(layers=12, width=1024))
    model.zero_grad()
    optimizer = torch.optim.AdamW(model.parameters())
    totals, messages = [resident_bytes() + 16 * MiB], []
    least = recomputed.estimate(lambda: model(64).backward()).least_total_bytes
    peak, error = _whole_loop(model, optimizer, RecomputeScheduler(least))
    outcome = {"least": least, "peak at the least": peak, "error at the least": error}
    while (tried := _whole_loop(model, optimizer, scheduler := RecomputeScheduler(totals[-1]), 2))[1]:
        totals.append(tried[1].needed_bytes)
        messages.append(str(tried[1]))
    reported = scheduler.report().peak_total_bytes
    return outcome | {"totals": totals, "messages": messages, "peak": tried[0], "reported": reported}


if __name__ == "__main__":
    torch.manual_seed(0)
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:]), default=str))
