"""The settings of learning from replay, and the pace of its updates."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from upside.buffers.replay import Replay
from upside.core.experience import Clock, Steps, Tensor, Trajectory
from upside.core.protocols import NeuralAlgorithm
from upside.core.settings import setting
from upside.core.spec import Spec
from upside.core.stored import stored
from upside.maths.moments import Moments

_UPDATES_AN_ITERATION = 32  # enough to hide the cost of a call from Python
_LONGEST_WINDOW = 256  # steps of all lanes together


@dataclass(frozen=True, kw_only=True)
class OffPolicy[State](NeuralAlgorithm[State]):
    """An algorithm that keeps its steps, and updates a fixed number of times for each.

    Its state is a named tuple with a `replay` and a `scale`.
    """

    buffer_size: int = setting(200_000, "Steps kept for replay.", least=1)
    learning_starts: int = setting(1_000, "Steps of random play before learning.", least=0)
    updates_per_step: float = setting(0.25, "Gradient steps for each environment step.", above=0)
    batch_size: int = setting(128, "Steps in a minibatch.", least=1)
    gamma: float = setting(0.99, "Discount.", least=0, most=1)
    n_steps: int = setting(3, "Rewards summed before the target's value takes over.", least=1)

    @property
    def window(self) -> Steps:
        steps = min(_UPDATES_AN_ITERATION / self.updates_per_step, _LONGEST_WINDOW)
        return Steps(self.n_envs, max(1, round(steps / self.n_envs)))

    @property
    def most_updates(self) -> int:
        return math.ceil(self.window.lanes * self.window.length * self.updates_per_step)

    def within(self, steps: int) -> Self:
        # Each step fills two slots at most. Powers of two let other budgets share a compilation.
        most = 2 * (steps + self.window.lanes * self.window.length)
        return self.replace(buffer_size=min(self.buffer_size, 2 ** most.bit_length()))

    def new_replay(self, spec: Spec) -> Replay:
        return Replay.empty(spec, self.buffer_size, self.n_envs, self.window.length)

    def enlarged(self, state: Any, spec: Spec) -> Any:
        return state._replace(replay=state.replay.moved_into(self.new_replay(spec)))

    def shift_rewards(self, state: Any, amount: Array) -> Any:
        def shift(_: Array, state: Any) -> Any:
            replay = state.replay.relabelled(lambda slots: slots.reward + amount)
            held = jnp.where(replay.slots.acted, replay.slots.reward, 0)
            return state._replace(replay=replay, scale=state.scale.shifted(amount, held))

        # A loop of one pass or none costs nothing when idle, where a `cond` would copy the rewards.
        return jax.lax.fori_loop(0, jnp.asarray(amount != 0, int), shift, state)

    def updates_due(self, owed: Array, steps: Array, clock: Clock) -> tuple[Array, Array]:
        """Return the updates that these steps have earned, and the fraction left for next time."""
        owed += steps * self.updates_per_step * (clock.steps + steps >= self.learning_starts)
        due = jnp.minimum(owed.astype(int), self.most_updates)
        return due, owed - due


@stored("rewards", "extremes")
class ValueScale(NamedTuple):
    """The unit in which action values are learned, so that rewards may have any scale.

    Replay holds raw rewards, and they are divided as they are drawn.
    """

    rewards: Moments
    extremes: Array  # the lowest and the highest reward, counting the zeros after a termination

    @classmethod
    def empty(cls) -> ValueScale:
        return cls(Moments.empty(), jnp.zeros(2))

    def observe(self, window: Trajectory) -> ValueScale:
        seen = jnp.append(jnp.where(window.valid, window.reward, 0), self.extremes)
        rewards = self.rewards.merge(Moments.of(window.reward, window.valid))
        return ValueScale(rewards, jnp.stack([seen.min(), seen.max()]))

    def shifted(self, amount: Array, held: Array) -> ValueScale:
        """Add `amount` to every reward so far. `held` are those in replay, already shifted."""
        # An extreme of zero may be no reward at all, so replay says where that end now lies.
        extremes = jnp.where(self.extremes == 0, 0, self.extremes + amount)
        seen = jnp.array([*extremes, held.min(), held.max(), 0])
        mean = self.rewards.mean + amount * (self.rewards.size > 0)
        rewards = Moments(self.rewards.size, mean, self.rewards.variance)
        return ValueScale(rewards, jnp.stack([seen.min(), seen.max()]))

    @property
    def unit(self) -> Array:
        """The root mean square of the rewards so far."""
        size = jnp.hypot(self.rewards.mean, jnp.sqrt(self.rewards.variance))
        return jnp.where(size > 0, size, 1)

    def bounds(self, gamma: float) -> tuple[Tensor, Tensor]:
        """Return the lowest and the highest value that the rewards so far could add up to."""
        if gamma >= 1:
            return None, None
        low, high = self.extremes / self.unit / (1 - gamma)
        return low, high
