"""The cart-pole swing-up of Gaier and Ha 2019, arXiv 1906.04358."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from upside.core.protocols import Outcome
from upside.envs.compiled.adapter import AsGymnasium
from upside.envs.compiled.classic import symmetric_box

_TOTAL_MASS, _POLE_MASS, _LENGTH, _GRAVITY, _FRICTION = 1.0, 0.5, 0.6, 9.82, 0.1
_EDGE = 2.4


class SwingUp:
    """Swing a hanging pole up and balance it near the middle. The state is x, ẋ, θ, θ̇."""

    observation_space = symmetric_box(np.inf, np.inf, 1, 1, np.inf)
    action_space = symmetric_box(1)
    max_episode_steps = 1000

    def reset(self, key: Array) -> tuple[Array, Array]:
        state = jnp.array([0, 0, math.pi, 0]) + 0.2 * jax.random.normal(key, (4,))
        return state, self.observe(state)

    def step(self, state: Array, action: Array, key: Array) -> tuple[Array, Outcome]:
        _, speed, angle, spin = state
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        force = 10 * action[0].clip(-1, 1) - _FRICTION * speed
        swing = _POLE_MASS * _LENGTH * spin**2 * sin
        inertia = 4 * _TOTAL_MASS - 3 * _POLE_MASS * cos**2
        push = (3 * _POLE_MASS * _GRAVITY * sin * cos - 2 * swing + 4 * force) / inertia
        turn = (6 * _TOTAL_MASS * _GRAVITY * sin + (6 * force - 3 * swing) * cos) / (
            _LENGTH * inertia
        )
        state += 0.01 * jnp.stack([speed, push, spin, turn])
        observation = self.observe(state)
        reward = (observation[2] + 1) / 2 * jnp.cos(math.pi / 2 * state[0] / _EDGE)
        return state, Outcome(observation, reward, abs(state[0]) > _EDGE)

    def observe(self, state: Array) -> Array:
        return jnp.stack([state[0], state[1], jnp.cos(state[2]), jnp.sin(state[2]), state[3]])


_TASK = SwingUp()


def make() -> AsGymnasium:
    return AsGymnasium(_TASK)
