"""One call of a checkpointed function, and how to run it again."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.utils.checkpoint import CheckpointError, noop_context_fn

from recomputed import _compat
from recomputed._checkpoint import guards
from recomputed._checkpoint.captures import Captures
from recomputed._checkpoint.debug import OpLog
from recomputed._checkpoint.draws import Draws, Rewound
from recomputed._checkpoint.inputs import Arguments
from recomputed._checkpoint.modules import ModuleStates
from recomputed._checkpoint.originals import Loans
from recomputed._checkpoint.recurrent import RecurrentDropout
from recomputed._checkpoint.sessions import Active, begin_replay_context
from recomputed._checkpoint.state import create_recompute_contexts
from recomputed._graph.opaque import OpaqueCode
from recomputed._memory.packed import Kept, Packed, check_version, unpack
from recomputed._record.environment import Environment, initialized_accelerator
from recomputed._step import bypass

ContextFn = Callable[
    [], tuple[contextlib.AbstractContextManager[Any], contextlib.AbstractContextManager[Any]]
]
#: Gets each tensor that a replay saves, with its position among those.
Receive = Callable[[int, torch.Tensor], None]

_RRELU = frozenset({"rrelu", "rrelu_", "rrelu_with_noise", "rrelu_with_noise_"})

# Programs written for torch's checkpoint match on these phrases.
_OTHER_NUMBER = "A different number of tensors was saved"
_MORE = "The function is trying to save more tensors during recomputation."
_OTHER_METADATA = "Recomputed values for the following tensors have different metadata:"
_WITH_OPS = "You are seeing this error because you passed `debug=True` to checkpoint, hence these lists:"


@dataclasses.dataclass(frozen=True)
class Options:
    preserve_rng_state: bool
    context_fn: ContextFn
    checks_metadata: bool
    debug: bool
    early_stop: bool
    respects_hooks: bool


@dataclasses.dataclass(slots=True)
class Surroundings:
    """What the running region tells the regions and selective contexts inside it."""

    environment: Environment
    #: The user's saved-tensor hooks around the outermost region, while the forward runs.
    users_hooks: _compat.Hooks | None
    respects_hooks: bool
    #: To be emptied when the region's graph is freed. A recipe can keep the call alive for longer.
    caches: list[dict[Any, Any]]


surroundings: contextvars.ContextVar[Surroundings | None] = contextvars.ContextVar("around", default=None)


_Metadata = tuple[object, torch.dtype, torch.device]
#: A saved tensor as the forward had it. Its owner and version tell whether a replay has got the very same
#: tensor from a closure, and whether that has changed. Plain tuples, as one is made for each saved tensor.
_Seen = tuple[_Metadata | None, weakref.ref[torch.Tensor], int]


class _EnoughSaved(BaseException):
    """Not an `Exception`, so that the user's handlers let it pass."""


