"""Closes the gaps in an accelerator's memory, by taking tensors off it and putting them back, largest first.

    before   [ weight  weight  ......... ]  [ .... gradient ............ ]
    after    [ weight  weight  gradient  ]

They go by way of the host, so that the segments which they leave can pay for the ones that they need.
A storage stays the same object, so every tensor on it follows.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch

from offload.device import Accelerator
from offload.host_memory import available_host_bytes

# At most so many times the gaps' own size is moved, and at most this share of the free RAM.
_MOST_PER_GAP_BYTE, _HOST_SHARE = 4, 1 / 4


def compact(device: Accelerator, storages: Iterable[torch.UntypedStorage]) -> None:
    """Nobody may use these storages meanwhile, or have kept their addresses.

    If they do not fit again after all, this raises, and leaves some with no bytes.
    """
    # A kernel or a copy on another stream may still be using one.
    device.synchronize()
    device.empty_cache()
    device.allocate_anew(sorted(_worth_moving(device, storages), key=lambda storage: -storage.nbytes()))


def _worth_moving(
    device: Accelerator, storages: Iterable[torch.UntypedStorage]
) -> list[torch.UntypedStorage]:
    """Those in the emptiest segments first."""
    segments = sorted(device.segments(), key=lambda segment: segment.used_bytes / segment.nbytes)
    gap_bytes = sum(segment.nbytes - segment.used_bytes for segment in segments)
    left_bytes = min(_MOST_PER_GAP_BYTE * gap_bytes, _HOST_SHARE * available_host_bytes())
    movable, chosen = {storage.data_ptr(): storage for storage in storages}, []
    for address in (address for segment in segments for address in segment.blocks):
        if address in movable and movable[address].nbytes() <= left_bytes:
            left_bytes -= movable[address].nbytes()
            chosen.append(movable[address])
    return chosen
