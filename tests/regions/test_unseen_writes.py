"""A replay never reads what was written with no new version, and never leaves a weight changed."""

import contextlib

import pytest
import torch
from torch import nn

from recomputed import CheckpointError, checkpoint, recompute_handle, recompute_handle_collector_ctx
from tests.hazards.kernels import WRITES_UNSEEN
from tests.hazards.test_unseen_writes import ALIASES, REBINDINGS
from tests.regions.programs import (
    WIDTH,
    Block,
    OpaqueSine,
    Rounding,
    assert_as_plain,
    batch,
    hooked,
    plain_gradients,
)
from tests.support import assert_identical

CPU = torch.device("cpu")


def forward(context, function, x):
    with context, recompute_handle_collector_ctx() as handles:
        return checkpoint(function, x).sum(), handles


@pytest.mark.parametrize("through_a_handle", [False, True])
@pytest.mark.parametrize("write", WRITES_UNSEEN)
def test_a_weight_that_is_written_between_two_backwards(replaying, write, through_a_handle):
    block, x = Block(), batch(CPU)
    loss, (handle,) = forward(replaying, block, x)
    WRITES_UNSEEN[write](block.layers[0].bias, 0)
    if isinstance(replaying, contextlib.nullcontext):  # A scheduler would keep what it has replayed.
        assert_identical(torch.autograd.grad(loss, x, retain_graph=True)[0], plain_gradients(block, x)[0])
    WRITES_UNSEEN[write](block.layers[0].bias, 1)
    with pytest.raises(CheckpointError, match="with no new version"):
        recompute_handle(handle, "early") if through_a_handle else loss.backward()


@pytest.mark.parametrize("alias", [name for name in ALIASES if name != "pointer"])
def test_an_alias_of_a_weight_from_before_the_forward(replaying, alias):
    block = Block()
    values = ALIASES[alias](block.layers[0].bias)
    loss, _ = forward(replaying, block, batch(CPU))
    values += 1
    with pytest.raises(CheckpointError, match="with no new version"):
        loss.backward()


def test_a_weight_that_is_given_other_data(replaying):
    block, x = Block(), batch(CPU)
    bias = block.layers[0].bias
    kept, changed = (forward(replaying, block, x)[0] for _ in range(2))
    own, bias.data = bias.data, bias.data + 1
    with pytest.raises(CheckpointError, match="with no new version"):
        changed.backward()
    bias.data = own
    assert_identical(torch.autograd.grad(kept, x)[0], plain_gradients(block, x)[0])


@pytest.mark.parametrize("write", ["data", "numpy", "pointer", "earlier numpy"])
@pytest.mark.parametrize("is_captured", [False, True])
def test_an_input_that_is_written(write, is_captured):
    x, shift = batch(CPU), batch(CPU, requires_grad=False)
    array = shift.numpy() if write == "earlier numpy" else None
    if is_captured:
        loss = checkpoint(lambda x: (x + shift).sin(), x).sum()
    else:
        loss = checkpoint(lambda x, shift: (x + shift).sin(), x, shift).sum()
    WRITES_UNSEEN[write](shift, 1) if array is None else array.fill(1)
    with pytest.raises(CheckpointError, match="with no new version"):
        loss.backward()


def test_an_ordinary_loop_takes_no_checksum(context):
    block = Block()
    optimizer = torch.optim.AdamW(block.parameters(), fused=True)
    for _ in range(5):
        with torch.profiler.profile(record_shapes=True) as profile:
            with context:
                loss = checkpoint(
                    nn.Sequential(block.layers[0], nn.Tanh(), block.layers[1]), batch(CPU)
                ).sum()
                loss.backward()
            optimizer.step()
    assert not any(e.name == "aten::sum" and e.input_dtypes[0] == "long int" for e in profile.events())


@pytest.mark.parametrize("layer", REBINDINGS)
def test_new_data_inside_a_region(context, device, layer):
    model = nn.ModuleDict({"linear": nn.Linear(WIDTH, WIDTH)}).to(device)

    def program(model, call):
        x = model.linear(batch(device))
        call(lambda x: OpaqueSine.apply(layer(model, OpaqueSine.apply(x))), x).sum().backward()

    assert_as_plain(model, program, context, steps=2)


def test_new_data_in_a_saved_input_after_the_region(context, device):
    def program(block, call):
        x = batch(device)
        loss = call(block, x).sum()
        x.data = x.data.sign()
        loss.backward()

    assert_as_plain(Block().to(device), program, context, steps=2)


class RoundingInline(Rounding):
    def forward(self, x):
        self.round()
        x = super().forward(x)
        self.restore()
        return x


class Negating(nn.Linear):
    def forward(self, x):
        self.bias.detach().neg_()
        x = super().forward(x)
        self.bias.detach().neg_()
        return x


LAST_LAYERS = {
    "always_call": lambda: hooked(True),
    "a pair of hooks": lambda: hooked(False),
    "inline": lambda: RoundingInline(WIDTH, WIDTH),
    "in place": lambda: Negating(WIDTH, WIDTH),
}


@pytest.mark.parametrize("last", LAST_LAYERS)
def test_a_replay_gets_as_far_as_putting_a_weight_back(replaying, device, last):
    def program(model, call):
        call(model, batch(device)).square().sum().backward()

    model = nn.Sequential(Block(), LAST_LAYERS[last]()).to(device)
    used = assert_as_plain(model, program, replaying)
    assert used[0].replays
    assert_identical(used.state_dict(), model.state_dict())


@pytest.mark.parametrize("is_global", [False, True])
def test_an_always_call_hook_runs_in_every_call(is_global):
    layer, calls = nn.Linear(WIDTH, WIDTH), []
    register = nn.modules.module.register_module_forward_hook if is_global else layer.register_forward_hook
    with register(lambda *_: calls.append(None), always_call=True):
        checkpoint(layer, batch(CPU)).sum().backward()
    assert len(calls) == 2
