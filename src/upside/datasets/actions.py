"""Encoding logged actions, none of which may be moved by more than rounding."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from upside.core.actions import ActionCodec
from upside.core.observations import BadValue, read
from upside.core.spaces import field_name, leaves

_ROUNDING = 1e-3  # 3.142 stands for a bound of π
_FLOAT32_ROUNDING = 1e-6


def _bounds_with_rounding(box: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    low, high = (bound.astype(float).clip(-1e300, 1e300) for bound in (box.low, box.high))
    if box.low.dtype.kind != "f":
        return low - _ROUNDING, high + _ROUNDING

    def slack(size: np.ndarray) -> np.ndarray:
        width = high - low
        return _ROUNDING * np.minimum(size, width) + _FLOAT32_ROUNDING * (size + width.clip(0, 1))

    return low - slack(abs(low)), high + slack(abs(high))


class ExactEncoder:
    """Encodes as an `ActionCodec` does, but refuses an action that it would clip or round."""

    def __init__(self, codec: ActionCodec) -> None:
        self._codec = codec
        self._boxes = [
            (path, leaf, *_bounds_with_rounding(leaf))
            for path, leaf in leaves(codec.space, "action")
            if isinstance(leaf, spaces.Box)
        ]

    def __call__(self, action: Any) -> np.ndarray:
        for path, box, low, high in self._boxes:
            value = read(action, path, box.shape, np, "action")
            fits = (low <= value) & (value <= high)
            if box.low.dtype.kind != "f" and fits.all():
                fits = abs(value - value.astype(float).round()) <= _ROUNDING
            if not fits.all():
                place = tuple(np.argwhere(~fits)[0].tolist())
                name = field_name("action", (*path, *place))
                raise BadValue(f"an {name} of {value[place]:g}, outside {_on_one_line(box)}")
        return self._codec.encode(action)


def _on_one_line(box: spaces.Box) -> str:
    return " ".join(str(box).split())
