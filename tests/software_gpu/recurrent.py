"""cuDNN's recurrent nets, as far as their dropout goes: a time-major `nn.RNN` with tanh and biases.

The masks come from a buffer that each call moves on. It is seeded anew whenever the flag on torch's real
generator says so.
"""

import contextlib
import ctypes
import os

import torch

from tests.software_gpu.twins import aten, twin

_TANH, _WEIGHTS_PER_LAYER = 1, 4


@twin
def _cudnn_init_dropout_state(dropout, train, dropout_seed, **options):
    return torch.tensor([dropout_seed] * 32).view(torch.uint8)


def _by_layer(weights):
    return [weights[at : at + _WEIGHTS_PER_LAYER] for at in range(0, len(weights), _WEIGHTS_PER_LAYER)]


@twin
def _cudnn_rnn(x, weights, stride, flat, hx, *rest):
    dropout, train, _, _, state = rest[-5:]
    reserve, last = [], []
    for layer, (w_ih, w_hh, b_ih, b_hh) in enumerate(_by_layer(weights)):
        mask = torch.ones_like(x)
        if layer and dropout and train:
            seed = int(state.view(torch.int64).add_(1)[0])
            mask.bernoulli_(1 - dropout, generator=torch.Generator().manual_seed(seed)).div_(1 - dropout)
        states = [hx[layer]]
        for row in x * mask:
            states.append((row @ w_ih.T + b_ih + states[-1] @ w_hh.T + b_hh).tanh())
        x = torch.stack(states[1:])
        reserve += [mask, x]
        last.append(states[-1])
    flat = torch.cat([each.flatten() for each in weights])
    return x, torch.stack(last), x.new_empty(0), torch.stack(reserve).view(torch.uint8), flat


@twin
def _cudnn_rnn_backward(x, weights, stride, flat, hx, cx, output, of_output, of_last, *rest):
    reserve = rest[-2].view(x.dtype)
    masks, outputs = reserve[::2], reserve[1::2]
    of_x = torch.zeros_like(output) if of_output is None else of_output
    of_hx, of_weights = torch.zeros_like(hx) if of_last is None else of_last.clone(), []
    for layer, (w_ih, w_hh, _, _) in reversed(list(enumerate(_by_layer(weights)))):
        of_sums = torch.empty_like(output)
        for time in reversed(range(len(x))):
            of_sums[time] = (of_x[time] + of_hx[layer]) * (1 - outputs[layer, time].square())
            of_hx[layer] = of_sums[time] @ w_hh
        given = (outputs[layer - 1] if layer else x) * masks[layer]
        earlier = torch.cat([hx[layer : layer + 1], outputs[layer, :-1]])
        products = [of_sums.flatten(0, 1).T @ each.flatten(0, 1) for each in (given, earlier)]
        of_weights[:0] = [*products, of_sums.sum((0, 1)), of_sums.sum((0, 1))]
        of_x = of_sums @ w_ih * masks[layer]
    return of_x, of_hx, None, of_weights


@contextlib.contextmanager
def cudnn_rnn():
    """Inside, `nn.RNN` goes the way that it does with cuDNN. Its input has to be as wide as its state."""
    kernels, buffers = ctypes.PyDLL(os.environ["SOFTWARE_GPU_KERNELS"]), {}

    def run(x, hx, weights, has_biases, layers, dropout, train, bidirectional, batch_first):
        assert has_biases and not bidirectional and not batch_first
        device = x.device
        if dropout and train and (kernels.software_gpu_take_rnn_flag(device.index) or device not in buffers):
            seed = torch.empty((), dtype=torch.int64, device=device).random_().item()
            buffers[device] = aten._cudnn_init_dropout_state(
                dropout, train, seed, dtype=torch.uint8, device=device
            )
        shape = (_TANH, hx.size(2), 0, layers, False, dropout, train, False, [])
        return aten._cudnn_rnn(x, weights, _WEIGHTS_PER_LAYER, None, hx, None, *shape, buffers.get(device))[
            :2
        ]

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("rnn_tanh.input", run, "AutogradCUDA")
        yield
