"""Training loops to run with and without `manage`, and what each leaves behind."""

import contextlib
import copy
import dataclasses
import mmap
from collections.abc import Callable
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

from offload import pages
from recomputed import MemoryBudget, RecomputeScheduler
from recomputed._state import manager, pager

#: A weight of this width is just large enough to be moved.
WIDTH = 128
WEIGHT_BYTES = 4 * WIDTH * WIDTH


class Net(nn.Module):
    """Its head is tied to its embedding, one layer is frozen, and one is read outside its module."""

    def __init__(self, layers=10, width=WIDTH):
        super().__init__()
        self.embedding = nn.Embedding(width, width)
        self.layers = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(layers))
        self.head = nn.Linear(width, width, bias=False)
        self.head.weight = self.embedding.weight
        self.layers[1].requires_grad_(False)

    def forward(self, rows=32):
        tokens = torch.randint(self.head.in_features, (rows,), device=self.head.weight.device)
        x = self.embedding(tokens) @ self.layers[0].weight
        for layer in self.layers[1:]:
            x = x + F.dropout(layer(x).tanh(), 0.1, self.training)
        return F.cross_entropy(self.head(x) / 100, tokens)


def adamw(parameters, **options):
    return torch.optim.AdamW(parameters, 0.01, **options)


@dataclasses.dataclass
class Loop:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    block: contextlib.AbstractContextManager
    rows: int = 32

    def backward(self):
        with self.block:
            loss = self.model(self.rows)
            loss.backward()
        return loss.detach()

    def step(self, count=1):
        for _ in range(count):
            self.backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.01, foreach=True)
            self.optimizer.step()
            self.optimizer.zero_grad()

    def outcome(self):
        return copy.deepcopy(
            {
                "weights": dict(self.model.state_dict()),
                "gradients": [weight.grad for weight in self.model.parameters()],
                "state": self.optimizer.state_dict()["state"],
                "next draw": torch.rand(4),
            }
        )


def start(budget=None, make_optimizer: Callable = adamw, make_model: Callable = Net, **options):
    """With a budget, the loop is managed."""
    torch.manual_seed(0)
    model = make_model()
    optimizer = make_optimizer(list(model.parameters()))
    if budget is None:
        return Loop(model, optimizer, contextlib.nullcontext(), **options)
    scheduler = RecomputeScheduler(budget)
    scheduler.manage(model, optimizer)
    return Loop(model, optimizer, scheduler, **options)


def on_disk(**limits):
    return MemoryBudget(**{"total": "100%", "disk": "1GiB", **limits})


def offloaded_bytes(report):
    return report.offloaded_optimizer_bytes, report.offloaded_gradient_bytes, report.offloaded_weight_bytes


def is_in_a_file(tensor):
    """Asks the system, and not the library."""
    middle = tensor.data_ptr() + tensor.nbytes // 2
    with open("/proc/self/maps") as maps:
        for line in maps:
            low, high = (int(bound, 16) for bound in line.split()[0].split("-"))
            if low <= middle < high:
                # malloc may have been left an earlier model's mapping, of which this page is then a copy.
                is_copy = any(map(pages._is_private_copy, pages._flags_of(middle, mmap.PAGESIZE) or b""))
                return line.rstrip().endswith("(deleted)") and not is_copy
    raise AssertionError("the tensor is not mapped at all")


@contextlib.contextmanager
def starving():
    """The resident set of a test process says little. So this has all state leave whenever it can."""
    with (
        mock.patch.object(pager.Pager, "free_bytes", -(2**40)),
        mock.patch.object(manager, "_AHEAD_SHARE", 0),
    ):
        yield
