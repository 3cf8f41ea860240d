"""Names the module that is running, for the report."""

from __future__ import annotations

import sys
from types import FrameType

from recomputed import _torch


class ModuleNames:
    def __init__(self) -> None:
        self._by_root: dict[int, dict[int, str]] = {}

    def current(self) -> str:
        inner = outer = None
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if frame.f_code is _torch.MODULE_CALL:
                inner, outer = inner or frame, frame
            frame = frame.f_back
        if inner is None or outer is None:
            return ""
        module, root = inner.f_locals["self"], outer.f_locals["self"]
        names = self._by_root.get(id(root))
        if names is None:
            names = self._by_root[id(root)] = {id(child): name for name, child in root.named_modules()}
        return names.get(id(module)) or type(module).__name__
