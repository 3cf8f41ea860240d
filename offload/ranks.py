"""How many processes of one job share this machine's memory and disks."""

from __future__ import annotations

import os
import re

import torch

# torchrun, Open MPI, MPICH and Intel MPI, MVAPICH, DeepSpeed, then Slurm, whose values look like "4(x2),3".
_VARIABLES = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "LOCAL_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",
    "SLURM_NTASKS_PER_NODE",
)


def local_ranks() -> int:
    for name in _VARIABLES:
        match = re.match(r"[1-9]\d*", os.environ.get(name, ""))
        if match:
            return int(match.group())
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        # No launcher said, so assume that all ranks are here: too small a share is the safe mistake.
        return int(torch.distributed.get_world_size())
    return 1
