"""Keeps an optimizer's step from growing an accelerator's cache past `total`.

That step runs with no cap, because running out of memory half way would leave half the weights updated. With
no cap, the allocator reserves more for any tensor that fits no cached block, however much is cached.
"""

from __future__ import annotations

from torch.optim import Optimizer

from offload.device import Accelerator
from offload.errors import suppress_out_of_memory
from recomputed._budget.census import parts_of
from recomputed._budget.packing import pack

# Adam's two moments, and a temporary.
_COPIES_AT_FIRST = 3


def prepare_cache(device: Accelerator, optimizer: Optimizer, total_bytes: int, *, is_first: bool) -> None:
    groups = [group for group in optimizer.param_groups if is_first or not group.get("fused")]
    weights = [weight for group in groups for weight in group["params"]]
    sizes = [part.nbytes for weight in weights for part, _ in parts_of(weight.grad, device.torch_device)]
    most_growth_bytes = sum(map(device.segment_bytes, sizes)) * (_COPIES_AT_FIRST if is_first else 1)
    if not sizes or device.take_sampled_peak() + most_growth_bytes <= total_bytes:
        return
    if is_first:
        # In the gaps between the gradients, the new state would keep all their segments for good.
        pack(device, weights)
    else:
        # A rehearsal under the cap leaves a cached block for each weight's temporary.
        with suppress_out_of_memory(), device.capped(total_bytes):
            list(map(device.allocate, sizes))
