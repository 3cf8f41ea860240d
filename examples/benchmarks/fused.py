"""A Llama's norm, RoPE and SwiGLU as fused kernels, in the manner of Liger's.

Each is a custom Function that allocates its results and hands pointers to a kernel. RoPE works in place, and
SwiGLU's backward overwrites what it saved. The kernels are torch's own, out of every dispatch mode's sight.
"""

from __future__ import annotations

import contextlib
import ctypes
import types
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@contextlib.contextmanager
def launch(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """The same memory through pointers, so that no dispatch mode or version counter sees a write."""
    pointers = [tensor.data_ptr() for tensor in tensors]
    with torch._C._DisableTorchDispatch(), torch.no_grad():
        yield list(map(_at, pointers, tensors))


def _at(pointer: int, like: Tensor) -> Tensor:
    if not like.is_cpu:  # ctypes cannot reach it, but an alias has a version counter of its own too.
        return like.data
    count = 1 + sum((length - 1) * step for length, step in zip(like.shape, like.stride(), strict=True))
    memory = (ctypes.c_char * (count * like.element_size())).from_address(pointer)
    return torch.frombuffer(memory, dtype=like.dtype).as_strided(like.shape, like.stride())


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        out, scale = torch.empty_like(x), x.new_empty((*x.shape[:-1], 1))
        with launch(x, weight, out, scale) as (x_, weight_, out_, scale_):
            torch.rsqrt(torch.mul(x_, x_, out=out_).mean(-1, keepdim=True) + epsilon, out=scale_)
            torch.mul(x_, scale_, out=out_).mul_(weight_)
        ctx.save_for_backward(x, weight, scale)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        of_x, of_weight = torch.empty_like(x), torch.empty_like(weight)
        with launch(x, weight, scale, gradient, of_x, of_weight) as (
            x_,
            weight_,
            scale_,
            given,
            of_x_,
            of_weight_,
        ):
            normed = x_ * scale_
            torch.sum(torch.mul(given, normed, out=of_x_).flatten(0, -2), 0, out=of_weight_)
            torch.mul(given, weight_, out=of_x_)
            of_x_.sub_(normed.mul_((of_x_ * normed).mean(-1, keepdim=True))).mul_(scale_)
        return of_x, of_weight, None


def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, sign: int) -> None:
    with launch(q, k, cos, sin) as (q_, k_, cos_, sin_):
        cos_, sin_ = (each.unsqueeze(1).chunk(2, -1)[0] for each in (cos_, sin_))
        for first, second in (q_.chunk(2, -1), k_.chunk(2, -1)):
            turned = first * sin_
            first.mul_(cos_).addcmul_(second, sin_, value=-sign)
            second.mul_(cos_).add_(turned, alpha=sign)


class Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        _rotate(q, k, cos, sin, 1)
        ctx.save_for_backward(cos, sin)
        return q, k

    @staticmethod
    def backward(ctx: Any, of_q: Tensor, of_k: Tensor) -> tuple[Tensor, Tensor, None, None]:
        _rotate(of_q, of_k, *ctx.saved_tensors, -1)
        return of_q, of_k, None, None


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        out = torch.empty_like(gate)
        with launch(gate, up, out) as (gate_, up_, out_):
            torch.ops.aten.silu.out(gate_, out=out_).mul_(up_)
        ctx.save_for_backward(gate, up)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        with launch(gate, up, gradient) as (gate_, up_, gradient_):
            of_gate = torch.ops.aten.silu_backward(up_.mul_(gradient_), gate_)
            torch.mul(F.silu(gate_, inplace=True), gradient_, out=up_)
            gate_.copy_(of_gate)
        return gate, up


def _norm(self: Any, x: Tensor) -> Tensor:
    return Norm.apply(x, self.weight, self.variance_epsilon)


def _mlp(self: Any, x: Tensor) -> Tensor:
    return self.down_proj(SwiGLU.apply(self.gate_proj(x), self.up_proj(x)))


def _attention(self: Any, hidden_states: Tensor, position_embeddings: Any, **_: Any) -> tuple[Tensor, None]:
    q, k, v = (
        project(hidden_states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
        for project in (self.q_proj, self.k_proj, self.v_proj)
    )
    q, k = Rope.apply(q, k, *position_embeddings)
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.shape[1] != k.shape[1])
    return self.o_proj(mixed.transpose(1, 2).flatten(2)), None


def fuse(llama: nn.Module) -> None:
    forwards = {"LlamaRMSNorm": _norm, "LlamaMLP": _mlp, "LlamaAttention": _attention}
    for module in llama.modules():
        if (forward := forwards.get(type(module).__name__)) is not None:
            module.forward = types.MethodType(forward, module)
