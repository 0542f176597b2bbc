"""Returns and advantages. Time is the first axis; any others are lanes."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from upside.core.experience import Trajectory

Series = Float[Array, "T *lanes"]
Flags = Bool[Array, "T *lanes"]


def reward_to_go(rewards: Series, ends: Flags, gamma: Series | float) -> Series:
    """Return G_t = r_t + γ G_{t+1}, starting afresh after each episode's end."""

    def back(later: Array, step: tuple[Any, ...]) -> tuple[Array, Array]:
        reward, end, discount = step
        total = reward + discount * jnp.where(end, 0, later)
        return total, total

    steps = (
        rewards,
        ends,
        gamma if jnp.ndim(gamma) else jnp.full(len(rewards), gamma, rewards.dtype),
    )
    return jax.lax.scan(back, jnp.zeros_like(rewards[0]), steps, reverse=True)[1]


def so_far(rewards: Series, firsts: Flags) -> Series:
    """Return the sum from the episode's first step up to and including each step."""
    return reward_to_go(rewards[::-1], firsts[::-1], 1.0)[::-1]


def at_the_end(values: Series, ends: Flags) -> Series:
    """Give every step the value of its episode's last step."""
    return reward_to_go(jnp.where(ends, values, 0), ends, 1)


def generalised_advantage(
    rewards: Series,
    values: Series,
    next_values: Series,
    terminated: Flags,
    truncated: Flags,
    gamma: Array | float,
    gae_lambda: Array | float,
) -> Series:
    """Return A_t = δ_t + γλ A_{t+1}, where δ_t = r_t + γ V(s_{t+1}) − V(s_t).

    Only a termination has no future: a time limit stops the sum but keeps V(s_{t+1}).
    Schulman et al. 2016, arXiv 1506.02438.
    """
    td_errors = rewards + gamma * jnp.where(terminated, 0, next_values) - values
    return reward_to_go(td_errors, terminated | truncated, gamma * gae_lambda)


class Targets(NamedTuple):
    """What the actor and the critic learn from."""

    advantage: Series
    returns: Series


def gae_targets(
    window: Trajectory, values: Series, next_values: Series, gamma: float, gae_lambda: float
) -> Targets:
    """Return the generalised advantages A of a window, and the λ-returns A + V."""
    advantage = generalised_advantage(
        window.reward, values, next_values, window.terminated, window.ends, gamma, gae_lambda
    )
    return Targets(advantage, advantage + values)
