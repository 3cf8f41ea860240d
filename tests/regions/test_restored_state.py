"""A replay finds the state that its forward found, and leaves the program's own state alone."""

import contextvars
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from recomputed import CheckpointError, checkpoint
from tests.regions.programs import WIDTH, Block, OpaqueSine, Tower, assert_as_plain, batch, train


class Drifting(nn.Module):
    """Reads a buffer that it also updates, as an observer does."""

    def __init__(self, rows=1, rebinds=False):
        super().__init__()
        self.register_buffer("level", torch.ones(rows, WIDTH))
        self.rebinds = rebinds

    def forward(self, x):
        if self.rebinds:
            self.level = self.level + x.detach().mean()
        else:
            self.level.add_(x.detach().mean())
        return x + self.level[0]


STATEFUL = {
    "batch norm": lambda: nn.BatchNorm1d(WIDTH),
    "cumulative batch norm": lambda: nn.BatchNorm1d(WIDTH, momentum=None),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "hooked spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "written buffer": Drifting,
    "large written buffer": lambda: Drifting(rows=4096),
    "replaced buffer": lambda: Drifting(rebinds=True),
}


@pytest.mark.parametrize("kind", STATEFUL)
def test_buffers_are_updated_once(device, replaying, kind):
    def program(model, call):
        call(model, call(lambda x: call(model, x), batch(device))).sum().backward()

    assert_as_plain(nn.Sequential(STATEFUL[kind](), Block()).to(device), program, replaying)


def test_a_large_constant_buffer_that_is_written_later(device):
    module = nn.Linear(WIDTH, WIDTH, device=device)
    module.register_buffer("table", torch.ones(4096, WIDTH, device=device))
    y = checkpoint(lambda x: (x + module.table[0]).sin(), batch(device))
    module.table.add_(1)
    with pytest.raises(CheckpointError, match=r"Linear\.table has been modified"):
        y.sum().backward()


@pytest.mark.parametrize(
    "switch", [nn.Module.eval, lambda m: m.requires_grad_(False)], ids=["eval", "freeze"]
)
def test_a_module_switched_before_backward(device, replaying, switch):
    def program(model, call):
        loss = call(model, batch(device)).sum()
        switch(model[:2])
        expected = model[0].training, model[0].weight.requires_grad
        loss.backward()
        assert (model[0].training, model[0].weight.requires_grad) == expected

    model = nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout(), Block())
    assert_as_plain(model.to(device), program, replaying)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.adapters = nn.ModuleDict({"a": Block(), "b": Block()})
        self.active, self.enabled, self.scale = ["a"], True, 1.0

    def forward(self, x):
        return self.adapters[self.active[0]](x * self.scale) if self.enabled else x


@pytest.mark.parametrize(("name", "value"), [("active", ["b"]), ("enabled", False), ("scale", 2.0)])
def test_an_adapter_switched_before_backward(device, replaying, name, value):
    def program(model, call):
        first = call(model, batch(device))
        setattr(model, name, value)
        (first * call(model, batch(device))).sum().backward()
        assert getattr(model, name) == value

    assert_as_plain(Adapted().to(device), program, replaying)


def test_functional_call(device, replaying):
    def program(model, call):
        weights = {name: parameter * 2 for name, parameter in model.named_parameters()}
        torch.func.functional_call(model, weights, (call,)).backward()

    assert_as_plain(Tower().to(device), program, replaying)


def test_late_bound_closures(device, replaying):
    def program(model, call):
        x = batch(device)
        for number, block in enumerate(model.blocks):
            shift = torch.randn(WIDTH, device=device)
            x = call(lambda x: block(x * (number + 1) + shift), x)  # noqa: B023, F821
        del shift
        x.sum().backward()
        assert number == 3

    assert_as_plain(Tower().to(device), program, replaying)


def test_late_bound_globals(device, replaying):
    script = "for block in model.blocks:\n x = call(lambda x: block(x), x)\nx.sum().backward()"

    def program(model, call):
        variables = {"model": model, "call": call, "x": batch(device)}
        exec(script, variables)
        assert variables["block"] is model.blocks[-1]

    assert_as_plain(Tower().to(device), program, replaying)


