"""Ways to run one forward and backward. Each is plain data, so that it can be sent to another process."""

from __future__ import annotations

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch.utils.checkpoint
from torch import Tensor, nn

import recomputed
from examples.benchmarks.workload import Workload

if TYPE_CHECKING:
    from recomputed import Report

#: Called as `wrapper(forward, *args, **kwargs)` in place of a layer's `forward`.
Wrapper = Callable[..., Any]

torch_checkpoint: Wrapper = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)


@dataclass(frozen=True)
class Runner:
    #: Runs forward and backward, and returns the loss.
    step: Callable[[], Tensor]
    report: Callable[[], Report | None] = lambda: None


class Method(ABC):
    #: Steps that pass before the method runs at its steady speed.
    settling_steps: ClassVar[int] = 1

    def warm_up(self, workload: Workload) -> None:  # noqa: B027
        """Do one-off work that is not part of training, before the idle memory is read."""

    @abstractmethod
    def start(self, workload: Workload) -> contextlib.AbstractContextManager[Runner]:
        """Set up for any number of steps. Other methods may use the workload between them."""


def run_step(forward: Callable[[], Tensor]) -> Tensor:
    loss = forward()
    loss.backward()
    return loss.detach()


class Plain(Method):
    @contextlib.contextmanager
    def start(self, workload: Workload) -> Iterator[Runner]:
        yield Runner(lambda: run_step(workload.forward))


class LayerWrapping(Method):
    """Runs some of the layers through a function such as `checkpoint`."""

    @abstractmethod
    def wrappers(self, workload: Workload) -> Mapping[nn.Module, Wrapper]: ...

    @contextlib.contextmanager
    def applied(
        self, workload: Workload, wrappers: Mapping[nn.Module, Wrapper] | None = None
    ) -> Iterator[None]:
        wrappers = wrappers or self.wrappers(workload)
        own = {layer: vars(layer)["forward"] for layer in wrappers if "forward" in vars(layer)}
        for layer, wrapper in wrappers.items():
            vars(layer)["forward"] = functools.partial(wrapper, layer.forward)
        try:
            yield
        finally:
            for layer in wrappers:
                del vars(layer)["forward"]
            for layer, compiled in own.items():
                vars(layer)["forward"] = compiled

    @contextlib.contextmanager
    def start(self, workload: Workload) -> Iterator[Runner]:
        wrappers = self.wrappers(workload)

        def step() -> Tensor:
            with self.applied(workload, wrappers):
                return run_step(workload.forward)

        yield Runner(step)


@dataclass(frozen=True)
class Checkpointed(LayerWrapping):
    """Checkpoints every layer."""

    checkpoint: Wrapper = torch_checkpoint

    def wrappers(self, workload: Workload) -> Mapping[nn.Module, Wrapper]:
        return dict.fromkeys(workload.layers, self.checkpoint)


@dataclass(frozen=True)
class Scheduled(Method):
    #: The arguments of `MemoryBudget`.
    budget: Mapping[str, Any]
    side_stream: bool = True

    # A scheduler measures and plans over its first steps.
    settling_steps: ClassVar[int] = 6

    def __str__(self) -> str:
        return ", ".join(f"{field}={value}" for field, value in self.budget.items())

    @contextlib.contextmanager
    def start(self, workload: Workload) -> Iterator[Runner]:
        budget = recomputed.MemoryBudget(**self.budget)
        scheduler = recomputed.RecomputeScheduler(budget, side_stream=self.side_stream)

        def step() -> Tensor:
            with scheduler:
                return run_step(workload.forward)

        with contextlib.closing(scheduler):
            yield Runner(step, scheduler.report)
