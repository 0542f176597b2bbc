"""Numbers that follow the run's clock."""

from __future__ import annotations

import jax.numpy as jnp

from upside.core.experience import Clock, Tensor


def scheduled(value: float, schedule: str, clock: Clock) -> Tensor:
    """Return the value now: constant, or falling linearly to zero at the budget's end."""
    return value * clock.remaining if schedule == "linear" else value


def linear_decay(fraction: float, clock: Clock) -> Tensor:
    """Fall linearly from 1 to 0 over the first `fraction` of the budget."""
    return jnp.maximum(1 - (1 - clock.remaining) / fraction, 0) if fraction else 0.0
