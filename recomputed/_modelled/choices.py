"""The functions for which torch runs other ops on CUDA than on a CPU, and so saves other tensors."""

from __future__ import annotations

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

_aten = torch.ops.aten
_plain_dropout = F.dropout
_ALIGNMENT, _MOST_FLASH_WIDTH = 8, 256


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if training and 0 < p < 1 and not inplace:
        return torch.native_dropout(input, p, True)[0]
    return _plain_dropout(input, p, training, inplace)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Flash attention if it can be used, or else the memory-efficient kernel, or else plain ops."""
    width, inputs = query.shape[-1], (query, key, value)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
    if query.element_size() == 2 and attn_mask is None and width == value.shape[-1] <= _MOST_FLASH_WIDTH:
        padded = _aten._scaled_dot_product_flash_attention(
            *map(_padded, inputs), dropout_p, is_causal, scale=scale
        )
        result = padded[0][..., :width] if width % _ALIGNMENT else padded[0]
    elif query.shape[1] == key.shape[1] and not any(
        each.shape[-1] * each.element_size() % 16 for each in inputs
    ):
        if attn_mask is not None:
            attn_mask = _padded(attn_mask)[..., : key.shape[-2]].expand(*query.shape[:-1], key.shape[-2])
        result = _aten._scaled_dot_product_efficient_attention(
            *inputs, attn_mask, torch.is_grad_enabled(), dropout_p, is_causal, scale=scale
        )[0]
    else:
        result = _aten._scaled_dot_product_attention_math(
            *inputs, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    return cast(Tensor, result)


def _padded(tensor: Tensor) -> Tensor:
    missing = -tensor.shape[-1] % _ALIGNMENT
    return F.pad(tensor, (0, missing)) if missing else tensor
