"""A tiny language of tensor programs, and an interpreter that logs all that a program can observe.

Every tensor of a step is square and of one size, so any instruction can take any of them.
"""

import contextlib
import dataclasses
import weakref

import torch
import torch.nn.functional as F

from recomputed import BudgetError, RecomputeScheduler, checkpoint
from tests.hazards import kernels

#: The usual side of a tensor. A step may have another, from 12 up.
N = 16
TENSOR_BYTES = 4 * N * N
_MOST_LIVE = 5


class SavesBoth(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        out = (x * y).sin()
        ctx.save_for_backward(x, y, out)
        return out

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[1] * ctx.saved_tensors[2], grad * ctx.saved_tensors[0]


class MarksDirty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.tanh_())
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad * (1 - ctx.saved_tensors[0] ** 2)


class ReadsAttributes(torch.autograd.Function):
    """Its gradient depends on what hangs on `state`. It notes which of the machine's objects that is."""

    @staticmethod
    def forward(ctx, x, state, log, known):
        ctx.log, ctx.known = log, known
        ctx.save_for_backward(state)
        return x * state

    @staticmethod
    def backward(ctx, grad):
        (state,) = ctx.saved_tensors
        ctx.log.append(f"got a {type(state).__name__}, {[state is each for each in ctx.known]}")
        state.reads = getattr(state, "reads", 0) + 1
        return (
            grad * state.data.as_subclass(torch.Tensor) * (getattr(state, "scale", 1) / state.reads),
            None,
            None,
            None,
        )


