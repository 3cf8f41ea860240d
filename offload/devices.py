"""Which `Device` stands for a torch device."""

from __future__ import annotations

import torch

from offload import cuda
from offload.cpu import CpuDevice
from offload.device import Device

_CPU = CpuDevice()


def device_for(device: torch.device) -> Device | None:
    """The one `Device` for `device`, or `None` if its type is not supported."""
    return _CPU if device.type == "cpu" else cuda.device_for(device)


def initialized_devices() -> list[Device]:
    """The accelerators on which this process holds memory. Initialises nothing."""
    return cuda.devices_in_use()
