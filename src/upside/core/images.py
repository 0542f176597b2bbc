"""Recognising images in a space, and bringing them to bytes with the channels last."""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

import numpy as np
from gymnasium import spaces

from upside.core.errors import UsageError
from upside.core.experience import Tensor
from upside.core.protocols import Perception

_RANGES = ((0, 1), (-1, 1), (0, 255))
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def _image_axes(shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the axes of height and width. A fourth axis is a stack of frames, and comes first."""
    if len(shape) == 2:
        return 0, 1
    first, middle, last = shape[-3:]
    channels_first = first < last and last > 4 and first != middle
    height = len(shape) - 3 + channels_first
    return height, height + 1


def _channels_last(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the order of axes that puts height and width first."""
    axes = _image_axes(shape)
    return (*axes, *(axis for axis in range(len(shape)) if axis not in axes))


def is_image(space: Any) -> bool:
    """Bytes of at least 5 × 5, or floats with a picture's range and shape."""
    if not isinstance(space, spaces.Box) or not 2 <= len(space.shape) <= 4:
        return False
    height, width = (space.shape[axis] for axis in _image_axes(space.shape))
    if space.dtype == np.uint8:
        return min(height, width) >= 5
    # Rounding to bytes would harm a table of numbers, so one without channels must be large.
    smallest = 48 if len(space.shape) == 2 else 16
    ranged = any((space.low == low).all() and (space.high == high).all() for low, high in _RANGES)
    return min(height, width) >= smallest and ranged


def perceived_shape(space: spaces.Box, perception: Perception) -> tuple[int, ...]:
    """Return the height, width and channels of one frame as the network gets it."""
    if len(perception.resize) > 2:
        raise UsageError(f"resize takes height,width or one size, not {perception.resize}")
    height, width, *rest = (space.shape[axis] for axis in _channels_last(space.shape))
    size = (perception.resize * 2)[:2] or (height, width)
    return (*size, math.prod(rest) // (3 if perception.grayscale and rest[-1:] == [3] else 1))


class _Scaling:
    """Gives each new row of an array the mean of the old rows under it.

    One matrix product would do, but nearly all of it is zeros, and BLAS would spread it over the
    cores that are stepping environments.
    """

    def __init__(self, old: int, new: int) -> None:
        edges = np.linspace(0, old, new + 1)[:, None]
        rows = edges[:-1].astype(int) + np.arange(-(-old // new) + bool(old % new))
        overlap = np.minimum(edges[1:], rows + 1) - np.maximum(edges[:-1], rows)
        self._rows = rows.clip(max=old - 1)
        self._weights = (overlap.clip(0) * new / old).astype(np.float32)[:, None]

    def __call__(self, array: Tensor) -> Tensor:
        under = array[self._rows].astype(np.float32, copy=False)
        scaled = self._weights @ under.reshape(*self._rows.shape, -1)
        return scaled.reshape(len(scaled), *array.shape[1:])


class ImageFormat:
    """The conversion of one image space, as array operations that NumPy and JAX both run."""

    def __init__(self, space: spaces.Box, perception: Perception) -> None:
        self.shape, self._order = perceived_shape(space, perception), _channels_last(space.shape)
        height, width, *rest = (space.shape[axis] for axis in self._order)
        self._grey = self.shape[2] != math.prod(rest)
        low, high = (0, 255) if space.dtype == np.uint8 else (space.low.min(), space.high.max())
        self._gain = 255 / (float(high) - float(low))
        self._shift = 0.5 - float(low) * self._gain
        self._resize = self.shape[:2] != (height, width)
        self._rows, self._columns = _Scaling(height, self.shape[0]), _Scaling(width, self.shape[1])
        self._exact = space.dtype == np.uint8 and not (self._grey or self._resize)

    def __call__(self, image: Tensor, xp: ModuleType) -> Tensor:
        image = image.transpose(self._order)
        if not self._exact:
            image = self._rows(image) if self._resize else image.astype(np.float32)
            if self._grey:
                image = (image.reshape(len(image), -1, 3) @ _LUMA).reshape(image.shape[:-1])
            if self._resize:
                image = self._columns(image.swapaxes(0, 1)).swapaxes(0, 1)
            image = xp.clip(image * self._gain + self._shift, 0, 255)
        return image.astype(np.uint8, copy=False).reshape(self.shape)
