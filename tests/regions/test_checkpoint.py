"""A region gives plain autograd's result, whatever is done in it and around it."""

import contextlib
import ctypes
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from recomputed import (
    CheckpointError,
    checkpoint,
    checkpoint_sequential,
    is_recomputing,
    recompute_handle_collector_ctx,
    set_checkpoint_debug_enabled,
    set_checkpoint_early_stop,
)
from tests import models
from tests.regions.programs import WIDTH, Block, OpaqueSine, Tower, assert_as_plain, batch, directly, train
from tests.support import assert_identical


def test_dropout_is_drawn_again(device, context):
    assert_as_plain(Tower(dropout=0.3).to(device), train, context, steps=3)


@pytest.mark.parametrize("kind", [models.Decoder, models.ConvNet, models.MixtureOfExperts])
def test_a_whole_model_as_a_region(device, context, kind):
    assert_as_plain(kind().to(device), lambda model, call: call(model, 8).backward(), context, steps=2)


def test_alone_each_region_replays_once(device):
    assert assert_as_plain(Tower().to(device), train).replays() == [1, 1, 1, 1]


def test_without_preserve_rng_state_a_replay_draws_anew(device):
    draws = []

    def function(x):
        draws.append(torch.rand(4, device=device))
        return x.sin()

    checkpoint(function, batch(device), preserve_rng_state=False).sum().backward()
    assert not torch.equal(*draws)


def test_autocast_is_the_forwards(device, context):
    def program(model, call):
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(call)
        loss.backward()

    assert_as_plain(Tower().to(device), program, context)


def test_autocast_around_backward_does_not_reach_the_replay(device, replaying):
    def program(model, call):
        loss = model(call)
        with torch.autocast(device.type, torch.bfloat16):
            loss.backward()

    assert_as_plain(Tower().to(device), program, replaying)


def test_a_weight_that_autocast_has_cached(device, context):
    def program(block, call):
        with torch.autocast(device.type, torch.bfloat16):
            loss = call(block, call(block, block(batch(device)))).sum()
        loss.backward()

    assert_as_plain(Block().to(device), program, context)


def test_inputs_that_need_no_gradient(device, context):
    def program(block, call):
        call(block, batch(device, requires_grad=False)).sum().backward()

    assert_as_plain(Block().to(device), program, context)


def test_no_inputs(device, context):
    def program(block, call):
        call(lambda: block(batch(device))).sum().backward()

    assert_as_plain(Block().to(device), program, context)


def test_keywords_containers_and_structured_results(device, context):
    def program(block, call):
        def function(pair, *, table, scale):
            assert pair[0] is table["again"]
            return {"a": block(pair[0] * scale), "rest": [block(pair[1] + table["b"][0]), None, "text"]}

        x, y, z = (block(batch(device)) for _ in range(3))
        result = call(function, (x, y), table={"again": x, "b": [z]}, scale=2)
        assert result["rest"][1:] == [None, "text"]
        (result["a"] * result["rest"][0]).sum().backward()

    assert_as_plain(Block().to(device), program, context)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[3:5],
        lambda x: x[:32].t(),
        lambda x: x[:1].expand(9, -1),
        lambda x: x[:0],
        lambda x: x[::2],
    ],
    ids=["slice", "transposed", "broadcast", "empty", "strided"],
)
def test_an_input_keeps_its_layout(device, context, view):
    def program(block, call):
        x = view(block(batch(device)))
        stride = x.stride()

        def function(x):
            assert x.stride() == stride
            return block(OpaqueSine.apply(x))

        loss = call(function, x).sum()
        del x
        loss.backward()

    assert_as_plain(Block().to(device), program, context)


