"""What torch itself offers for saving activation memory."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import platform
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from examples.benchmarks.methods import LayerWrapping, Method, Runner, Wrapper, run_step, torch_checkpoint
from examples.benchmarks.workload import Workload

_aten = torch.ops.aten
_DEAR_OPS = {
    _aten.mm.default,
    _aten.addmm.default,
    _aten.bmm.default,
    _aten.convolution.default,
    _aten._scaled_dot_product_cudnn_attention.default,
    _aten._scaled_dot_product_efficient_attention.default,
    _aten._scaled_dot_product_flash_attention.default,
    _aten._scaled_dot_product_flash_attention_for_cpu.default,
}


def _save_dear_ops(context: object, op: object, *args: object, **kwargs: object) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if op in _DEAR_OPS else CheckpointPolicy.PREFER_RECOMPUTE


_selective_checkpoint = functools.partial(
    torch_checkpoint, context_fn=functools.partial(create_selective_checkpoint_contexts, _save_dear_ops)
)


@dataclass(frozen=True)
class PartlyCheckpointed(LayerWrapping):
    """Checkpoints the first `full` layers, and the next `selective` ones but for matmuls and attention.

    The last layers are the ones to leave alone: backward has freed them before it replays anything.
    """

    full: int = 0
    selective: int = 0

    def __str__(self) -> str:
        counts = {"checkpoint": self.full, "selective": self.selective}
        return " + ".join(f"{kind} {count}" for kind, count in counts.items() if count)

    def wrappers(self, workload: Workload) -> Mapping[nn.Module, Wrapper]:
        wrappers = [torch_checkpoint] * self.full + [_selective_checkpoint] * self.selective
        return dict(zip(workload.layers, wrappers, strict=False))


class SavedOnCpu(Method):
    @contextlib.contextmanager
    def start(self, workload: Workload) -> Iterator[Runner]:
        def step() -> torch.Tensor:
            with torch.autograd.graph.save_on_cpu(pin_memory=workload.device.type == "cuda"):
                return run_step(workload.forward)

        yield Runner(step)


@dataclass(frozen=True)
class Compiled(Method):
    activation_memory_budget: float

    def __str__(self) -> str:
        return f"compile, budget {self.activation_memory_budget:g}"

    def warm_up(self, workload: Workload) -> None:
        """The compiler's own memory is not activation memory."""
        with self.start(workload) as runner:
            runner.step()
        # Otherwise activations would move into the heap that the compiler freed, and never show in the peak.
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)

    @contextlib.contextmanager
    def start(self, workload: Workload) -> Iterator[Runner]:
        loss_of = torch.compile(workload.loss_of, backend=_inductor_under(self.activation_memory_budget))
        yield Runner(lambda: run_step(lambda: loss_of(workload.batch)))


@functools.cache
def _inductor_under(budget: float) -> Callable[..., Any]:
    """A backend for each budget: compiled code is cached by backend, and the budget is not in the key."""
    from torch._functorch import config
    from torch._inductor.compile_fx import compile_fx

    def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        with config.patch(activation_memory_budget=budget):
            return compile_fx(graph, inputs)

    return backend
