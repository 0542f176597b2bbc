"""The shapes of a task: all that an algorithm knows about an environment."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

Path = tuple[str | int, ...]


@dataclass(frozen=True)
class Part:
    """One leaf of an observation space, as the network receives it."""

    path: Path
    kind: Literal["numbers", "categories", "image"]
    shape: tuple[int, ...]  # an image's is (height, width, channels)
    counts: tuple[int, ...] = ()  # the number of values of each category

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Spec:
    """The layout of encoded observations and actions.

    An observation is one float32 vector (all numbers, then all categories) and a byte array for
    each image. Stacked frames are joined along the last axis of each, oldest first. An action is
    one float32 vector: an index for each discrete component, then the continuous dimensions
    (a Box's entries), on which ±1 spans the bounds.
    """

    parts: tuple[Part, ...]
    frames: int
    discrete_sizes: tuple[int, ...]  # the number of values of each discrete component
    bounded: tuple[bool, ...]  # for each continuous dimension, whether both of its ends are finite
    limit: int  # actions in an episode; where no time limit is declared, some may take more
    info_metrics: tuple[str, ...] = ()  # from `info`, as "name/sum", "name/mean" or "name/last"

    @property
    def numbers(self) -> int:
        return sum(part.size for part in self.parts if part.kind == "numbers")

    @property
    def categories(self) -> tuple[int, ...]:
        return tuple(count for part in self.parts for count in part.counts)

    @property
    def vector_size(self) -> int:
        return (self.numbers + len(self.categories)) * self.frames

    @property
    def images(self) -> tuple[tuple[int, ...], ...]:
        shapes = (part.shape for part in self.parts if part.kind == "image")
        return tuple((height, width, channels * self.frames) for height, width, channels in shapes)

    @property
    def discrete_values(self) -> int:
        """The length of a mask: every value of every discrete component."""
        return sum(self.discrete_sizes)

    @property
    def continuous_dims(self) -> int:
        return len(self.bounded)

    @property
    def action_size(self) -> int:
        return len(self.discrete_sizes) + self.continuous_dims

    @property
    def noise_size(self) -> int:
        """Uniform numbers a step: a row for each component, one for each dimension, one spare."""
        table = len(self.discrete_sizes) * max(self.discrete_sizes, default=0)
        return table + self.continuous_dims + 1
