"""Naming a device on the command line, and getting repeatable results from it."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
from collections.abc import Iterator

import torch


def parse_device(text: str) -> torch.device:
    """An argparse type: a device that the scheduler supports and that this machine has."""
    match = re.fullmatch(r"cpu|cuda(?::(\d+))?", text.strip().lower())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a supported device. Use cpu, cuda or cuda:N.")
    if match[0] == "cpu":
        return torch.device("cpu")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise argparse.ArgumentTypeError(
            f"{text} is not available: torch {torch.__version__} finds {count} CUDA device(s). "
            f"Use --device {'cuda:0' if count else 'cpu'}."
        )
    return torch.device("cuda", index)


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


@contextlib.contextmanager
def deterministic_kernels(device: torch.device) -> Iterator[None]:
    """Some of CUDA's default kernels add in any order, so that even two plain steps differ."""
    if device.type == "cpu":
        yield
        return
    # cuBLAS is only repeatable across streams with a fixed workspace.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    was_on = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on)
