"""Writes that autograd refuses, writes that it allows, and writes that it never hears of."""

import pytest
import torch
import torch.nn.functional as F

from tests.hazards.ways import N

STALE_WRITES = {
    "itself": lambda y: y.add_(1),
    "a view": lambda y: y[3].zero_(),
    "a detached alias": lambda y: y.detach().mul_(2),
    "without grad": torch.no_grad()(lambda y: y.mul_(2)),
    "in inference mode": torch.inference_mode()(lambda y: y.mul_(2)),
    "as out=": lambda y: torch.ones(N, N, out=y.detach()),
    "by a foreach op": lambda y: torch._foreach_mul_([y.detach()], 2),
    "of its geometry": lambda y: y.t_(),
}


@pytest.mark.parametrize("write", STALE_WRITES.values(), ids=STALE_WRITES)
def test_a_write_to_a_saved_tensor_is_refused(way, write):
    def layer(model, x):
        y = x.sigmoid()
        write(y)
        return y * 2

    way.check_refused(layer)


@pytest.mark.parametrize("name", ["weight", "batch"])
def test_a_write_to_a_saved_weight_or_batch_is_refused(way, name):
    way.check_refused(lambda model, x: x, lambda model: getattr(model, name).detach().add_(1))


def test_a_version_bump_is_noticed_after_the_bytes_have_left(way):
    def layer(model, x):
        y = x.sigmoid()
        model.aliases = [y.detach()]
        model.aliases[0].data = y.new_empty(0)
        return y * 2

    way.check_refused(layer, lambda model: model.aliases[0].add_(1))


def test_a_write_after_the_block_is_refused(way):
    def after(model, loss):
        model.batch.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        model.seen.append(loss.detach())

    way.check(lambda model, x: x, after=after)


ALLOWED_WRITES = {
    "relu_": lambda x: x.relu_(),
    "+=": lambda x: x.add_(x.detach().cos()),
    "part": lambda x: x[:, ::2].mul_(2),
    "copy_": lambda x: x.copy_(x.flip(0)),
    "index_put_": lambda x: x.index_put_((x > 0,), x.new_ones(())),
    "dropout_": lambda x: F.dropout(x, inplace=True),
    "without grad": torch.no_grad()(lambda x: x.mul_(2)),
    "data": lambda x: x.data.mul_(2),
    "out=": lambda x: torch.rand(N, N, out=x.detach()),
    "storage": lambda x: x.untyped_storage().fill_(0),
    "set_": lambda x: x.data.set_(torch.ones_like(x)),
    "resize_": lambda x: x.data.resize_(2 * N, N).fill_(1),
    "new data": lambda x: setattr(x, "data", torch.ones_like(x)),
    "numpy": lambda x: x.detach().cpu().numpy().fill(1),
}


@pytest.mark.parametrize("write", ALLOWED_WRITES.values(), ids=ALLOWED_WRITES)
def test_a_write_to_the_input_of_a_recipe(way, write):
    def layer(model, x):
        before = (x + 1).sin()
        write(x)
        return before * (x + 2).sin()

    way.check(layer)


@pytest.mark.parametrize("name", ["data", "storage", "resize_", "numpy"])
def test_backward_sees_an_unversioned_write_to_a_saved_tensor(way, name):
    def layer(model, x):
        y = x.sigmoid()
        before = (y + 1).sin()
        ALLOWED_WRITES[name](y)
        return before * (y + 2).sin()

    way.check(layer)


@pytest.mark.parametrize("refill", [torch.Tensor.normal_, lambda t: t.data.add_(1)], ids=["versioned", "not"])
def test_a_reused_batch_buffer(way, refill):
    def layer(model, x):
        refill(model.buffer)
        return (x + model.buffer).sin()

    def after(model, loss):
        refill(model.buffer)
        loss.backward()

    way.learning_steps = 1
    way.check(layer, setup=lambda model: setattr(model, "buffer", model.batch * 2), after=after)


