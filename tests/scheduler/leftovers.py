"""What a step must not leave behind."""

import torch

from recomputed import _torch
from recomputed._step.hooks import current_block

_ENGINE_ENTRY = torch.autograd._engine_run_backward


def assert_clean(scheduler):
    assert current_block() is None
    assert _torch.dispatch_modes() == []
    assert _torch.saved_tensor_hooks() is None
    assert torch.autograd._engine_run_backward is _ENGINE_ENTRY
    assert torch.is_grad_enabled()
    assert torch.ones(1, requires_grad=True).exp().requires_grad
    for runtime in scheduler._steps._runtimes.values():
        books = runtime.ledger.books
        assert (books.used_bytes, len(books.held), len(books.shared), len(books.in_tier)) == (0, 0, 0, 0)
