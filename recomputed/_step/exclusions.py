"""The code that the user has excluded from replays."""

from __future__ import annotations

import weakref

from torch.nn import Module
from torch.utils.checkpoint import CheckpointFunction

#: torch's reentrant checkpoint has its own way of running its code again.
functions: set[type] = {CheckpointFunction}
modules: weakref.WeakSet[Module] = weakref.WeakSet()
