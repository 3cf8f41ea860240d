"""What this machine charges for the scheduler's means, with no scheduler: the least that it could add.

One step only passes through a dispatch mode and saved-tensor hooks. Another is plain, while the spill file
takes and returns as many bytes as the reference workload's matmuls save, in large requests.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from examples.benchmarks.cli import make_parser, print_table
from examples.benchmarks.measuring import PLAIN, measure_time
from examples.benchmarks.methods import Method, Plain, Runner, run_step
from examples.benchmarks.models import build_llama
from examples.benchmarks.peak import MiB
from examples.benchmarks.timing import paired_ratio
from examples.benchmarks.workload import Workload
from offload import Store, device_for

REQUEST_MIB = 16


class PassThrough(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*args, **(kwargs or {}))


class EmptyHooks(Method):
    @contextlib.contextmanager
    def start(self, workload: Workload) -> Iterator[Runner]:
        def forward() -> torch.Tensor:
            with PassThrough(), torch.autograd.graph.saved_tensors_hooks(lambda t: [t.data], list.pop):
                return workload.forward()

        yield Runner(lambda: run_step(forward))


@dataclass(frozen=True)
class BesideTraffic(Method):
    requests: int

    def __str__(self) -> str:
        return f"{self.requests * REQUEST_MIB} MiB to the disk and back"

    @contextlib.contextmanager
    def start(self, workload: Workload) -> Iterator[Runner]:
        device = device_for(workload.device)
        assert device is not None
        source = torch.randn(REQUEST_MIB * MiB // 4).untyped_storage()

        def step() -> torch.Tensor:
            parcels = [store.start_offload(source) for _ in range(self.requests)]
            loss = workload.forward()
            reloads = [store.start_reload(parcel) for parcel in parcels]
            loss.backward()
            for reload, parcel in zip(reloads, parcels, strict=True):
                reload.wait()
                parcel.release()
            return loss.detach()

        with Store(device, disk_bytes=1024 * MiB) as store:
            yield Runner(step)


def disk_floor(tiny: bool) -> BesideTraffic:
    return BesideTraffic(1 if tiny else 12)


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser(__doc__).parse_args(argv)
    build = partial(build_llama, args.tiny)
    disk = disk_floor(args.tiny)
    methods = {
        PLAIN: Plain(),
        "an empty dispatch mode and empty hooks": EmptyHooks(),
        str(disk): disk,
    }
    seconds = measure_time({name: (build, method) for name, method in methods.items()}, args.rounds)
    rows = [[name, f"{paired_ratio(times, seconds[PLAIN]):.3f}"] for name, times in seconds.items()]
    print_table(f"Floors, {args.rounds} rounds", ["Method", "Time"], rows)
    return 0


if __name__ == "__main__":
    sys.exit(main())
