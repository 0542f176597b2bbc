"""Returns and advantages. Time is the first axis; any others are lanes."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

Series = Float[Array, "T *lanes"]
Flags = Bool[Array, "T *lanes"]


def reward_to_go(rewards: Series, ends: Flags, gamma: float) -> Series:
    """Return G_t = r_t + γ G_{t+1}, starting afresh after each episode's end."""

    def back(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        reward, end = step
        total = reward + gamma * jnp.where(end, 0, later)
        return total, total

    return jax.lax.scan(back, jnp.zeros_like(rewards[0]), (rewards, ends), reverse=True)[1]


def generalised_advantage(
    rewards: Series,
    values: Series,
    next_values: Series,
    terminated: Flags,
    truncated: Flags,
    gamma: float,
    gae_lambda: float,
) -> Series:
    """Return A_t = δ_t + γλ A_{t+1}, where δ_t = r_t + γ V(s_{t+1}) − V(s_t).

    Only a true ending has no future: a time limit stops the sum but keeps V(s_{t+1}).
    Schulman et al. 2016, arXiv 1506.02438.
    """
    surprises = rewards + gamma * jnp.where(terminated, 0, next_values) - values
    return reward_to_go(surprises, terminated | truncated, gamma * gae_lambda)
