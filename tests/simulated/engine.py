"""What autograd's engine does for a GPU and leaves out for a CPU.

Nodes run on a thread of the engine's, which gets torch's thread-local state and none of Python's. Each runs
on the stream that its forward ran on, after the nodes that feed it. Then the caller's stream waits for all.
"""

from __future__ import annotations

import bisect
import concurrent.futures
import contextlib
import functools
import threading
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import torch

from recomputed import _compat
from recomputed._checkpoint.sessions import SESSION_KEY
from recomputed._step.caller import CALLER_KEY
from recomputed._step.hooks import BLOCK_KEY, inheriting
from tests.simulated.timeline import SimulatedEvent, SimulatedStream

if TYPE_CHECKING:
    from tests.simulated.accelerator import SimulatedAccelerator


class Engine:
    def __init__(self, device: SimulatedAccelerator) -> None:
        self._device = device
        self._real = torch.autograd.Variable._execution_engine
        self._forward_thread = threading.current_thread()
        # From each node number on, the stream that the forward was on.
        self._numbers, self._streams = [0], [device.default_stream]
        self._local = threading.local()
        # In place of `record_stream`, which the engine calls on gradients that change streams.
        self._gradients: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def note_stream(self, stream: SimulatedStream) -> None:
        if threading.current_thread() is self._forward_thread:
            self._numbers.append(_compat.next_node_number())
            self._streams.append(stream)

    def run_backward(self, roots: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(self._real.run_backward, roots, *args, **kwargs)
        if hasattr(self._local, "task"):
            return run()
        inherited = {key: _compat.get_inherited(key) for key in (BLOCK_KEY, CALLER_KEY, SESSION_KEY)}
        modes, hooks = _compat.dispatch_modes(), _compat.saved_tensor_hooks()
        task = _Task(self, self._device.current_stream())

        def on_device_thread() -> Any:
            self._local.task = task
            self._device.set_stream(task.caller)
            with contextlib.ExitStack() as stack:
                for key, value in inherited.items():
                    stack.enter_context(inheriting(key, value))
                if hooks is not None:
                    stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks))
                stack.callback(_compat.set_dispatch_modes, [])
                _compat.set_dispatch_modes(self._device.with_attribution(modes))
                task.follow(roots, stack)
                stack.callback(task.return_to_caller)
                return run()

        with concurrent.futures.ThreadPoolExecutor(1, "simulated-autograd") as thread:
            return thread.submit(on_device_thread).result()

    def queue_callback(self, callback: Any) -> None:
        self._real.queue_callback(self._local.task.return_to_caller)
        self._real.queue_callback(callback)

    def _stream_of(self, node: Any) -> SimulatedStream | None:
        if node.name().endswith("AccumulateGrad"):
            return None
        return self._streams[bisect.bisect_right(self._numbers, node._sequence_nr()) - 1]


class _Task:
    def __init__(self, engine: Engine, caller: SimulatedStream) -> None:
        self.caller = caller
        self._engine = engine
        self._device = engine._device
        self._visited: set[SimulatedStream] = set()
        self._inputs: dict[Any, list[SimulatedEvent]] = defaultdict(list)
        self._fed: list[Any] = []

    def follow(self, roots: Any, cleanup: contextlib.ExitStack) -> None:
        nodes = [node for root in roots if (node := getattr(root, "grad_fn", None)) is not None]
        for node in nodes:
            self._inputs[node].append(self.caller.record())
        for node in nodes:
            for following, _ in node.next_functions:
                if following is not None and following not in self._inputs:
                    self._inputs[following] = []
                    nodes.append(following)
        cleanup.callback(self._inputs.clear)
        cleanup.callback(self._fed.clear)
        if {self._engine._stream_of(node) for node in nodes} - {None, self.caller}:
            for node in nodes:
                cleanup.enter_context(node.register_prehook(functools.partial(self._before, node)))
                cleanup.enter_context(node.register_hook(functools.partial(self._after, node)))

    def _before(self, node: Any, gradients: Any) -> None:
        self._close_last_node()
        stream = self._engine._stream_of(node) or self._device.current_stream()
        self._device.set_stream(stream)
        self._visited.add(stream)
        self._engine._gradients.append(gradients)
        for event in self._inputs[node]:
            stream.wait_on(event)

    def _after(self, node: Any, gradients: Any, _: Any) -> None:
        stream = self._device.current_stream()
        self._engine._gradients.append(gradients)
        for following, _ in node.next_functions:
            if following is not None:
                # The engine is about to add this gradient to those that have come already.
                for event in self._inputs[following]:
                    stream.wait_on(event)
                self._fed.append(following)

    def _close_last_node(self) -> None:
        done = self._device.current_stream().record()
        while self._fed:
            self._inputs[self._fed.pop()].append(done)

    def return_to_caller(self) -> None:
        self._device.set_stream(self.caller)
        while self._visited:
            self.caller.wait_on(self._visited.pop().record())