def test_sparse_conjugate_and_inference_inputs(device, context):
    def program(block, call):
        sparse = torch.eye(64, device=device).to_sparse()
        conjugate = torch.randn(WIDTH, dtype=torch.cfloat, device=device).conj()
        with torch.inference_mode():
            shift = torch.randn(WIDTH, device=device)

        def function(x, sparse, conjugate, shift):
            return block((torch.sparse.mm(sparse, block(x + shift)) * conjugate).imag)

        call(function, batch(device), sparse, conjugate, shift).sum().backward()

    assert_as_plain(Block().to(device), program, context)


def test_nesting(device, context):
    def program(model, call):
        def halves(blocks, x):
            if len(blocks) == 1:
                return blocks[0](x)
            middle = len(blocks) // 2
            return OpaqueSine.apply(call(halves, blocks[middle:], call(halves, blocks[:middle], x)))

        call(halves, list(model.blocks), batch(device)).sum().backward()

    assert_as_plain(Tower(dropout=0.2).to(device), program, context, steps=3)


@pytest.mark.parametrize("nested", [False, True])
def test_gradients_taken_inside(device, context, nested):
    def program(block, call):
        def penalty(x):
            y = call(block, x) if nested else block(x)
            (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
            return block(slope * y)

        call(penalty, block(batch(device))).sum().backward()

    assert_as_plain(Block(dropout=0.2).to(device), program, context, steps=2)


def test_retain_graph(device, context):
    def program(model, call):
        loss = model(call)
        loss.backward(retain_graph=True)
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()

    assert_as_plain(Tower(dropout=0.2).to(device), program, context)


def test_double_backward(device, context):
    def program(model, call):
        gradients = torch.autograd.grad(model(call), list(model.parameters()), create_graph=True)
        sum(gradient.square().sum() for gradient in gradients).backward()

    assert_as_plain(Tower(dropout=0.2).to(device), program, context)


def test_saved_tensors_read_outside_backward_and_twice(device, context):
    x = batch(device)
    with context:
        y = checkpoint(lambda x: OpaqueSine.apply(x * 2), x)
        assert_identical([y.grad_fn.saved_tensors[0], y.grad_fn.saved_tensors[0]], [x * 2, x * 2])


def test_backward_after_the_block(device, context):
    def program(model, call):
        with context if call is checkpoint else contextlib.nullcontext():
            loss = model(call)
        loss.backward()

    assert_as_plain(Tower(dropout=0.2).to(device), program, steps=3)


@pytest.mark.parametrize("activation", [nn.RReLU(), nn.RReLU(inplace=True)], ids=["out of place", "in place"])
def test_a_replay_does_not_stop_before_rrelu_has_drawn_its_noise(device, context, activation):
    def program(block, call):
        call(lambda x: activation(block(x)), batch(device)).sum().backward()

    assert_as_plain(Block().to(device), program, context)


def test_a_hook_that_the_function_puts_on_its_input_runs_once(device, context):
    x, gradients = batch(device), []

    def function(x):
        x.register_hook(gradients.append)
        return OpaqueSine.apply(x * 2)

    with context:
        checkpoint(function, x).sum().backward()
    assert len(gradients) == 1


def test_ctrl_c_during_a_kernel_of_backward(replaying):
    # A hook written in C, so that the next Python code to run is the library's own.
    send_ctrl_c = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.py_object)(
        ("PyErr_SetInterrupt", ctypes.pythonapi)
    )
    with pytest.raises(KeyboardInterrupt), replaying:
        y = checkpoint(torch.sin, checkpoint(torch.sin, batch("cpu")))
        y.grad_fn.register_hook(send_ctrl_c)
        y.sum().backward()


def test_the_hooks_around_a_region_get_its_inputs_and_nothing_else(device):
    packed = []

    def pack(tensor):
        packed.append(tensor.shape)
        return tensor.detach().cpu()

    def program(block, call):
        packed.clear()
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor.to(device)):
            y = call(block, x=batch(device, requires_grad=False))
        y.sum().backward()

    assert_as_plain(Block().to(device), program)
    assert packed == [(64, WIDTH)]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_grad_it_is_a_plain_call(device, context, mode):
    block, x = Block().to(device), batch(device)
    with context, mode():
        assert_identical(checkpoint(block, x), block(x))