class ReturnsAMask(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        mask = (x > 0).to(x.dtype)
        ctx.mark_non_differentiable(mask)
        ctx.save_for_backward(mask)
        return x * mask, mask

    @staticmethod
    def backward(ctx, grad, _):
        (mask,) = ctx.saved_tensors
        return grad * mask * getattr(mask, "scale", 1)


class KeepsOnContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.cosine = x.cos()
        ctx.save_for_backward(None, y)
        return x.sin() + y

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.cosine, grad * ctx.saved_tensors[1]


class RunsItsOwnBackward(torch.autograd.Function):
    """Like a reentrant checkpoint."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin().tanh()

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(x.sin().tanh(), x, grad)


class Tagged(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


def _reads_attributes(m, x, state):
    m.tagged.append(weakref.ref(state))
    return ReadsAttributes.apply(x, state, m.log, [m.batch, m.table])


def _tag_before_the_save(m, x, y):
    state = y.detach().cos()
    state.scale = 3
    return _reads_attributes(m, x, state)


def _tag_after_the_save(m, x, y, kind=torch.Tensor):
    state = y.detach().cos().as_subclass(kind)
    x = _reads_attributes(m, x, state)
    state.scale = 0.25 + m.seed
    return x


def _save_an_operand(m, x, y):
    # Attributes of a tensor that needs a gradient are lost under any saved-tensor hook.
    state = y.detach() if y.requires_grad or y._is_view() else y
    return _reads_attributes(m, x, state), state


def _tag(tensor):
    tensor.scale = getattr(tensor, "scale", 1) + 0.5


def _tag_an_operand(m, x, y):
    if not x._is_view():
        m.tagged.append(weakref.ref(x))
        _tag(x)


def _hooked(x, hook):
    # Not on `x` itself, as in `_write_in_backward`.
    x = x.sin()
    x.register_hook(lambda grad: None if grad is None else hook(grad))
    return x


def _hook_reads(m, x, y):
    held = y.detach()
    return _hooked(x, lambda grad: grad * held.cos())


def _hook_logs(m, x, y):
    log = m.log
    return _hooked(x, lambda grad: log.append(grad.detach().clone()))


def _hook_tags(m, x, y):
    table = m.table
    return _hooked(x, lambda grad: _tag(table))


def _node_hooks(m, x, y):
    x = x * y
    if x.grad_fn is not None:
        x.grad_fn.register_prehook(lambda grads: tuple(g if g is None else g * 0.5 for g in grads))
        x.grad_fn.register_hook(lambda grads, _: tuple(g if g is None else g.sin() for g in grads))
    return x


def _accumulation_hook(m, x, y):
    log = m.log
    m.weight.register_post_accumulate_grad_hook(lambda weight: log.append(weight.grad.detach().clone()))


def _module_with(register):
    def instruction(m, x, y):
        module = torch.nn.Tanh()
        register(module, m.log)
        return module(x)

    return instruction


def _halve(module, grads, *_):
    return tuple(grad if grad is None else grad * 0.5 for grad in grads)


def _own_saved_tensor_hooks(m, x, y):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
        return x.sin() * y


def _without_grad(function):
    return torch.no_grad()(function)


def _in_autocast(m, x, y):
    with torch.autocast(x.device.type, torch.bfloat16):
        return F.linear(x, m.weight).sin().float()


def _add_to_rows(m, x, y):
    x[2:5] += y[7:10].sin()


def _assign_rows(m, x, y):
    x[:, 1::2] = y[:, ::2].cos()


def _rebind_data(m, x, y):
    """Of a tensor that a recipe has read and autograd has not saved."""
    x = x * 1
    before = x + 1
    x.data = y.data
    return before, x


def _rebind_saved(m, x, y):
    """Saved as one op's result, which does not follow, and as another's input, which does."""
    x = x.tanh()
    before = x.sin()
    x.data = y.data.cos()
    return before, x


def _fused_step(m, x, y):
    gradient, m.shift.grad = m.shift.grad, torch.ones_like(m.shift)
    torch.optim.SGD([m.shift], lr=0.25, fused=True).step()
    m.shift.grad = gradient


def _in_backward_unseen(m, x, y):
    """It changes nothing, so it must be no error."""
    bias = m.bias
    return _hooked(x, lambda grad: bias.data.mul_(1).shape and None)


@contextlib.contextmanager
def flushing_denormals(flushes=True):
    torch.set_flush_denormal(flushes)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def _underflow(m, x, y):
    with flushing_denormals():
        x = x * 1e-19 * 1e-19
    return (x * 1e19 * 1e19).sin()


def _kernel_in_autocast(m, x, y):
    """Only some steps have it on."""
    with torch.autocast(x.device.type, torch.bfloat16, enabled=m.seed > 3):
        return F.affine_grid(x[None, :2, :3], (1, 1, m.n, m.n), True).float().sum(-1)[0].sin()


def _grow(m, x, y):
    alias = x.data
    if alias.untyped_storage().resizable() and not m.is_weight(x):
        alias.resize_(3 * m.n, m.n).fill_(0.25)


def _write_in_backward(m, x, y):
    # Not on `x` itself: plain torch can crash on a second hook for a view whose base has been written.
    mean, x = m.mean, x * 1
    x.register_hook(lambda grad: mean.data.add_(0.5).shape and None)
    return x


def _with_other_settings(m, x, y):
    enabled, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False
    try:
        return F.gelu(x * 1)
    finally:
        torch.backends.mkldnn.enabled = enabled


def _prefetch(m, x, y):
    if isinstance(m.context, RecomputeScheduler):
        m.context.prefetch().wait()


def _region(m, x, y):
    def function(a, b):
        return F.dropout(SavesBoth.apply(a.sin(), b) @ b).tanh()

    is_plain = not isinstance(m.context, RecomputeScheduler)
    return function(x * 1, y * 1) if is_plain else checkpoint(function, x * 1, y * 1)


def _attend(m, x, y):
    return F.scaled_dot_product_attention(x[None, None], y[None, None], x[None, None], is_causal=True)[0, 0]


def _write_out(m, x, y):
    torch.cos(y.detach(), out=x.detach())


# Each takes the machine and two tensors, and returns a tensor, several or none.
PURE = {
    "sin": lambda m, x, y: x.sin(),
    "tanh": lambda m, x, y: x.tanh(),
    "sigmoid": lambda m, x, y: x.sigmoid(),
    "scale": lambda m, x, y: x * 0.5,
    "add": lambda m, x, y: x + y,
    "mul": lambda m, x, y: x * y,
    "matmul": lambda m, x, y: (x @ y) / m.n,
    "linear": lambda m, x, y: F.linear(x, m.weight, m.bias),
    "add bias": lambda m, x, y: (x + m.bias).cos(),
    "add batch": lambda m, x, y: (x + m.batch).sin(),
    "times batch": lambda m, x, y: x * m.batch,
    "softmax": lambda m, x, y: x.softmax(-1),
    "where": lambda m, x, y: torch.where(x > y, x, y),
    "clone": lambda m, x, y: x.clone(),
    "constant": lambda m, x, y: torch.ones_like(x),
    "double": lambda m, x, y: x.double().sin().float(),
    "prod": lambda m, x, y: x.cos().prod(0) * y,
    "index": lambda m, x, y: x[y[0].argsort()],
    "autocast": _in_autocast,
    "attention": _attend,
    "other settings": _with_other_settings,
    "underflow": _underflow,
    "kernel in autocast": _kernel_in_autocast,
    "spectral norm": lambda m, x, y: x / torch.linalg.matrix_norm(y.detach().nan_to_num().cos(), 2),
    "add shift": lambda m, x, y: (x + m.shift).sin(),
    "add an alias of the bias": lambda m, x, y: (x + m.bias.data).sin(),
    "add mean": lambda m, x, y: (x + m.mean).sin(),
    "in inference mode": lambda m, x, y: x + torch.inference_mode()(torch.cos)(y),
    "without grad": _without_grad(lambda m, x, y: x.sin() + y),
}
VIEWS = {
    "transpose": lambda m, x, y: x.t(),
    "broadcast": lambda m, x, y: x[3].expand(m.n, m.n),
    "overlap": lambda m, x, y: x.reshape(-1)[5 : 4 + 2 * m.n].unfold(0, m.n, 1),
    "slice": lambda m, x, y: torch.cat([x, y, x, y, x])[m.n + 3 : 2 * m.n + 3],
    "detach": lambda m, x, y: x.detach(),
    "data": lambda m, x, y: x.data,
    "conjugate": lambda m, x, y: (torch.complex(x, y).conj() * torch.complex(y, x)).imag,
    "negative bit": lambda m, x, y: torch.complex(x, y).conj().imag,
    "weight": lambda m, x, y: m.weight.t(),
}
SEVERAL = {
    "chunk": lambda m, x, y: torch.cat([x, y], 1).chunk(2, 1),
    "sort": lambda m, x, y: x.sort(1).values,
    "max": lambda m, x, y: x.max(0).values * y,
    "layer norm": lambda m, x, y: F.layer_norm(x, (m.n,), m.bias),
    "batch norm": lambda m, x, y: F.batch_norm(x, m.mean, m.variance, m.bias, training=True),
    "batch norm in eval": lambda m, x, y: F.batch_norm(x, m.mean, m.variance),
    "foreach": lambda m, x, y: torch._foreach_sin([x, y]),
}
RANDOM = {
    "dropout": lambda m, x, y: F.dropout(x, 0.3),
    "fused dropout": lambda m, x, y: torch.native_dropout(x, 0.3, True)[0],
    "noise": lambda m, x, y: x * torch.randn_like(x),
    "own generator": lambda m, x, y: x * torch.rand(m.n, m.n, generator=m.generator, device=x.device),
    "rrelu": lambda m, x, y: F.rrelu(x, training=True),
    "dropout_": lambda m, x, y: F.dropout(x, 0.3, inplace=True),
}
WRITES = {
    "relu_": lambda m, x, y: x.relu_(),
    "sin_": lambda m, x, y: x.sin_(),
    "add_": lambda m, x, y: x.add_(y),
    "mul_": lambda m, x, y: x.mul_(y),
    "copy_": lambda m, x, y: x.copy_(y),
    "t_": lambda m, x, y: x.t_(),
    "add to rows": _add_to_rows,
    "assign rows": _assign_rows,
    "foreach_": lambda m, x, y: torch._foreach_mul_([x], 0.5) and None,
    "out=": _write_out,
    "write data": lambda m, x, y: x.data.mul_(0.5),
    "write detached": lambda m, x, y: x.detach().add_(1),
    "write without grad": _without_grad(lambda m, x, y: x.mul_(0.5)),
    "rebind data": _rebind_data,
    "rebind what is saved": _rebind_saved,
    "fused step": _fused_step,
    "rewrite the bias in backward": _in_backward_unseen,
    "grow": _grow,
    "write in backward": _write_in_backward,
    "new mean": lambda m, x, y: setattr(m, "mean", x.detach().mean(0)),
    "update bias data": lambda m, x, y: m.bias.data.add_(0.25).shape,
    "update shift": lambda m, x, y: m.shift.detach().add_(0.25).shape,
    "update the flat buffer": lambda m, x, y: m.flat.mul_(0.5).shape,
    "refill batch": lambda m, x, y: m.batch.normal_(),
    "update bias": _without_grad(lambda m, x, y: m.bias.add_(0.25).shape),
    "update weight data": lambda m, x, y: m.weight.data.mul_(0.5).shape,
}
FUNCTIONS = {
    "function": lambda m, x, y: SavesBoth.apply(x, y),
    "region": _region,
    "dirty function": lambda m, x, y: MarksDirty.apply(x),
    "function with a mask": lambda m, x, y: ReturnsAMask.apply(x),
    "function with a context": lambda m, x, y: KeepsOnContext.apply(x, y),
    "reentrant function": lambda m, x, y: RunsItsOwnBackward.apply(x),
}
ATTRIBUTES = {
    "tag before the save": _tag_before_the_save,
    "tag after the save": _tag_after_the_save,
    "tag a subclass": lambda m, x, y: _tag_after_the_save(m, x, y, Tagged),
    "save an operand": _save_an_operand,
    "save the batch": lambda m, x, y: _reads_attributes(m, x, m.batch),
    "save the table": lambda m, x, y: _reads_attributes(m, x, m.table),
    "tag": _tag_an_operand,
    "tag the batch": lambda m, x, y: _tag(m.batch),
    "new table": lambda m, x, y: setattr(m, "table", x.detach().sin()),
}
HOOKS = {
    "hook that scales": lambda m, x, y: _hooked(x, lambda grad: grad * 2),
    "hook that draws": lambda m, x, y: _hooked(x, lambda grad: F.dropout(grad, 0.3)),
    "hook that reads": _hook_reads,
    "hook that logs": _hook_logs,
    "hook that tags": _hook_tags,
    "node hooks": _node_hooks,
    "accumulation hook": _accumulation_hook,
    "own saved-tensor hooks": _own_saved_tensor_hooks,
    "forward pre-hook": _module_with(lambda f, log: f.register_forward_pre_hook(lambda _, xs: xs[0].cos())),
    "forward hook": _module_with(lambda f, log: f.register_forward_hook(lambda _, xs, out: out * xs[0])),
    "forward hook that keeps": _module_with(
        lambda f, log: f.register_forward_hook(lambda _, xs, out: log.append(out.detach()))
    ),
    "backward pre-hook": _module_with(lambda f, log: f.register_full_backward_pre_hook(_halve)),
    "backward hook": _module_with(lambda f, log: f.register_full_backward_hook(_halve)),
}
BACKWARDS = {
    "backward": lambda m, x, y: m.loss_of(x).backward(),
    "backward, retaining": lambda m, x, y: m.loss_of(x).backward(retain_graph=True),
    "grad, with a graph": lambda m, x, y: torch.autograd.grad(m.loss_of(x), m.weight, create_graph=True),
    "prefetch": _prefetch,
    "observe": lambda m, x, y: m.log.append(x.detach().clone()),
}
# The interpreter gives these tensors with no bit set and no overlap, as a kernel's wrapper would.
HOST_KERNELS = {
    "fill through numpy": lambda m, x, y: kernels.FillsItsOutput.apply(
        x, kernels.through_numpy, torch.zeros_like
    ),
    "fill through a pointer": lambda m, x, y: kernels.FillsItsOutput.apply(
        x, kernels.through_pointer, torch.zeros_like
    ),
    "overwrite input": lambda m, x, y: kernels.OverwritesItsInput.apply(x, kernels.through_pointer),
    "hidden update": lambda m, x, y: kernels.UpdatesInPlace.apply(x, kernels.through_pointer, m.seed),
    "overwrite saved": lambda m, x, y: kernels.OverwritesWhatItSaved.apply(x * 1, kernels.through_pointer),
    "write through numpy": lambda m, x, y: kernels.through_numpy(x).fill(0.5),
    "read through a pointer": lambda m, x, y: m.log.append(torch.tensor(kernels.through_pointer(x))),
}
ANYWHERE = PURE | VIEWS | SEVERAL | RANDOM | WRITES | FUNCTIONS | ATTRIBUTES | HOOKS | BACKWARDS
INSTRUCTIONS = ANYWHERE | HOST_KERNELS


@dataclasses.dataclass(frozen=True)
class Program:
    #: A name, how far back each of the two operands is, and whether the program goes on holding the first.
    instructions: list[tuple[str, int, int, bool]]
    holds_results: bool = False
    backward_after_block: bool = False
    backward_passes: int = 1


class Machine:
    def __init__(self, context, device, seed, n):
        torch.manual_seed(seed)
        self.n = n
        self.context = context
        self.seed = seed
        self.weight = torch.nn.Parameter(torch.randn(n, n, device=device) / 4)
        self.weight.detach().mul_(1)  # Real weights are initialised in place, so their versions are not 0.
        self.flat = torch.randn(2 * n, device=device)
        self.bias, self.shift = (torch.nn.Parameter(torch.empty(n, device=device)) for _ in range(2))
        self.bias.data, self.shift.data = self.flat.chunk(2)
        self.batch = torch.randn(n, n, device=device)
        self.table = torch.randn(n, n, device=device)
        self.mean, self.variance = torch.zeros(n, device=device), torch.ones(n, device=device)
        self.generator = torch.Generator(device).manual_seed(seed)
        self.tagged = [weakref.ref(self.batch)]
        self.live = []
        self.log = []

    def loss_of(self, x):
        return x.sin().sum()

    @contextlib.contextmanager
    def logging_errors(self, name):
        """Autograd refuses many of these programs. The scheduler has to refuse the same instructions."""
        try:
            yield
        except BudgetError:
            raise
        except RuntimeError as error:
            if type(error) not in (RuntimeError, NotImplementedError):
                raise
            self.log.append(f"{name} raised")

    def execute(self, name, first, second, holds_first):
        live = self.live
        first, second = -1 - first % len(live), -1 - second % len(live)
        x, y = live[first], live[second]
        if name in HOST_KERNELS and (x.is_neg() or self.is_weight(x) or not x.is_contiguous()):
            x = x.resolve_neg().clone(memory_format=torch.contiguous_format)
        result = INSTRUCTIONS[name](self, x, y)
        results = [
            t for t in (result if isinstance(result, tuple | list) else [result]) if torch.is_tensor(t)
        ]
        if results and not holds_first:
            del live[first]
        live += results
        del live[:-_MOST_LIVE]

    def is_weight(self, x):
        return x.untyped_storage() is self.weight.untyped_storage()

    def forward(self, program):
        self.live = [F.linear(self.batch, self.weight, self.bias)]
        for instruction in program.instructions:
            with self.logging_errors(instruction[0]):
                self.execute(*instruction)
        loss = self.bias.sum()
        for x in self.live[-2:]:
            with self.logging_errors("the loss"):
                loss = loss + self.loss_of(x)
        if not program.holds_results:
            self.live = []
        return loss

    def backward(self, program, loss):
        for remaining in reversed(range(program.backward_passes)):
            with self.logging_errors("the last backward"):
                loss.backward(retain_graph=bool(remaining))


def run(program, context, device, seed, n=N):
    """Return the errors and other notes, and the tensors."""
    m = Machine(context, device, seed, n)
    with context:
        loss = m.forward(program)
        if not program.backward_after_block:
            m.backward(program, loss)
    if program.backward_after_block:
        m.backward(program, loss)
    draws = torch.rand(2, device=device), torch.rand(2, device=device, generator=m.generator)
    tensors = [loss, m.weight.grad, m.bias.grad, m.shift.grad, m.weight, m.batch, m.mean, m.variance]
    tensors += [*draws, *m.live]
    tensors += [entry for entry in m.log if torch.is_tensor(entry)]
    # One that is saved, and then written with a result that saved it, is a cycle in plain autograd too.
    for reference in m.tagged:
        if (tensor := reference()) is not None and not tensor.is_leaf:
            tensor.detach_()
    errors = [entry for entry in m.log if isinstance(entry, str)]
    return errors, [None if t is None else t.data.clone() for t in tensors]
