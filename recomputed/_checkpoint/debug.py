"""Op traces for the error of a region whose replay went another way."""

from __future__ import annotations

import os
import traceback
from typing import Any

import torch

from recomputed import _compat
from recomputed._record.ops import describe
from recomputed._record.traits import tensors_in

_LIBRARIES = (os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__)))


class OpLog(_compat.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []

    @_compat.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        _compat.resolve_lazy_bits()
        result = describe(func).call(*args, **(kwargs or {}))
        if func is not torch.ops.aten.detach.default:
            frames = [f for f in traceback.extract_stack() if not f.filename.startswith(_LIBRARIES)]
            place = f"  at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
            self.lines.append(f"  {func}({_describe(args)}) -> {_describe(result)}{place}")
        return result


def _describe(values: Any) -> str:
    return ", ".join(f"{t.dtype}{'' if t.is_nested else list(t.shape)}" for t in tensors_in(values))
