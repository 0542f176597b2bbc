"""From a member of an observation space to arrays."""

from __future__ import annotations

import math
from decimal import Decimal
from numbers import Real
from types import ModuleType
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from upside.core.errors import UsageError
from upside.core.experience import Tensor
from upside.core.images import ImageFormat, is_image
from upside.core.nesting import brief
from upside.core.protocols import Perception
from upside.core.spaces import discrete_sizes, field_name, leaves
from upside.core.spec import Part, Path

_PLAIN = (float, int, np.floating, np.integer, np.bool_)


class BadValue(UsageError):
    """A value does not fit its space. The message is a noun phrase that names the value."""


def as_number(value: Any) -> float | None:
    """Return a real number, or the only one in an array or a list. Dates and text are none."""
    try:
        if isinstance(value, _PLAIN) and not isinstance(value, np.timedelta64):
            return float(value)
        if isinstance(value, list | tuple):
            value = np.asarray(value)
        if hasattr(value, "shape"):  # NumPy, JAX, PyTorch, pandas
            is_time = getattr(value.dtype, "kind", "") in ("m", "M")
            if is_time or math.prod(value.shape) != 1:
                return None
            value = value.item()
        is_real = isinstance(value, Real | Decimal | np.bool_)
        return float(value) if is_real and not isinstance(value, np.timedelta64) else None
    except AttributeError, OverflowError, TypeError, ValueError:
        return None


def as_array(value: Any, xp: ModuleType) -> Tensor | None:
    """Return an array of real numbers, or None if the value holds anything else."""
    try:
        array = xp.asarray(value)
    except TypeError, ValueError:
        return None
    if array.dtype.kind in "fiub":
        return array
    if array.dtype.kind != "O":
        return None
    numbers = list(map(as_number, array.flat))
    if None in numbers:
        return None
    are_flags = all(isinstance(item, bool | np.bool_) for item in array.flat)
    return np.array(numbers, bool if are_flags else float).reshape(array.shape)


def read(
    value: Any, path: Path, shape: tuple[int, ...], xp: ModuleType, root: str = "observation"
) -> Tensor:
    """Fetch one leaf of a nested value by key, as an array of the declared shape."""
    try:
        for key in path:
            value = value[key]
    except KeyError, IndexError, TypeError:
        raise BadValue(f"an {root} without {field_name('', path)}") from None
    if (array := as_array(value, xp)) is None:
        raise BadValue(f"an {field_name(root, path)} that is not numeric: {brief(value)}")
    if array.shape == shape:
        return array
    if array.size == 1 == np.prod(shape):
        return array.reshape(shape)
    raise BadValue(
        f"an {field_name(root, path)} of shape {array.shape}, where its space has shape {shape}"
    )


def not_finite(value: float) -> str:
    """Name a value that is not finite, as an adjective with its article."""
    return "a NaN" if np.isnan(value) else "an infinite"


class ObservationCodec:
    """Encodes one observation as `Spec` describes, in NumPy or in JAX.

    Numbers become (x − origin) / unit before they are cast to float32, so that neither a large
    offset nor an extreme scale costs precision.
    """

    def __init__(
        self,
        space: Space[Any],
        perception: Perception,
        origin: tuple[float, ...] = (),
        unit: tuple[float, ...] = (),
    ) -> None:
        self._numbers: list[tuple[Path, tuple[int, ...]]] = []
        self._categories: list[tuple[Path, Any, Tensor]] = []
        self._images: list[tuple[Path, tuple[int, ...], ImageFormat]] = []
        parts = []
        for path, leaf in leaves(space, "observation"):
            if is_image(leaf):
                convert = ImageFormat(leaf, perception)
                self._images.append((path, leaf.shape, convert))
                parts.append(Part(path, "image", convert.shape))
            elif isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
                counts = discrete_sizes(leaf)
                self._categories.append((path, leaf, counts))
                parts.append(Part(path, "categories", leaf.shape or (), tuple(counts.tolist())))
            else:
                self._numbers.append((path, leaf.shape))
                parts.append(Part(path, "numbers", leaf.shape))
        self.parts = tuple(parts)
        if not sum(part.size for part in parts):
            raise UsageError("the observation space is empty")
        if (perception.grayscale or perception.resize) and not self._images:
            raise UsageError("grayscale and resize apply to images, and the observation has none")
        self._origin, self._unit = np.array(origin), np.array(unit)
        # An array of this shape is its own encoding.
        flat = isinstance(space, spaces.Box) and len(space.shape) == 1
        self.plain_shape = space.shape if flat and not origin else None

    def numbers(self, observation: Any, xp: ModuleType = np) -> Tensor:
        """Return the observation's plain numbers, in their own units and precision."""
        pieces = [read(observation, path, shape, xp).ravel() for path, shape in self._numbers]
        return pieces[0] if len(pieces) == 1 else xp.concatenate(pieces or [xp.zeros(0)])

    def encode(self, observation: Any, xp: ModuleType = np) -> tuple[Tensor, list[Tensor]]:
        """Return the vector and the images. They may be views of the observation."""
        vector = self.numbers(observation, xp)
        if self._origin.size:
            vector = (vector - self._origin) / self._unit
        if self._categories:
            indices = [self._index(observation, *entry, xp) for entry in self._categories]
            vector = xp.concatenate([vector, *indices])
        images = []
        for path, shape, convert in self._images:
            image = read(observation, path, shape, xp)
            if xp is np and image.dtype.kind == "f" and not np.isfinite(total := image.sum()):
                raise BadValue(f"{not_finite(total)} pixel in {field_name('observation', path)}")
            images.append(convert(image, xp))
        return vector, images

    def field_at(self, index: int) -> str:
        """Name the value at one place of a frame's vector."""
        for path, shape in [*self._numbers, *((p, s.shape) for p, s, _ in self._categories)]:
            if index < np.prod(shape):
                place = tuple(map(int, np.unravel_index(index, shape)))
                return field_name("observation", (*path, *place))
            index -= int(np.prod(shape))
        raise IndexError(index)

    @staticmethod
    def _index(observation: Any, path: Path, space: Any, counts: Tensor, xp: ModuleType) -> Tensor:
        value = read(observation, path, space.shape, xp)
        index = (value - space.start).ravel()
        if xp is np and not ((index >= 0) & (index < counts)).all():
            raise BadValue(f"an {field_name('observation', path)} of {value}, outside {space}")
        return index
