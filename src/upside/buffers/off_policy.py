"""The settings of learning from replay, and the pace of its updates."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from upside.buffers.replay import Replay
from upside.core.experience import Clock, Steps, Tensor, Trajectory
from upside.core.facts import Facts
from upside.core.protocols import CANDIDATES, Activation, Policy
from upside.core.settings import setting
from upside.core.spec import Spec
from upside.core.stored import stored
from upside.maths.moments import Moments
from upside.networks.exploration import HeldNoise
from upside.networks.layers import MLP
from upside.networks.memory import MemorySettings

ValueUnit = Literal["return", "reward"]
WEIGHT_NORM = "Keep the weights into each hidden unit at length 1."
VALUE_UNIT = "Learn values in units of a typical return, or of a typical reward."
_UPDATES_AN_ITERATION = 32  # enough to hide the cost of a call from Python
_USUAL_STEPS = 100_000  # the budget that gets the default `updates_per_step`
_MOST_PRODUCTS = 4e12  # multiplications, which hold back any further updates of a longer run
_REPLAY_NUMBERS = 50_000_000  # up to which replay keeps a whole run
_OVERHEAD = 1e7  # the rest of an update, in the time of as many multiplications
FEWEST_UPDATES_PER_STEP, _MOST_UPDATES_PER_STEP = 1 / 16, 4
_LONGEST_WINDOW = 256  # steps of all lanes together


@dataclass(frozen=True, kw_only=True)
class OffPolicy[State](MemorySettings[State]):
    """An algorithm that keeps its steps, and updates a fixed number of times for each.

    Its state is a named tuple with a `replay` and a `scale`.
    """

    buffer_size: int = setting(200_000, "Steps kept for replay.", least=1)
    learning_starts: int = setting(1_000, "Steps of random play before learning.", least=0)
    updates_per_step: float = setting(0.5, "Gradient steps for each environment step.", above=0)
    batch_size: int = setting(128, "Steps in a minibatch.", least=1)
    gamma: float = setting(0.99, "Discount.", least=0, most=1)
    n_steps: int = setting(3, "Rewards summed before the target's value takes over.", least=1)
    candidates: int = setting(12, CANDIDATES, least=0, most=100)
    activation: Activation = setting("rms_relu", "Activation of the hidden layers.")
    learning_rate: float = setting(1e-3, "Adam's step size.", above=0)
    lr_schedule: Literal["linear", "constant"] = setting("linear", "Whether it falls to zero.")
    weight_norm: bool = setting(True, WEIGHT_NORM)
    value_unit: ValueUnit = setting("return", VALUE_UNIT)
    noise_hold: int = setting(
        1, "Most steps for which exploration keeps the same noise.", least=1, most=10_000
    )
    hold_fraction: float = setting(
        0.0, "Share of the run for which it does, if that outlasts random play.", least=0, most=1
    )

    def suited(self, facts: Facts) -> dict[str, Any]:
        """Learn from each step many times on a small budget, and few times on a large one."""
        affordable = max(_MOST_PRODUCTS / (self.products(facts.spec) + _OVERHEAD), _USUAL_STEPS)
        updates = min(self.updates_per_step * math.sqrt(_USUAL_STEPS * facts.budget), affordable)
        ratio = min(
            max(updates / max(facts.budget, 1), FEWEST_UPDATES_PER_STEP), _MOST_UPDATES_PER_STEP
        )
        # A deep target hurries news of an ending or a far reward back, at the price of the noise
        # and of the old policy's mistakes along the way.
        far = facts.sparse or facts.discount > 0.998
        depth = 10 if facts.late else 3 if far or (facts.ends_early and not facts.noisy) else 1
        # Where going on earns nothing and an ending looms, a timid policy settles for idling.
        timid = facts.ends_early and not facts.survival
        hold, fraction = (128, 0.25) if facts.sparse else (16, 0.5) if timid else (1, 0.0)
        room = 0 if facts.spec.images else _REPLAY_NUMBERS // (facts.spec.vector_size + 16)
        return {
            "buffer_size": max(min(room, facts.budget), OffPolicy.buffer_size),
            "updates_per_step": float(f"{ratio:.3g}"),
            "learning_starts": min(facts.budget // 15, 3_000),
            "gamma": facts.discount,
            "n_steps": depth,
            "noise_hold": hold,
            "hold_fraction": fraction,
        }

    def products(self, spec: Spec) -> float:
        """Estimate the multiplications of one update, which by default has five passes."""
        return 5 * self.batch_size * self.weights(spec)

    def weights(self, spec: Spec) -> int:
        """Count a network's weights, but for those of its convolutions and its last layer."""
        inputs = spec.vector_size + self.memory_width
        return sum(a * b for a, b in itertools.pairwise((inputs, *self.net_arch)))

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

    def new_replay(self, spec: Spec, **options: bool) -> Replay:
        size, lanes, length = self.buffer_size, self.n_envs, self.window.length
        return Replay.empty(spec, size, lanes, length, memory=self.memory_width, **options)

    @property
    def draws(self) -> int:
        """The places in replay that a minibatch is drawn from."""
        return max(self.batch_size // self.unroll, 1)

    def exploring(self, policy: Policy, spec: Spec, clock: Clock) -> Policy:
        if self.noise_hold == 1:
            return policy
        until = jnp.maximum(self.learning_starts, self.hold_fraction * clock.budget)
        return HeldNoise(policy, clock.steps < until, self.noise_hold, spec.noise_size)

    def unit(self, scale: ValueScale, spec: Spec) -> Array:
        """Return what rewards are divided by."""
        if self.value_unit == "reward":
            return scale.reward_size
        return scale.return_size(1 / max(1 - self.gamma, 1 / spec.limit))

    def constrained(self, network: MLP) -> MLP:
        return network.with_unit_weights() if self.weight_norm else network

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
    def reward_size(self) -> Array:
        """The root mean square of the rewards so far."""
        size = jnp.hypot(self.rewards.mean, jnp.sqrt(self.rewards.variance))
        return jnp.where(size > 0, size, 1)

    def return_size(self, horizon: float) -> Array:
        """Return the spread of the discounted sum of rewards, as it builds up over an episode."""
        mean, variance = self.rewards.mean, self.rewards.variance
        size = jnp.hypot(mean * horizon / 3, jnp.sqrt(variance * horizon / 2))
        return jnp.where(size > 0, size, 1)

    def bounds(self, gamma: float, unit: Array) -> tuple[Tensor, Tensor]:
        """Return the lowest and the highest value that the rewards so far could add up to."""
        if gamma >= 1:
            return None, None
        low, high = self.extremes / unit / (1 - gamma)
        return low, high
