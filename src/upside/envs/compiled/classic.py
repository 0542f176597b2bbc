"""Gymnasium's five classic-control tasks, equal to its Python classes step for step."""

from __future__ import annotations

import math

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete
from jaxtyping import Array

from upside.core.protocols import Env, Outcome


def symmetric_box(*high: float) -> Box:
    bound = np.array(high, np.float32)
    return Box(-bound, bound)


def _uniform(key: Array, *reach: float) -> Array:
    return jax.random.uniform(key, (len(reach),), minval=-1) * jnp.array(reach)


def _wrap(angle: Array) -> Array:
    return angle - math.tau * jnp.round(angle / math.tau)


class CartPole:
    """Keep a pole upright on a cart. The state is x, ẋ, θ, θ̇."""

    edge, tilt = 2.4, math.radians(12)
    observation_space = symmetric_box(2 * edge, np.inf, 2 * tilt, np.inf)
    action_space = Discrete(2)
    max_episode_steps = 500

    def reset(self, key: Array) -> tuple[Array, Array]:
        state = _uniform(key, 0.05, 0.05, 0.05, 0.05)
        return state, state

    def step(self, state: Array, action: Array, key: Array) -> tuple[Array, Outcome]:
        _, speed, angle, spin = state
        pole, mass, reach = 0.1, 1.1, 0.5
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        push = (jnp.where(action == 1, 10.0, -10.0) + pole * reach * spin**2 * sin) / mass
        turn = (9.8 * sin - cos * push) / (reach * (4 / 3 - pole * cos**2 / mass))
        state += 0.02 * jnp.stack([speed, push - pole * reach * turn * cos / mass, spin, turn])
        fallen = (abs(state[0]) > self.edge) | (abs(state[2]) > self.tilt)
        return state, Outcome(state, 1.0, fallen)


class Acrobot:
    """Swing a two-link arm above the bar. The state is θ₁, θ₂, θ̇₁, θ̇₂."""

    observation_space = symmetric_box(1, 1, 1, 1, 4 * math.pi, 9 * math.pi)
    action_space = Discrete(3)
    max_episode_steps = 500

    def reset(self, key: Array) -> tuple[Array, Array]:
        state = _uniform(key, 0.1, 0.1, 0.1, 0.1)
        return state, self.observe(state)

    def step(self, state: Array, action: Array, key: Array) -> tuple[Array, Outcome]:
        def runge_kutta(slope: Array, lead: Array) -> tuple[Array, Array]:
            slope = self.slope(state + lead * slope, action - 1.0)
            return slope, slope

        _, slopes = jax.lax.scan(runge_kutta, jnp.zeros(4), jnp.array([0, 0.1, 0.1, 0.2]))
        state += 0.2 / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3])
        fastest = self.observation_space.high[4:]
        state = jnp.concatenate([_wrap(state[:2]), state[2:].clip(-fastest, fastest)])
        above = -jnp.cos(state[0]) - jnp.cos(state[0] + state[1]) > 1
        return state, Outcome(self.observe(state), above - 1.0, above)

    def slope(self, state: Array, torque: Array) -> Array:
        """Sutton and Barto's equations, for unit masses, lengths and moments of inertia."""
        shoulder, elbow, shoulder_spin, elbow_spin = state
        sin, cos = jnp.sin(elbow), jnp.cos(elbow)
        inertia, coupling = 3.5 + cos, 1.25 + cos / 2
        lower = 4.9 * jnp.sin(shoulder + elbow)
        upper = (
            14.7 * jnp.sin(shoulder) + lower - sin * elbow_spin * (elbow_spin / 2 + shoulder_spin)
        )
        drive = torque + coupling / inertia * upper - sin * shoulder_spin**2 / 2 - lower
        elbow_turn = drive / (1.25 - coupling**2 / inertia)
        shoulder_turn = -(coupling * elbow_turn + upper) / inertia
        return jnp.stack([shoulder_spin, elbow_spin, shoulder_turn, elbow_turn])

    def observe(self, state: Array) -> Array:
        angles = jnp.stack([jnp.cos(state[:2]), jnp.sin(state[:2])], axis=-1)
        return jnp.concatenate([angles.ravel(), state[2:]])


class MountainCar:
    """Rock a weak car up a hill. The state is position and velocity."""

    observation_space = Box(np.array([-1.2, -0.07], np.float32), np.array([0.6, 0.07], np.float32))
    action_space: gym.Space = Discrete(3)
    max_episode_steps = 200

    def reset(self, key: Array) -> tuple[Array, Array]:
        state = _uniform(key, 0.1, 0.0) - jnp.array([0.5, 0.0])
        return state, state

    def step(self, state: Array, action: Array, key: Array) -> tuple[Array, Outcome]:
        state, arrived = self.drive(state, 0.001 * (action - 1), goal=0.5)
        return state, Outcome(state, -1.0, arrived)

    def drive(self, state: Array, thrust: Array, goal: float) -> tuple[Array, Array]:
        velocity = (state[1] + thrust - 0.0025 * jnp.cos(3 * state[0])).clip(-0.07, 0.07)
        position = (state[0] + velocity).clip(-1.2, 0.6)
        velocity = jnp.where(position <= -1.2, jnp.maximum(velocity, 0), velocity)
        return jnp.stack([position, velocity]), (position >= goal) & (velocity >= 0)


class MountainCarContinuous(MountainCar):
    """The same hill with a throttle, whose use costs reward."""

    action_space = symmetric_box(1)
    max_episode_steps = 999

    def step(self, state: Array, action: Array, key: Array) -> tuple[Array, Outcome]:
        state, arrived = self.drive(state, 0.0015 * action[0].clip(-1, 1), goal=0.45)
        return state, Outcome(state, 100.0 * arrived - 0.1 * action[0] ** 2, arrived)


class Pendulum:
    """Swing a pendulum up and hold it. The state is θ, θ̇."""

    observation_space = symmetric_box(1, 1, 8)
    action_space = symmetric_box(2)
    max_episode_steps = 200

    def reset(self, key: Array) -> tuple[Array, Array]:
        state = _uniform(key, math.pi, 1.0)
        return state, self.observe(state)

    def step(self, state: Array, action: Array, key: Array) -> tuple[Array, Outcome]:
        (angle, spin), torque = state, action[0].clip(-2, 2)
        cost = _wrap(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        spin = (spin + 0.05 * (15 * jnp.sin(angle) + 3 * torque)).clip(-8, 8)
        state = jnp.stack([angle + 0.05 * spin, spin])
        return state, Outcome(self.observe(state), -cost, False)

    def observe(self, state: Array) -> Array:
        return jnp.stack([jnp.cos(state[0]), jnp.sin(state[0]), state[1]])


STAND_INS: dict[str, Env] = {
    "CartPole-v1": CartPole(),
    "Acrobot-v1": Acrobot(),
    "MountainCar-v0": MountainCar(),
    "MountainCarContinuous-v0": MountainCarContinuous(),
    "Pendulum-v1": Pendulum(),
}


def stand_in(env_id: str | None) -> Env | None:
    """Return our copy of a task, unless its id has been registered anew as something else."""
    if env_id not in STAND_INS:
        return None
    spec = gym.spec(env_id)
    original = str(spec.entry_point).startswith("gymnasium.envs.classic_control")
    return STAND_INS[env_id] if original and not (spec.kwargs or spec.additional_wrappers) else None
