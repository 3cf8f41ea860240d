"""Has cuBLAS take its workspaces before a GPU's first step, side by side.

Each thread's first matmul allocates one, for good. That of autograd's thread would come when the card is at
its fullest, in the middle of the activations, and keep a segment or two from ever being freed. Which ones is
luck, so a larger `total` could fail where a smaller one fits.
"""

from __future__ import annotations

import torch

from offload.errors import suppress_out_of_memory
from recomputed import _compat


@_compat.never_compiled
def place_workspaces(device: torch.device | None = None) -> None:
    """By default on the current GPU, if it is in use."""
    if device is None and torch.cuda.is_initialized() and torch.cuda.memory_reserved():
        device = torch.device("cuda")
    if device is not None and device.type == "cuda":
        with suppress_out_of_memory(), torch.inference_mode(False), torch.enable_grad():
            square = torch.ones(8, 8, device=device, requires_grad=True)
            torch.autograd.grad((square @ square).sum(), square)