def test_a_batch_buffer_that_numpy_refills(way):
    def setup(model):
        model.array = torch.zeros(N, N).numpy().copy()
        model.buffer = torch.from_numpy(model.array)

    def layer(model, x):
        model.array += 1
        return (x + model.buffer.to(x.device)).sin() * torch.from_numpy(model.array).to(x.device)

    way.check(layer, setup=setup)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_a_sparse_tensor_writes_the_dense_one_that_it_wraps(way):
    def layer(model, x):
        values = x.detach()[0].cos()
        where = torch.arange(N, device=x.device)[None]
        sparse = torch.sparse_coo_tensor(where, values, (N,), is_coalesced=True, check_invariants=False)
        sparse.neg_()
        return x * values

    way.check(layer)


def test_a_saved_storage_is_emptied_and_refilled_for_backward(way):
    def layer(model, x):
        y, copy, before = x.sin(), x.detach().clone(), (x + 1).sin()
        x.untyped_storage().resize_(0)

        def refill(grad):
            x.untyped_storage().resize_(copy.nbytes)
            x.data.copy_(copy)
            hook.remove()

        hook = y.register_hook(refill)
        return y * before

    way.check(layer)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("affine", [True, False])
def test_batch_norm_statistics_are_updated_once_and_read_as_they_were(way, affine, dtype):
    def layer(model, x):
        before = (x + model.norm.running_mean).sin()
        y = model.norm(x.to(dtype)).sin().float()
        return before * y * (x + model.norm.running_mean).sin()

    way.check(layer, setup=lambda m: setattr(m, "norm", torch.nn.BatchNorm1d(N, affine=affine).to(m.device)))


@pytest.mark.parametrize("inplace", [False, True])
def test_rrelu_fills_its_noise_after_saving_it(way, inplace):
    way.check(lambda model, x: F.rrelu(x, training=True, inplace=inplace))


def reads_bias(model, x):
    """Autograd does not save the bias, so it allows a write before backward. A recipe reads it."""
    return (x + model.bias).sin()


@pytest.mark.parametrize("kind", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
def test_an_optimizer_steps_between_forward_and_backward(way, kind):
    def backward(model, loss):
        model.bias.grad = torch.ones_like(model.bias)
        torch.optim.Adam([model.bias], lr=1, **kind).step()
        loss.backward()

    way.check(reads_bias, backward)


PARAMETER_WRITES = {
    "data": lambda p: p.data.add_(1),
    "detached": lambda p: p.detach().add_(1),
    "data without grad": torch.no_grad()(lambda p: p.data.add_(1)),
    "read, then data": lambda p: p.data.add_(p.data.cos()),
    "new data": lambda p: setattr(p, "data", p.data + 1),
}


@pytest.mark.parametrize("write", PARAMETER_WRITES.values(), ids=PARAMETER_WRITES)
def test_a_parameter_is_written_inside_the_block(way, write):
    def backward(model, loss):
        write(model.bias)
        loss.backward()

    way.check(reads_bias, backward)


def share_one_buffer(model):
    """As cuDNN's recurrent nets and several distributed optimizers do."""
    model.flat = torch.randn(2 * N, device=model.device)
    model.first, model.second = (torch.nn.Parameter(torch.empty_like(model.bias)) for _ in range(2))
    model.first.data, model.second.data = model.flat.chunk(2)


def reads_both(model, x):
    return (x + model.first).sin() * (x + model.second).sin()


@pytest.mark.parametrize("name", ["flat", "first", "second"])
def test_parameters_that_share_a_buffer_are_written_inside_the_block(way, name):
    def setup(model):
        share_one_buffer(model)
        model.second.detach().mul_(2)

    def backward(model, loss):
        getattr(model, name).data.add_(1)
        loss.backward()

    way.check(reads_both, backward, setup=setup)


def test_an_optimizer_steps_inside_backward(way):
    def setup(model):
        model.bias.register_post_accumulate_grad_hook(lambda p: p.detach().sub_(p.grad).shape and None)

    way.check(reads_bias, setup=setup)


def test_a_backward_hook_writes_what_the_next_forward_reads(way):
    def backward(model, loss):
        state = (model.weight * 2).detach()
        loss.register_hook(lambda grad: state.data.add_(1).shape and None)
        loss.backward()
        model.loss(lambda model, x: (x + state).sin()).backward()

    way.check(lambda model, x: x, backward)
