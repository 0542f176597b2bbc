"""Episode seeds. Each purpose has a range of its own, and all fit in 31 bits."""

from __future__ import annotations

import enum
from typing import NamedTuple

from upside.core.experience import Tensor

_GOLDEN = 0x9E3779B97F4A7C15  # 2^64 / φ


class Purpose(enum.Enum):
    """The first seed of a range, and the bits of its size."""

    TRAINING = (0, 30)
    EVALUATION = (2**30, 29)
    SELECTION = (2**30 + 2**29, 29)  # episodes whose scores steer the run


class SeedStream(NamedTuple):
    """Consecutive seeds from a starting point within one purpose's range."""

    first: Tensor
    offset: Tensor
    wrap: Tensor

    @classmethod
    def of(cls, seed: int, purpose: Purpose) -> SeedStream:
        """Start at a multiple of the golden ratio, which puts neighbouring seeds far apart."""
        first, bits = purpose.value
        return cls(first, (seed * _GOLDEN % 2**64) >> (64 - bits), 2**bits - 1)

    def at(self, index: Tensor) -> Tensor:
        """Return the seeds of the episodes with these numbers."""
        return self.first + ((self.offset + index) & self.wrap)
