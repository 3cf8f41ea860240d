"""Names the module that is running, for reports and errors."""

from __future__ import annotations

import re
import sys
from types import FrameType

from recomputed import _compat
from recomputed._budget.census import Census

# In `layers.3.1`, the last number tells a Sequential's parts apart.
_LAYER_NUMBER = re.compile(r"\b\d+(?=\.)|(?<!\d\.)\b\d+$")


def without_layer_numbers(name: str) -> str:
    return _LAYER_NUMBER.sub("*", name)


class ModuleNames:
    def __init__(self, census: Census) -> None:
        self._census = census
        self._by_root: dict[int, dict[int, str]] = {}

    def current(self) -> str:
        inner = outer = None
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if frame.f_code is _compat.MODULE_CALL:
                inner, outer = inner or frame, frame
            frame = frame.f_back
        if inner is None or outer is None:
            return ""
        module, root = inner.f_locals["self"], outer.f_locals["self"]
        names = self._by_root.get(id(root))
        if names is None:
            self._census.models[id(root)] = root
            names = self._by_root[id(root)] = {id(child): name for name, child in root.named_modules()}
        return names.get(id(module)) or type(module).__name__
