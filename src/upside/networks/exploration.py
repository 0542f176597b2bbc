"""Exploring with noise that stays the same for a while."""

from __future__ import annotations

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from upside.core.experience import TimeStep
from upside.core.protocols import Policy


def zeta_duration(uniform: Array, longest: int) -> Array:
    """Draw a whole number n from 1 to `longest`, with probability in proportion to 1 / n²."""
    weights = 1 / np.arange(1, longest + 1) ** 2
    return 1 + (uniform > np.cumsum(weights)[:-1] / weights.sum()).sum()


class HeldNoise(eqx.Module):
    """A policy whose noise is kept for a random number of steps.

    Noise that is new at every step cancels out, and never reaches a reward that takes a sustained
    push. Over ε-greedy this is the εz-greedy of Dabney et al. 2021, arXiv 2006.01782.
    The carry is the policy's own, then the noise, then the steps for which that still holds.
    """

    policy: Policy
    holding: Array  # false once the noise is to be new at every step
    longest: int = eqx.field(static=True)
    noise_size: int = eqx.field(static=True)

    def initial_carry(self, noise: Array) -> Array:
        return jnp.append(self.policy.initial_carry(noise), jnp.zeros(self.noise_size + 1))

    def __call__(self, carry: Array, time_step: TimeStep, noise: Array) -> tuple[Array, Array]:
        own, held, left = carry[: -self.noise_size - 1], carry[-self.noise_size - 1 : -1], carry[-1]
        # The low bits of the spare number are independent of what the policy reads from it.
        duration = zeta_duration(self.holding * (noise[-1] * 2**10 % 1), self.longest)
        noise, left = jnp.where(left > 0, held, noise), jnp.where(left > 0, left, duration)
        own, action = self.policy(own, time_step, noise)
        return jnp.concatenate([own, noise, left[None] - 1]), action
