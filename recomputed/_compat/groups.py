"""The private names of torch's process groups that the library uses (torch 2.11 to 2.16)."""

from __future__ import annotations

import contextlib
import datetime
from typing import Any

import torch
import torch.distributed as dist

from recomputed import _compat

_UNUSED_TAG = 0x7EC0


def has_other_ranks() -> bool:
    return _compat.is_distributed() and dist.get_world_size() > 1


def store_under(prefix: str) -> Any:
    return torch._C._distributed_c10d.PrefixStore(prefix, dist.distributed_c10d._get_default_store())


def _all_groups() -> list[Any]:
    return [group for group in list(dist.distributed_c10d._world.pg_map) if group.size() > 1]


def count_collectives() -> dict[str, int]:
    """By the name of each of this rank's groups, how many it has begun."""
    return {group.group_name: group._get_sequence_number_for_group() for group in _all_groups()}


def abort_all() -> None:
    """Every collective of this rank raises, whether it is running or yet to come."""
    for group in _all_groups():
        group.abort()
        # Gloo's `abort` does nothing. But when a receive times out, gloo closes all the group's connections.
        for other in range(group.size()) if "gloo" in dist.get_backend_config(group) else ():
            if other != group.rank():
                with contextlib.suppress(RuntimeError):
                    group.recv([torch.empty(1)], other, _UNUSED_TAG).wait(datetime.timedelta(milliseconds=1))


def spans_ranks(model: torch.nn.Module) -> bool:
    """Whether its forward or its backward runs collectives."""
    wrappers = torch.nn.parallel.DistributedDataParallel, _compat.fsdp_base_class() or ()
    return any(isinstance(module, wrappers) for module in model.modules()) or any(
        type(weight) is _compat.dtensor_class() for weight in model.parameters()
    )