def test_a_function_still_counts_its_calls_and_sees_a_flag(device):
    calls, in_backward, flags = 0, False, []

    def function(x):
        nonlocal calls
        calls += 1
        flags.append(in_backward)
        return x.sin()

    y = checkpoint(function, checkpoint(function, batch(device)))
    in_backward = True
    y.sum().backward()
    assert (calls, flags) == (4, [False, False, True, True])


class Noisy(Block):
    def forward(self, x):
        return super().forward(x + torch.rand(WIDTH, device=x.device, generator=self.generator))


@pytest.mark.parametrize("way", ["argument", "closure", "attribute"])
def test_explicit_generators(device, replaying, way):
    def program(model, call):
        generator = model[0].generator = torch.Generator(device).manual_seed(1)

        def noisy(x, source):
            return model[1](x + torch.rand(WIDTH, device=device, generator=source))

        x = batch(device)
        for _ in range(2):
            if way == "argument":
                x = call(noisy, x, source=generator)
            else:
                x = call(model if way == "attribute" else lambda x: noisy(x, generator), x)
        state = generator.get_state()
        x.sum().backward()
        assert torch.equal(generator.get_state(), state)

    assert_as_plain(nn.Sequential(Noisy(), Block()).to(device), program, replaying)


@pytest.mark.parametrize("name", ["random", "numpy.random", "an instance"])
def test_other_random_numbers(device, replaying, name):
    source = random.Random() if name == "an instance" else pytest.importorskip(name)

    def program(block, call):
        source.seed(1)
        y = call(lambda x: block(x * source.random()), batch(device))
        source.seed(2)
        y.sum().backward()
        block.layers[0].bias.grad += source.random()

    assert_as_plain(Block().to(device), program, replaying)


def test_the_attention_backend(device, replaying):
    def program(block, call):
        def attend(x):
            heads = block(x).view(1, 2, -1, WIDTH)
            return OpaqueSine.apply(F.scaled_dot_product_attention(heads, heads, heads))

        with sdpa_kernel(SDPBackend.MATH):
            y = call(attend, batch(device))
        y.sum().backward()

    assert_as_plain(Block().to(device), program, replaying)


class DoublesLinear(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result * 2 if func is F.linear else result


class RoundsSine(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result.round() if func is torch.ops.aten.sin.default else result


@pytest.mark.parametrize("mode", [DoublesLinear, RoundsSine])
@pytest.mark.parametrize("around_backward", [False, True])
def test_modes(device, replaying, mode, around_backward):
    def program(model, call):
        with mode():
            loss = model(call)
            if around_backward:
                return loss.backward()
        loss.backward()

    assert_as_plain(Tower().to(device), program, replaying)


def test_a_subclass_keeps_its_overrides(device, context):
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs)
            return result * 2 if func is F.linear else result

    def program(block, call):
        call(lambda x: block.layers[0](x).sin(), batch(device).as_subclass(Doubling)).sum().backward()

    assert_as_plain(Block().to(device), program, context)


def test_context_variables_and_the_default_dtype(device, replaying):
    scale = contextvars.ContextVar("scale", default=1.0)

    def program(block, call):
        token = scale.set(3.0)
        torch.set_default_dtype(torch.float64)
        try:
            y = call(lambda x: block((x * torch.rand(1, device=device) * scale.get()).float()), batch(device))
        finally:
            torch.set_default_dtype(torch.float32)
            scale.reset(token)
        y.sum().backward()

    assert_as_plain(Block().to(device), program, replaying)


def test_no_hook_is_left_on_modules(device, context):
    assert_as_plain(Tower().to(device), train, context)
    with pytest.raises(ZeroDivisionError):
        checkpoint(lambda: 1 / 0)
    assert not nn.modules.module._global_forward_pre_hooks


def test_a_replay_goes_by_the_order_of_attention_kernels_that_its_forward_has_left(request):
    def region(x):
        if not seen:
            torch._C._set_sdp_priority_order(order[::-1])  # As torch does itself on an H100, once.
        seen.append(torch._C._get_sdp_priority_order())
        return x.sin().sin()

    order, seen = torch._C._get_sdp_priority_order(), []
    request.addfinalizer(lambda: torch._C._set_sdp_priority_order(order))
    checkpoint(region, batch("cpu")).sum().backward()
    assert seen == [order[::-1]] * 2
