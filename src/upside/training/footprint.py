"""Refusing a run that cannot fit in memory, before anything is allocated."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil

from upside.core.errors import UsageError
from upside.core.experience import Steps
from upside.core.protocols import Algorithm
from upside.core.spec import Spec
from upside.envs.step_buffer import StepBuffer
from upside.training.loop import initial_state

_USABLE = 0.9


def available_bytes() -> int:
    """Return the memory that is free, within a container's limit if there is one."""
    available = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):
        return min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return available


def state_bytes(algorithm: Algorithm[Any], spec: Spec) -> int:
    shapes = initial_state.eval_shape(algorithm, spec, np.uint32(0))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def check_memory(algorithm: Algorithm[Any], spec: Spec) -> None:
    plan, available = algorithm.plan(spec), available_bytes() * _USABLE
    steps = plan.lanes * (plan.length + 1 if isinstance(plan, Steps) else 1)
    needed, advice = 2 * steps * StepBuffer.size(spec, 1), "n_envs or n_steps"
    if needed < available and (state := state_bytes(algorithm, spec)) > needed:
        needed += state
        advice = "buffer_size" if hasattr(algorithm, "buffer_size") else "net_arch"
    if needed > available:
        raise UsageError(
            f"{algorithm.name} would need {needed / 1e9:,.1f} GB of memory with these settings, "
            f"and {available / 1e9:,.1f} GB is available. Lower {advice}"
            + (", or shrink the images with resize and grayscale." if spec.images else ".")
        )
