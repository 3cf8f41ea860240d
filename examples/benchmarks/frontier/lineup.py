"""Which methods run on each workload."""

from __future__ import annotations

from dataclasses import dataclass

import recomputed
from examples.benchmarks.frontier.results import Family
from examples.benchmarks.measuring import PLAIN
from examples.benchmarks.methods import Checkpointed, Method, Plain, Scheduled
from examples.benchmarks.models import LAYERS
from examples.benchmarks.peak import MiB
from examples.benchmarks.peers import Compiled, PartlyCheckpointed
from examples.benchmarks.workload import Build

OWN_CHECKPOINT = f"recomputed.checkpoint {LAYERS}"
TORCH_CHECKPOINT = str(PartlyCheckpointed(full=LAYERS))
COMPILED_BASELINE = str(Compiled(1.0))


@dataclass(frozen=True)
class Entry:
    name: str
    family: Family
    method: Method
    #: The entry whose time and gradients this one is set against.
    baseline: str = PLAIN


_REFERENCE_BUDGETS = (
    {"activations": "32MiB", "disk": "2GiB"},
    # A link this slow hides about a fifth of the saved bytes, as a GPU's does.
    {"activations": "140MiB", "disk": "2GiB", "disk_bandwidth": "200MB/s"},
    {"activations": "224MiB"},
    {"activations": "48MiB"},
    {"activations": "1GiB"},
)

# Thirds of the layers that are checkpointed fully, and selectively.
_PEER_THIRDS = ((1, 0), (2, 0), (3, 0), (0, 3), (1, 2))
_MORE_LLAMA_THIRDS = ((0, 2), (2, 1))
# The share of the saved bytes that a scheduler may hold, and whether it has a disk.
_SHARES = ((0.125, True), (0.37, True), (0.25, False), (0.6, False))


def lineup(workload: str, build: Build, tiny: bool, compiled: bool) -> list[Entry]:
    entries = [Entry(PLAIN, Family.PLAIN, Plain())]
    for full, selective in _PEER_THIRDS + (_MORE_LLAMA_THIRDS if workload == "llama" else ()):
        peer = PartlyCheckpointed(full * LAYERS // 3, selective * LAYERS // 3)
        entries.append(Entry(str(peer), Family.SELECTIVE if selective else Family.CHECKPOINT, peer))
    if compiled:
        for method in map(Compiled, (1.0, 0.5, 0.2)):
            entries.append(Entry(str(method), Family.COMPILE, method, COMPILED_BASELINE))
    if workload == "llama":
        entries.append(Entry(OWN_CHECKPOINT, Family.OWN_CHECKPOINT, Checkpointed(recomputed.checkpoint)))

    if workload == "llama" and not tiny:
        schedulers = [Scheduled(budget) for budget in _REFERENCE_BUDGETS]
    else:
        saved_bytes = build().saved_bytes()
        schedulers = [_holding(share * saved_bytes, disk) for share, disk in _SHARES]
    for scheduler in schedulers:
        family = Family.SCHEDULER_WITH_DISK if "disk" in scheduler.budget else Family.SCHEDULER
        entries.append(Entry(str(scheduler), family, scheduler))
    return entries


def _holding(nbytes: float, disk: bool) -> Scheduled:
    size = f"{nbytes / MiB:.0f}MiB" if nbytes >= 10 * MiB else f"{nbytes / 1024:.0f}KiB"
    return Scheduled({"activations": size, "disk": "2GiB"} if disk else {"activations": size})
