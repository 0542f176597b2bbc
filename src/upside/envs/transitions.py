"""Reading transitions from a log of boards."""

from __future__ import annotations

from typing import Any

import numpy as np

from upside.core.experience import Percept, Trajectory
from upside.envs.board import percept_of


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Allocate on a 64-byte boundary, where JAX reads in place and untouched pages stay free."""
    size = int(np.prod(shape)) * dtype.itemsize
    block = np.zeros(size + 64, np.uint8)
    start = -block.ctypes.data % 64
    return block[start : start + size].view(dtype).reshape(shape)


def _own(array: np.ndarray) -> np.ndarray:
    """Return a contiguous copy."""
    if array.nbytes < 2**16:
        return array.copy()
    copy = aligned_zeros(array.shape, array.dtype)
    copy[...] = array
    return copy


def copy_of(percept: Percept, index: Any) -> Percept:
    vector, images, *rest = percept
    pictures = tuple(_own(image[index]) for image in images)
    return Percept(_own(vector[index]), pictures, *(_own(array[index]) for array in rest))


def transitions(
    records: dict[str, np.ndarray], carries: np.ndarray, before: Any, after: Any
) -> Trajectory:
    """Each transition leads from one record to the next."""
    percepts = percept_of(records)
    return Trajectory(
        percept=copy_of(percepts, before),
        carry=carries if isinstance(before, slice) else carries[before],
        action=_own(records["action"][after]),
        reward=_own(records["learning_reward"][after]),
        terminated=_own(records["terminated"][after]),
        truncated=_own(records["truncated"][after]),
        valid=_own(records["running"][before]),
        next_percept=copy_of(percepts, after),
    )
