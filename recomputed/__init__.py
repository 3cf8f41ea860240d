"""Train an unedited PyTorch model under a memory budget, with exact gradients."""

from torch.utils.checkpoint import (
    SAC_IGNORED_OPS,
    CheckpointError,
    CheckpointFunction,
    CheckpointPolicy,
    DefaultDeviceType,
    check_backward_validity,
    detach_variable,
    get_device_states,
    noop_context_fn,
    set_checkpoint_debug_enabled,
    set_checkpoint_early_stop,
    set_device_states,
)

from recomputed._budget.budget import MemoryBudget
from recomputed._checkpoint.checkpoint import checkpoint, checkpoint_sequential
from recomputed._checkpoint.selective import SelectiveCheckpointContext, create_selective_checkpoint_contexts
from recomputed._checkpoint.sessions import (
    GraphExecGroup,
    clear_recompute_session,
    recompute_handle,
    recompute_handle_collector_ctx,
    recompute_session_ctx,
)
from recomputed._checkpoint.state import create_recompute_contexts, get_recompute_state, is_recomputing
from recomputed._errors import BudgetError
from recomputed._estimate.estimate import estimate
from recomputed._estimate.result import Estimate
from recomputed._exclusion import never_recompute
from recomputed._memory.policies import SavedActivation
from recomputed._memory.stats import PrefetchEvent
from recomputed._queue import PendingTensor, Prefetch
from recomputed._report.report import Report
from recomputed._scheduler import RecomputeScheduler

__all__ = [
    "SAC_IGNORED_OPS",
    "BudgetError",
    "CheckpointError",
    "CheckpointFunction",
    "CheckpointPolicy",
    "DefaultDeviceType",
    "Estimate",
    "GraphExecGroup",
    "MemoryBudget",
    "PendingTensor",
    "Prefetch",
    "PrefetchEvent",
    "RecomputeScheduler",
    "Report",
    "SavedActivation",
    "SelectiveCheckpointContext",
    "check_backward_validity",
    "checkpoint",
    "checkpoint_sequential",
    "clear_recompute_session",
    "create_recompute_contexts",
    "create_selective_checkpoint_contexts",
    "detach_variable",
    "estimate",
    "get_device_states",
    "get_recompute_state",
    "is_recomputing",
    "never_recompute",
    "noop_context_fn",
    "recompute_handle",
    "recompute_handle_collector_ctx",
    "recompute_session_ctx",
    "set_checkpoint_debug_enabled",
    "set_checkpoint_early_stop",
    "set_device_states",
]
