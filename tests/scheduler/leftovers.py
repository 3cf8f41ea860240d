"""What a step must not leave behind."""

import torch

from recomputed import _compat
from recomputed._step.hooks import current_block

_ENGINE_ENTRY = torch.autograd._engine_run_backward


def assert_clean(scheduler):
    assert current_block() is None
    assert _compat.dispatch_modes() == []
    assert _compat.saved_tensor_hooks() is None
    assert torch.autograd._engine_run_backward is _ENGINE_ENTRY
    assert torch.is_grad_enabled()
    assert torch.ones(1, requires_grad=True).exp().requires_grad
    assert_nothing_held(scheduler)


def assert_nothing_held(scheduler):
    # A report is about what a step did, so what is left after it has to be read from where it is kept.
    assert all(runtime.engine.is_empty for runtime in scheduler._steps.runtimes)
