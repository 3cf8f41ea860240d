"""Stand-ins for Triton and C++ kernels: they read and write memory that the dispatcher never sees."""

import ctypes

import numpy as np
import torch
from torch.utils._pytree import tree_leaves


def through_numpy(tensor):
    """torch marks a storage that NumPy has had."""
    return tensor.detach().numpy()


def through_pointer(tensor):
    """This leaves no mark, and runs no op."""
    memory = (ctypes.c_byte * tensor.untyped_storage().nbytes()).from_address(
        tensor.untyped_storage().data_ptr()
    )
    strides = [4 * step for step in tensor.stride()]
    return np.ndarray(tuple(tensor.shape), np.float32, memory, 4 * tensor.storage_offset(), strides)


def _fused_step(tensor, amount):
    tensor.grad = torch.full_like(tensor, -amount)
    torch.optim.SGD([tensor], lr=1, fused=True).step()
    tensor.grad = None


#: Each adds an amount to a tensor on the CPU, and leaves its version as it is.
WRITES_UNSEEN = {
    "data": lambda tensor, amount: tensor.data.add_(amount),
    "fused optimizer": _fused_step,
    "numpy": lambda tensor, amount: through_numpy(tensor).__iadd__(amount),
    "dlpack": lambda tensor, amount: np.from_dlpack(tensor.detach()).__iadd__(amount),
    "capsule": lambda tensor, amount: torch.from_dlpack(torch.to_dlpack(tensor.detach())).add_(amount),
    "pointer": lambda tensor, amount: through_pointer(tensor).__iadd__(amount),
    "apply_": lambda tensor, amount: tensor.detach().apply_(lambda value: value + amount),
}


class FillsItsOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, array, allocate=torch.empty_like):
        out = allocate(x)
        ctx.save_for_backward(out)
        array(out)[...] = np.tanh(array(x))
        return out

    @staticmethod
    def backward(ctx, grad):
        (out,) = ctx.saved_tensors
        return grad * (1 - out * out), None, None


class OverwritesItsInput(torch.autograd.Function):
    """Leaves its gradient in its input, as fused cross-entropy kernels do, and does not say so."""

    @staticmethod
    def forward(ctx, x, array):
        result = np.sin(array(x))
        array(x)[...] = np.cos(array(x))
        ctx.save_for_backward(x)
        return torch.tensor(result)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


class UpdatesInPlace(torch.autograd.Function):
    """Runs no op at all. It returns its input, with `amount` added."""

    @staticmethod
    def forward(ctx, x, array, amount):
        array(x)[...] += amount
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad, None, None


class OverwritesWhatItSaved(torch.autograd.Function):
    """Uses its saved tensor as scratch space in backward, as Inductor's kernels do."""

    @staticmethod
    def forward(ctx, x, array):
        ctx.array = array
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        ctx.array(x)[...] *= 2
        return grad * x, None


class AddsToOthers(torch.autograd.Function):
    """Adds its input to each tensor in a container."""

    @staticmethod
    def forward(ctx, x, container, array):
        for other in tree_leaves(container):
            array(other)[...] += array(x)
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2, None, None


class AddsAndScales(torch.autograd.Function):
    """Runs no op, and owns up to one of its two writes, like a fused residual and norm."""

    @staticmethod
    def forward(ctx, x, residual, array):
        array(residual)[...] += array(x)
        array(x)[...] = np.tanh(array(x))
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad * (1 - ctx.saved_tensors[0] ** 2), None, None
