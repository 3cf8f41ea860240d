"""Holds the loop while an awaited backward winds the random state back by itself.

torch's checkpoint does that for its replay, and so do reversible layers. The state belongs to the whole
process, so a task that drew a number meanwhile would take one of the replay's, and change its gradients.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from recomputed._compat import patches
from recomputed._step.caller import current_caller


@contextlib.contextmanager
def _around_fork(fork: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Iterator[None]:
    caller = current_caller()
    with contextlib.ExitStack() as stack:
        if caller is not None and caller.hold_loop():
            stack.callback(caller.release_loop)
        with fork(*args, **kwargs):
            yield


def _around_access(access: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Outside `fork_rng` nothing says when the state is back, so the loop waits for the end of backward."""
    if (caller := current_caller()) is not None:
        caller.hold_loop()
    return access(*args, **kwargs)


PATCHES = [
    patches.around_function(torch.random, "fork_rng", _around_fork),
    *(
        patches.around_function(owner, name, _around_access)
        for owner in (torch, torch.random, torch.cuda)
        for name in ("get_rng_state", "set_rng_state", "manual_seed")
    ),
]
