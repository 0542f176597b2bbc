"""Reading transitions from a log of buffers."""

from __future__ import annotations

from typing import Any

import numpy as np

from upside.core.experience import TimeStep, Trajectory
from upside.envs.step_buffer import time_step_of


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


def copy_of(time_step: TimeStep, index: Any) -> TimeStep:
    vector, images, *rest = time_step
    pictures = tuple(_own(image[index]) for image in images)
    return TimeStep(_own(vector[index]), pictures, *(_own(array[index]) for array in rest))


def transitions(
    records: dict[str, np.ndarray], carries: np.ndarray, before: Any, after: Any
) -> Trajectory:
    """Each transition leads from one record to the next."""
    time_steps = time_step_of(records)
    return Trajectory(
        time_step=copy_of(time_steps, before),
        carry=carries if isinstance(before, slice) else carries[before],
        action=_own(records["action"][after]),
        reward=_own(records["learning_reward"][after]),
        terminated=_own(records["terminated"][after]),
        truncated=_own(records["truncated"][after]),
        valid=_own(records["running"][before]),
        next_time_step=copy_of(time_steps, after),
    )