@pytest.mark.parametrize(
    ("option", "override", "reached"),
    [(True, None, 1), (False, None, 2), (True, False, 2), (False, True, 1)],
)
def test_early_stop(device, replaying, option, override, reached):
    ends = []

    def function(x):
        x = OpaqueSine.apply(x * 2)
        ends.append(None)
        return x

    with replaying:
        with contextlib.nullcontext() if override is None else set_checkpoint_early_stop(override):
            y = checkpoint(function, batch(device), early_stop=option)
        y.sum().backward()
    assert len(ends) == reached


def test_early_stop_passes_the_functions_own_handlers(device, replaying):
    def program(block, call):
        def function(x):
            try:
                return block(x)
            except Exception:
                pytest.fail("the function saw the early stop")

        call(function, batch(device)).sum().backward()

    assert_as_plain(Block().to(device), program, replaying)


def test_context_fn_wraps_the_forward_and_every_replay(device):
    entered = []

    @contextlib.contextmanager
    def logging(name):
        entered.append(name)
        yield
        entered.append("left")

    y = checkpoint(torch.sin, batch(device), context_fn=lambda: (logging("forward"), logging("replay")))
    y.sum().backward(retain_graph=True)
    y.sum().backward()
    assert entered == ["forward", "left", "replay", "left", "replay", "left"]


def test_as_a_decorator_of_functions_and_methods(device, context):
    class Decorated(nn.BatchNorm1d):
        @checkpoint()
        def forward(self, x, debug=1.0):
            """The text."""
            return OpaqueSine.apply(super().forward(x) * debug)

    def program(model, call):
        forward = Decorated.forward if call is checkpoint else Decorated.forward.__wrapped__
        forward(model, forward(model, batch(device)), debug=3.0).sum().backward()

    assert Decorated.forward.__doc__ == "The text."
    with recompute_handle_collector_ctx() as handles:
        assert_as_plain(Decorated(WIDTH).to(device), program, context)
    assert len(handles) == 2


@pytest.mark.parametrize("segments", [1, 2, 3, 7])
def test_sequential(device, context, segments):
    shared = nn.Linear(WIDTH, WIDTH)
    layers = [shared, nn.ReLU(inplace=True), Block(), nn.BatchNorm1d(WIDTH), nn.Dropout(), shared, nn.Tanh()]

    def program(model, call):
        x = batch(device)
        (model(x) if call is directly else checkpoint_sequential(model, segments, x)).sum().backward()

    with recompute_handle_collector_ctx() as handles:
        assert_as_plain(nn.Sequential(*layers).to(device), program, context)
    assert len(handles) == segments - 1


def test_reentrant_goes_to_torch_and_gives_no_handle(device, context):
    with recompute_handle_collector_ctx() as handles:
        call = functools.partial(checkpoint, use_reentrant=True)
        model = assert_as_plain(Tower(dropout=0.2).to(device), train, context, call)
    assert handles == []
    assert model.replays() == [1, 1, 1, 1]


def _differently(change):
    return lambda x: OpaqueSine.apply(OpaqueSine.apply(change(x * 2) if is_recomputing() else x * 2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x[:2], r"shape was \(64, 32\), and in the replay is \(2, 32\)"),
        (lambda x: x.double(), "dtype was torch.float32, and in the replay is torch.float64"),
        (lambda x: x.to("meta"), "device was .*, and in the replay is meta"),
        (lambda x: x[:2].double(), r"(?s)tensor 0: shape.*tensor 0: dtype.*tensor 1: shape.*tensor 1: dtype"),
        (lambda x: x.detach(), "the forward saved 2 tensors, and the replay saved 0"),
    ],
    ids=["shape", "dtype", "device", "each", "fewer"],
)
def test_a_replay_that_goes_another_way(device, replaying, change, message):
    with pytest.raises(CheckpointError, match=message), replaying:
        checkpoint(_differently(change), batch(device)).sum().backward()


