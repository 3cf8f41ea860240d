"""Sets a generator's state, and nothing else.

cuDNN's recurrent nets draw their dropout masks from a buffer of their own, one for each device. Setting the
state of that device's generator also raises a flag on it, and the next such net then seeds a new buffer:

    plain       rnn (masks 1)   dropout                     rnn (masks 2)
    set_state   rnn (masks 1)   dropout   replay, put back  rnn (seeded anew, from one more draw)

This holds for torch 2.11 to 2.14.
"""

from __future__ import annotations

import torch

from recomputed import _compat

#: The op that seeds a new buffer, and the one that runs a net, and writes its `dropout_state`.
SEED_RNN = torch.ops.aten._cudnn_init_dropout_state.default
RUN_RNN = torch.ops.aten._cudnn_rnn.default


def set_state(generator: torch.Generator, state: torch.Tensor) -> None:
    """Use it for every generator of the program's."""
    if generator.device.type == "cuda":
        # This second generator shares the seed and the offset, and has a flag of its own.
        generator = generator.graphsafe_get_state()
    generator.set_state(state)


def ask_for_rnn_reseed(generator: torch.Generator) -> None:
    """Raise the flag again, after a recurrent net that the program did not run has lowered it."""
    generator.set_state(generator.get_state())


def is_from_rnn_with_dropout(tensor: torch.Tensor) -> bool:
    node = _compat.node_of(tensor)
    return type(node).__name__ == "CudnnRnnBackward0" and bool(node._saved_dropout and node._saved_train)
