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
    for runtime in scheduler._steps._runtimes.values():
        table, step = runtime.ledger.table, runtime.current_step()
        assert (table.used_bytes, len(table.held), len(table.shared), len(table.in_tier)) == (0, 0, 0, 0)
        if step is not None and step.native is not None:
            assert not (step.native.run.values_in_use() or step.native.parcels)
