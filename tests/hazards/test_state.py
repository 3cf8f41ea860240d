"""State that would differ if the program's Python ran again, and torch's own state during a replay."""

import contextlib
import contextvars
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.hazards.ways import DEPTH, Model, N
from tests.support import assert_exact, assert_identical, recomputing


def with_module(make):
    return lambda model: setattr(model, "module", make().to(model.device))


def calls_module(model, x):
    return model.module(x)


class Observer(nn.Module):
    """Quantisation-aware training: a running range, which is updated and then used."""

    def __init__(self):
        super().__init__()
        state = {"on": [1], "low": 0.0, "high": 0.0, "scale": [1.0]}
        for name, value in state.items():
            self.register_buffer(name, torch.tensor(value))
        self.register_buffer("zero", torch.zeros(1, dtype=torch.int32))

    def forward(self, x):
        state = self.on, self.on, self.low, self.high, self.scale, self.zero
        return torch.fused_moving_avg_obs_fake_quant(x, *state, 0.3, 0, 255, 0)


STATEFUL = {
    "batch norm": lambda: nn.BatchNorm1d(N, momentum=None),
    "instance norm": lambda: nn.InstanceNorm1d(N, track_running_stats=True),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(N, N)),
    "old spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(N, N)),
    "observer": Observer,
}


@pytest.mark.parametrize("make", STATEFUL.values(), ids=STATEFUL)
def test_a_module_that_updates_its_buffers(way, make):
    way.check(calls_module, setup=with_module(make))


def test_an_embedding_that_renormalises_its_weight(way):
    def layer(model, x):
        return (x + model.module(x[0].argsort())).sin()

    way.check(layer, setup=with_module(lambda: nn.Embedding(N, N, max_norm=1)))


def test_a_lazy_module_makes_its_parameters_inside_the_block(way):
    way.check(
        calls_module, setup=lambda model: setattr(model, "module", nn.LazyLinear(N, device=model.device))
    )


def test_a_growing_cache(way):
    def layer(model, x):
        model.cache = torch.cat([model.cache, x[:4]])
        return (x @ model.cache.t()).softmax(-1) @ model.cache

    way.check(layer, setup=lambda model: setattr(model, "cache", model.batch[:2]))


def test_a_cache_that_is_written_in_place(way):
    def layer(model, x):
        model.cache[random.randrange(N)] = x[0].detach()
        return (x + model.cache).sin()

    def setup(model):
        random.seed(0)
        model.cache = torch.zeros_like(model.batch)

    way.learning_steps = 1
    way.check(layer, setup=setup)


def test_a_forward_hook_runs_once_and_may_be_removed(way):
    def hook(module, args, output):
        module.calls += 1
        return output * module.calls

    def layer(model, x):
        with model.linear.register_forward_hook(hook):
            return model.linear(x)

    def backward(model, loss):
        loss.backward()
        assert model.linear.calls == DEPTH

    way.check(layer, backward, setup=lambda model: setattr(model.linear, "calls", 0))


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.adapter, self.enabled = nn.BatchNorm1d(N), nn.Linear(N, N), True

    def forward(self, x):
        x = F.dropout(self.norm(x), 0.2, self.training)
        return x + self.adapter(x) if self.enabled else x


SWITCHES = {
    "eval": lambda module: module.eval(),
    "requires_grad": lambda module: module.adapter.requires_grad_(False),
    "adapter": lambda module: setattr(module, "enabled", False),
    "new weight": lambda module: setattr(module.adapter, "bias", nn.Parameter(module.adapter.bias + 1)),
}


@pytest.mark.parametrize("switch", SWITCHES.values(), ids=SWITCHES)
def test_a_module_is_switched_before_backward(way, switch):
    def backward(model, loss):
        switch(model.module)
        loss.backward()

    way.check(calls_module, backward, setup=with_module(Adapted))


def test_functional_call(way):
    def layer(model, x):
        return torch.func.functional_call(model.linear, {"weight": model.weight * 2, "bias": x[0]}, x)

    way.check(layer)