class Call:
    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Arguments,
        leaves: list[Any],
        options: Options,
        users_hooks: _compat.Hooks | None,
        code: OpaqueCode | None = None,
    ) -> None:
        self.code = code
        outer = surroundings.get()
        self._function = function
        self._arguments = arguments
        self._options = options
        self._captures = captures = Captures(function, leaves)
        reachable = [*captures.values, *leaves]
        self._environment = Environment(reachable, outer=outer.environment if outer else None)
        self.draws = Draws(reachable, self._environment.devices, is_wanted=options.preserve_rng_state)
        self.guards = guards.Guards()
        users_hooks = users_hooks or (outer.users_hooks if outer else None)
        self.caches: list[dict[Any, Any]] = []
        self._surroundings = Surroundings(self._environment, users_hooks, options.respects_hooks, self.caches)
        self._rnns = RecurrentDropout(
            is_wanted=options.preserve_rng_state and bool(self._environment.accelerator)
        )
        self._modules = ModuleStates(captures.layers, reachable, self.draws.preserve, self._rnns.before_call)
        self._parameters = [Kept(leaf) for leaf in leaves if isinstance(leaf, torch.nn.Parameter)]
        self._context = contextvars.copy_context()
        self._log = OpLog() if options.debug else None
        self._replay_contexts: tuple[contextlib.AbstractContextManager[Any], ...] = ()
        self.seen: list[_Seen] = []
        self.finished = False
        #: Whether the function runs a backward of its own.
        self.takes_gradients = False
        #: Whether such a backward names no inputs, and so goes on past the region's own.
        self._backward_escapes = False
        #: Whether backward has reached it, or it has been replayed for that.
        self.is_due = False
        #: Why it cannot be replayed.
        self.obstacle: CheckpointError | None = None
        #: Set if a replay has handed on tensors, and only then turned out to have drawn other numbers.
        self.failure: tuple[object, ...] | None = None
        #: Whether the regions inside it keep their inputs through its hooks, or only show them to it.
        self.keeps_inner_inputs = True

    def run_forward(self, args: Sequence[Any], kwargs: dict[str, Any], pack: Callable[..., Any]) -> Any:
        own_forward, own_replay = create_recompute_contexts()
        users_forward, users_replay = _make_contexts(self._options.context_fn)
        self._replay_contexts = (own_replay, users_replay)
        # The graph holds this call through C++, where the collector cannot follow. If the owner of a policy
        # or of a hook holds the result in turn, neither would ever be freed.
        self._options = dataclasses.replace(self._options, context_fn=noop_context_fn)
        returned = False
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self._surroundings, "users_hooks", None)
            stack.callback(surroundings.reset, surroundings.set(self._surroundings))
            stack.callback(self._rnns.end_forward)
            stack.callback(guards.running.reset, guards.running.set((*guards.running.get(), self.guards)))
            stack.enter_context(own_forward)
            stack.enter_context(self._modules.watching())
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, unpack))
            stack.enter_context(users_forward)
            stack.enter_context(self._log or contextlib.nullcontext())
            result = self._function(*args, **kwargs)
            returned = True
        if not returned:
            raise RuntimeError(
                "The first context of context_fn suppressed an exception, so checkpoint() has no result. "
                "Let the exception pass."
            )
        if (
            self._options.preserve_rng_state
            and not self._environment.accelerator
            and initialized_accelerator()
        ):
            raise RuntimeError(
                "A device state was initialized in the forward pass of a checkpoint region, so its random "
                "state before the region is unknown. Use the device once before, or pass "
                "preserve_rng_state=False."
            )
        self._environment.end_forward()
        self._arguments.end_forward()
        self.obstacle = self._captures.end_forward() or self._rnns.obstacle
        self.draws.end_forward()
        weights = [*self._modules.tensors_read(), *(p.tensor for p in self._parameters)]
        self.guards.end_forward(weights, self._modules.aliased())
        self.guards.add_inputs([*self._captures.tensors()])
        self.finished = True
        return result

    def find_parameter(self) -> torch.Tensor | None:
        """Before the forward: a weight that it is likely to use."""
        return self._modules.find_parameter()

    def note_saved(self, tensor: torch.Tensor) -> None:
        self._rnns.note_saved(tensor)
        metadata = _metadata(tensor) if self._options.checks_metadata else None
        self.seen.append((metadata, weakref.ref(_compat.base_or_self(tensor)), _compat.version_of(tensor)))

    def note_unpacked(self) -> None:
        if not self.finished:
            self.takes_gradients = True
            self._backward_escapes |= _compat.backward_reaches_all_leaves()

    def has_saved(self, position: int, tensor: torch.Tensor) -> bool:
        """Whether the forward saved this very object, or a view of the same one."""
        return self.seen[position][1]() is _compat.base_or_self(tensor)

    def replay_for_scheduler(
        self, inputs: list[torch.Tensor | Kept], receive: Receive, last_needed: int
    ) -> None:
        """Those of `inputs` that are tensors are private copies. Empties `inputs`."""
        self.is_due = True
        tensors = [i.unpack("An input of a checkpoint region") if isinstance(i, Kept) else i for i in inputs]
        inputs.clear()
        self.replay(tensors, [True] * len(tensors), receive, last_needed, None)

    def raise_withdrawn(self) -> NoReturn:
        if self.code is not None:
            raise CheckpointError(
                f"A dropped tensor needs {self.code} to be called again, but {self.code.exclusion}. It is no "
                "longer recomputed, so zero the gradients and run the step again."
            )
        raise CheckpointError(
            "A dropped tensor needs a replay of a region that holds a collective, which the other ranks "
            "would not join. Move the collective or the inner regions out of it, or raise the budget."
        )

    def replay(
        self,
        inputs: list[torch.Tensor],
        writable: Sequence[bool],
        receive: Receive,
        last_needed: int,
        session: Active | None,
    ) -> None:
        """Run the function again, and pass each tensor that it saves to `receive`. Empties `inputs`."""
        if self.obstacle is not None:
            raise CheckpointError(*self.obstacle.args)
        for parameter in self._parameters:
            parameter.unpack("An input of a checkpoint region")
        # Code that changes a weight for a while has to get as far as changing it back.
        has_to_finish = self.guards.touches_weights or self._modules.has_to_finish
        stops = (self._options.early_stop and not has_to_finish) or not self.finished
        undo = contextlib.ExitStack()
        loans = Loans(undo, hides_gradients=self.takes_gradients)
        hooks = ReplayHooks(self, receive, last_needed if stops else None, loans)
        log = OpLog() if self._log else None
        try:
            self._context.copy().run(self._run_again, undo, inputs, writable, hooks, log, session)
        finally:
            hooks.detach()
        problems = []
        if hooks.count != len(self.seen) and not hooks.stopped:
            problems += _describe_counts(len(self.seen), hooks.count)
        if hooks.problems:
            problems += [_OTHER_METADATA, *hooks.problems]
        if problems:
            raise CheckpointError(self._explain(problems, log))

    def _run_again(
        self,
        stack: contextlib.ExitStack,
        inputs: list[torch.Tensor],
        writable: Sequence[bool],
        hooks: ReplayHooks,
        log: OpLog | None,
        session: Active | None,
    ) -> None:
        begin_replay_context(session)
        bypass.is_muted.set(True)
        surroundings.set(dataclasses.replace(self._surroundings, users_hooks=None))
        with stack:
            self._environment.apply(stack)
            hooks.rewound = self.draws.rewind(stack)
            self._modules.apply(stack)
            self._captures.apply(stack)
            self.guards.check()
            # Last, since a loan sets back a version counter that the checks above read.
            args, kwargs = self._arguments.join(inputs, writable, hooks.loans, cut_off=self._backward_escapes)
            inputs.clear()
            self._modules.rewind_buffers(hooks.loans)
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(hooks.pack, unpack))
            run = functools.partial(_call_until_enough, self._function, args, kwargs)
            for context in reversed(
                (*self._replay_contexts, *([log] if log else []), self._rnns.repeating())
            ):
                run = functools.partial(_call_inside, context, run)
            run()
            if not hooks.problems and (hooks.stopped or hooks.count == len(self.seen)):
                self._check_draws(hooks.rewound)

    def _check_draws(self, rewound: Rewound) -> None:
        try:
            rewound.check()
        except CheckpointError as error:
            self.failure = error.args
            raise

    def _explain(self, problems: list[str], log: OpLog | None) -> str:
        lines = ["The replay of a checkpoint region did not repeat its forward.", *problems]
        lines.append("Make the function do the same both times.")
        if _compat.has_compiled_code():
            lines.append(
                "If it calls compiled code, a graph for dynamic shapes may have taken the place of the one "
                "that the forward ran. Mark the dimensions that vary with torch._dynamo.mark_dynamic()."
            )
        if self._log is None or log is None:
            return "\n".join([*lines, "debug=True lists the ops of each run."])
        lines += [_WITH_OPS, "Ops of the forward:", *self._log.lines, "Ops of the replay:", *log.lines]
        return "\n".join(lines)


