"""Names the machine that a figure is from."""

from __future__ import annotations

import contextlib
import platform
import re
from pathlib import Path

import torch


def describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        name = f"{_processor_name()}, {torch.get_num_threads()} threads"
    return f"{name}, {platform.system()}, torch {torch.__version__}"


def _processor_name() -> str:
    with contextlib.suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return match[1]
    return platform.processor() or platform.machine()