def test_a_replay_that_saves_more(device, replaying):
    with pytest.raises(CheckpointError, match="saved 2 tensors, and the replay saved 3"), replaying:
        checkpoint(_differently(torch.sin), batch(device), early_stop=False).sum().backward()


def test_determinism_check_none_compares_no_metadata(device):
    function = _differently(lambda x: x.double())
    x = torch.randn(4, device=device, requires_grad=True)
    checkpoint(function, x, determinism_check="none").sum().backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(function(x).sum(), x)[0])


@pytest.mark.parametrize(
    ("option", "override", "lists_ops"), [(True, None, True), (False, True, True), (True, False, False)]
)
def test_debug_lists_the_ops_of_both_runs(device, replaying, option, override, lists_ops):
    with pytest.raises(CheckpointError) as caught, replaying, set_checkpoint_debug_enabled(override):
        checkpoint(_differently(lambda x: F.pad(x, (1, 1))), batch(device), debug=option).sum().backward()
    forward, found, replay = str(caught.value).partition("Ops of the replay")
    assert bool(found) == lists_ops
    if lists_ops:
        assert "aten.mul" in forward and "pad" not in forward and "test_checkpoint.py" in forward
        assert "aten.constant_pad_nd" in replay


def test_a_replay_that_raised_can_be_tried_again(device, replaying):
    def program(block, call):
        failures = [ZeroDivisionError()]

        def function(x):
            x = block(x)
            if is_recomputing() and failures:
                raise failures.pop()
            return block(x)

        loss = call(function, batch(device)).sum()
        if call is checkpoint:
            with pytest.raises(ZeroDivisionError):
                loss.backward(retain_graph=True)
        loss.backward()

    assert_as_plain(Block(dropout=0.2).to(device), program, replaying)


def test_a_device_first_initialized_inside(monkeypatch):
    initialized = []
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: bool(initialized))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    with pytest.raises(RuntimeError, match="device state was initialized in the forward pass"):
        checkpoint(initialized.append, True)
    initialized.clear()
    checkpoint(initialized.append, True, preserve_rng_state=False)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda x: checkpoint(torch.sin, x, determinism_check="all"), ValueError, "determinism_check"),
        (lambda x: checkpoint(x), TypeError, "needs a function"),
        (lambda x: checkpoint(None, x), ValueError, "no function"),
        (lambda x: checkpoint(torch.sin, x, use_reentrant=True, debug=True), ValueError, "use_reentrant"),
        (lambda x: checkpoint(torch.sin, input=x, use_reentrant=True), ValueError, "keyword"),
        (
            lambda x: checkpoint(torch.sin, x, use_reentrant=True, respect_saved_tensors_hooks=True),
            ValueError,
            "use_reentrant=False",
        ),
        (lambda x: checkpoint(torch.sin, x, context_fn=None), TypeError, "context_fn"),
        (lambda x: checkpoint(torch.sin, x, context_fn=contextlib.nullcontext), TypeError, "two context"),
        (lambda x: checkpoint_sequential([torch.sin], 2, x), ValueError, "segments"),
        (lambda x: checkpoint_sequential([torch.sin], 0, x), ValueError, "segments"),
        (lambda x: checkpoint_sequential([torch.sin], 1, x, mask=x), ValueError, "mask"),
    ],
)
def test_bad_arguments(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(batch("cpu"))


def test_a_forward_context_that_swallows_an_error():
    def contexts():
        return contextlib.suppress(ZeroDivisionError), contextlib.nullcontext()

    with pytest.raises(RuntimeError, match="context_fn suppressed"):
        checkpoint(lambda: 1 / 0, context_fn=contexts)
