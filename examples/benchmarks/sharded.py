"""FSDP2 and tensor parallelism, with no regions and no tier, against torch's checkpoint on every block.

The scheduler may have a tenth more memory.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from examples.benchmarks import on_ranks
from examples.benchmarks.cli import make_parser
from examples.benchmarks.methods import Checkpointed, Method, Plain, Runner, Scheduled
from examples.benchmarks.models import REFERENCE
from examples.benchmarks.workload import Workload
from recomputed._demo.decoder import TINY_DECODER, build_with_batch

_SIZE = replace(REFERENCE, hidden=256, intermediate=704, heads=4, vocabulary=256, length=384)


def decoder(tiny: bool) -> Workload:
    model, tokens = build_with_batch(TINY_DECODER if tiny else _SIZE)
    return Workload(model, list(model.blocks), model, tokens, tokens[:1, :9])


def mlp(tiny: bool) -> Workload:
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(12)
    ]
    model, batch = nn.Sequential(*blocks), torch.randn(256 if tiny else 4096, 64)
    return Workload(model, blocks, lambda x: model(x).square().mean(), batch, batch[:8])


MODELS = {"decoder": decoder, "mlp": mlp}


def build(model: str, sharding: str, tiny: bool) -> Workload:
    workload, mesh = MODELS[model](tiny), init_device_mesh("cpu", (dist.get_world_size(),))
    if sharding == "fsdp":
        for module in (*workload.layers, workload.model):
            fully_shard(module, mesh=mesh)
        return workload
    for block in workload.layers:
        if model == "mlp":
            plan = {"1": ColwiseParallel(use_local_output=False), "3": RowwiseParallel()}
        else:
            plan = {name: ColwiseParallel() for name in ("query", "key", "value", "gate", "up")}
            plan |= {"out": RowwiseParallel(), "down": RowwiseParallel()}
            block.heads //= mesh.size()
        parallelize_module(block, mesh, plan)
    return workload


@dataclass(frozen=True)
class ByRank(Method):
    budget_bytes: tuple[int, ...]

    settling_steps = Scheduled.settling_steps

    @contextlib.contextmanager
    def start(self, workload: Workload) -> Iterator[Runner]:
        with Scheduled({"activations": self.budget_bytes[dist.get_rank()]}).start(workload) as runner:
            yield runner


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__, rounds=9)
    parser.add_argument("--sharding", choices=["fsdp", "tensor"], default="fsdp")
    parser.add_argument("--model", choices=MODELS, default="decoder")
    args = parser.parse_args(argv)
    title, peer = f"{args.sharding}: {args.model}", ("checkpoint, every block", Checkpointed())
    workload = partial(build, args.model, args.sharding, args.tiny)
    budgets = [3 << 20] * 2 if args.tiny else None
    return 0 if on_ranks.compare(title, workload, Plain(), peer, ByRank, args.rounds, budgets, 1.1) else 1


if __name__ == "__main__":
    sys.exit(main())