def test_a_late_bound_closure_a_context_variable_and_pythons_random(way):
    shift = contextvars.ContextVar("shift")

    def layer(model, x):
        for scale in (2, 3):
            token = shift.set(random.random())
            x = (lambda t: (t * scale + shift.get()).sin())(x)
            shift.reset(token)
        return x

    def backward(model, loss):
        loss.backward()
        model.seen.append(random.random())

    way.check(layer, backward, setup=lambda model: random.seed(model.seed))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_table_that_is_built_on_first_use(way, mode):
    def layer(model, x):
        if not hasattr(model, "table"):
            with mode():
                model.table = torch.randn(N, device=x.device).cumsum(0)
        return (x + model.table).sin()

    way.check(layer)


def test_routing_with_ties(way):
    def layer(model, x):
        choices = x[:, :4].round().topk(2, sorted=False).indices
        out = torch.zeros_like(x)
        for expert in range(4):
            rows, _ = torch.where(choices == expert)
            out.index_add_(0, rows, model.linear(x[rows] * expert).sin())
        return out

    way.check(layer)


def test_a_collective_is_not_repeated(way, tmp_path):
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_gloo_available()):
        pytest.skip("needs gloo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)

    def layer(model, x):
        total = torch.zeros_like(x)
        distributed.all_gather([total], x.detach().cos())
        return (x + total).sin()

    try:
        way.check(layer)  # gloo's thread lets go of its tensors when it pleases.
    finally:
        distributed.destroy_process_group()


class RoundsProducts(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result.bfloat16().float() if func is torch.ops.aten.mul.Tensor else result


class ShiftsSines(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result + 1 if func in (torch.Tensor.sin, torch.ops.aten.sin.default) else result


@pytest.mark.parametrize("mode", [RoundsProducts, ShiftsSines])
@pytest.mark.parametrize("place", ["the layer", "the block", "backward"])
def test_a_mode_that_changes_results(way, mode, place):
    def scope(here):
        return mode() if here == place else contextlib.nullcontext()

    def layer(model, x):
        with scope("the layer"):
            return (x * 1.1).sin().cos()

    def backward(model, loss):
        with scope("backward"):
            loss.backward()

    way.check(layer, backward, around=lambda: scope("the block"))


def attend(model, x, dropout=0.0):
    heads = x.view(1, N, 2, N // 2).transpose(1, 2)
    out = F.scaled_dot_product_attention(heads, heads.cos(), heads, dropout_p=dropout, is_causal=True)
    return out.transpose(1, 2).reshape(N, N)


def test_the_attention_backend_is_chosen_for_the_forward_only(way):
    def layer(model, x):
        with sdpa_kernel(SDPBackend.MATH):
            x = attend(model, x)
        return attend(model, x)

    way.check(layer)


@pytest.mark.parametrize("cache", [True, False])
def test_autocast_and_its_weight_cache(way, cache):
    def layer(model, x):
        with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=cache):
            return model.linear(model.linear(x).sin()).softmax(-1).float()

    way.check(layer)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_frozen_teacher_keeps_its_fast_path(way, mode):
    def layer(model, x):
        with mode():
            target = model.module(x[None])[0]
        return x * target.clone()

    way.check(layer, setup=with_module(lambda: nn.TransformerEncoderLayer(N, 2, N, batch_first=True).eval()))


def test_autocast_around_the_block(way):
    way.check(lambda m, x: m.linear(x), around=lambda: torch.autocast(way.device.type, torch.bfloat16))


def test_autocast_around_backward_only(way):
    def backward(model, loss):
        with torch.autocast(way.device.type, torch.bfloat16):
            loss.backward()

    way.check(lambda model, x: model.linear(x), backward)


@contextlib.contextmanager
def setting(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


def flag(owner, name, value):
    return lambda: setting(lambda: getattr(owner, name), lambda v: setattr(owner, name, v), value)


FLAGS = {
    "mkldnn": flag(torch.backends.mkldnn, "enabled", False),
    "cudnn": flag(torch.backends.cudnn, "enabled", False),
    "matmul precision": lambda: setting(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"
    ),
    "default dtype": lambda: setting(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
}


@pytest.mark.parametrize("scope", FLAGS.values(), ids=FLAGS)
@pytest.mark.parametrize("place", ["forward", "backward"])
def test_a_backend_flag_whose_scope_has_ended(way, scope, place):
    def layer(model, x):
        with scope() if place == "forward" else contextlib.nullcontext():
            x = F.conv2d(x.view(2, 8, 8, 8), model.weight.view(-1)[:576].view(8, 8, 3, 3), padding=1)
            x = F.gelu(x).view(N, N) @ model.weight
            return x * (torch.arange(N, device=x.device) / 7).sin().float()

    def backward(model, loss):
        with scope() if place == "backward" else contextlib.nullcontext():
            before = torch.backends.mkldnn.enabled, torch.get_default_dtype()
            loss.backward()
            assert (torch.backends.mkldnn.enabled, torch.get_default_dtype()) == before

    way.check(layer, backward)


RANDOM = {
    "dropout": lambda model, x: F.dropout(x),
    "native_dropout": lambda model, x: torch.native_dropout(x, 0.5, True)[0],
    "attention with dropout": lambda model, x: attend(model, x, 0.5),
    "randn_like": lambda model, x: x * torch.randn_like(x),
    "an odd number of normals": lambda model, x: x * torch.randn(3, device=x.device).sum(),
    "randperm": lambda model, x: x[torch.randperm(N, device=x.device)],
    "multinomial": lambda model, x: x[x.softmax(-1).multinomial(1)[:, 0]],
    "gumbel": lambda model, x: F.gumbel_softmax(x, hard=True),
    "gamma": lambda model, x: torch.distributions.Gamma(x.exp(), 1).rsample(),
    "a generator": lambda model, x: x * torch.rand(N, N, generator=model.generator, device=x.device),
    "a generator, in place": lambda model, x: x * torch.empty_like(x).normal_(generator=model.generator),
}


@pytest.mark.parametrize("layer", RANDOM.values(), ids=RANDOM)
def test_a_random_op_is_replayed_and_leaves_the_generators_alone(way, layer):
    def backward(model, loss):
        torch.manual_seed(9)
        model.generator.manual_seed(9)
        loss.backward()

    way.check(
        layer, backward, setup=lambda m: setattr(m, "generator", torch.Generator(m.device).manual_seed(1))
    )


def test_a_buffer_from_inference_mode_is_read_and_later_written(way):
    @torch.inference_mode()
    def setup(model):
        model.buffer = model.batch * 2

    def layer(model, x):
        with torch.inference_mode():
            model.buffer.add_(model.linear(x))
        return (x + model.buffer).sin()

    way.check(layer, setup=setup)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_a_step_first_differs_from_the_ones_before_where_gradients_are_off(way, mode):
    def layer(model, x):
        if is_evaluating:
            with mode():
                model.seen.append(x.cos())
        return x

    def step(context):
        model = Model(way.device, 0)
        with context:
            model.loss(layer).backward()
        return model.outcome()

    is_evaluating = False
    way.check(layer)
    is_evaluating = True
    assert_identical(step(way.scheduler), step(contextlib.nullcontext()))


def test_the_first_backward_runs_in_inference_mode(way):
    """Whatever the scheduler allocates then must still be writable in the next step."""

    def backward(model, loss):
        with torch.inference_mode(model.seed == 0):
            loss.backward()

    way.check(lambda model, x: F.dropout(x).relu_(), backward)


@pytest.mark.usefixtures("first_drops_unchecked")
def test_a_kernel_that_makes_a_workspace_only_for_backward_makes_it_in_a_replay():
    """oneDNN's LSTM goes by grad mode."""
    model, x = torch.nn.LSTM(16, 16), torch.randn(8, 4, 16)
    report = assert_exact(model, lambda model: model(x)[0].sin().sum().backward(), recomputing(), steps=2)
    assert report.recomputed_bytes > report.kept_bytes