def _describe_counts(in_forward: int, in_replay: int) -> list[str]:
    counts = f"{_OTHER_NUMBER}: the forward saved {in_forward} tensors, and the replay saved {in_replay}."
    return [counts, _MORE] if in_replay > in_forward else [counts]


def _make_contexts(context_fn: ContextFn) -> Sequence[contextlib.AbstractContextManager[Any]]:
    contexts = context_fn() if callable(context_fn) else None
    if not isinstance(contexts, tuple | list) or len(contexts) != 2:
        raise TypeError(
            "context_fn must be a function that returns two context managers, for forward and replay. "
            "For selective contexts, pass functools.partial(create_selective_checkpoint_contexts, policy)."
        )
    return contexts


def _call_inside(context: contextlib.AbstractContextManager[Any], run: Callable[[], None]) -> None:
    if isinstance(context, contextlib.ContextDecorator):
        # One made by `contextmanager` can be entered only once, but decorates any number of calls.
        context(run)()
    else:
        with context:
            run()


@_compat.never_compiled
def _call_until_enough(function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> None:
    with contextlib.suppress(_EnoughSaved):
        function(*args, **kwargs)


def _may_be_unfilled() -> bool:
    """RReLU saves its noise before its kernel draws it (torch 2.11 to 2.16), so a replay must not stop there.

    A pack hook is not told its op. Its callers' code is the only sign, and a false alarm only costs time.
    """
    frame = inspect.currentframe()
    frame = frame and frame.f_back
    while frame is not None and frame.f_code is not _call_until_enough.__code__:
        if not _RRELU.isdisjoint(frame.f_code.co_names):
            return True
        frame = frame.f_back
    return False


class _NotKept:
    def unpack(self) -> torch.Tensor:
        raise CheckpointError(
            "The replay of a checkpoint region took gradients, and its forward did not. "
            "Make the function do the same both times."
        )


_NOT_KEPT = _NotKept()


class ReplayHooks:
    rewound: Rewound

    def __init__(
        self, call: Call, receive: Callable[[int, torch.Tensor], None], last_needed: int | None, loans: Loans
    ) -> None:
        self.loans = loans
        self._seen = call.seen
        self._receive: Callable[[int, torch.Tensor], None] | None = receive
        self._last_needed = last_needed
        self.keeps_inner_inputs = call.keeps_inner_inputs
        self._keeps_graph = call.takes_gradients
        self.count = 0
        self.stopped = False
        self.problems: list[str] = []

    def detach(self) -> None:
        self._receive = None

    @_compat.never_compiled
    @_compat.not_users_hook
    def pack(self, tensor: torch.Tensor) -> Packed:
        position = self.count
        self.count += 1
        if position < len(self._seen) and self._receive is not None:
            result = self.loans.lasting(tensor)
            if self._matches(position, result):
                self._receive(position, result)
        if (
            self._last_needed is not None
            and self._last_needed <= position < len(self._seen)
            and not _may_be_unfilled()
            and self.rewound.is_at_end
        ):
            self.stopped = True
            raise _EnoughSaved
        # The replay's own graph would keep every tensor alive until its end, and is rarely of any use.
        return Kept(tensor) if self._keeps_graph else _NOT_KEPT

    def _matches(self, position: int, tensor: torch.Tensor) -> bool:
        expected, owner, version = self._seen[position]
        if _compat.version_of(tensor) != version and owner() is _compat.base_or_self(tensor):
            check_version(tensor, version, _metadata(tensor)[0])
        if expected is None or (actual := _metadata(tensor)) == expected:
            return True
        self.problems += [
            f"Saved tensor {position}: {name} was {_show(was)}, and in the replay is {_show(now)}."
            for name, was, now in zip(("shape", "dtype", "device"), expected, actual, strict=True)
            if was != now
        ]
        return False


def _metadata(tensor: torch.Tensor) -> _Metadata:
    return "nested" if tensor.is_nested else tensor.shape, tensor.dtype, tensor.device


def _show(trait: object) -> object:
    return tuple(trait) if isinstance(trait, torch.Size) else trait
