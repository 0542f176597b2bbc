"""What an agent is asked for, how a network sees that, and how far an episode missed it.

The quantities that can be commanded are the return, then each of `Spec.info_metrics`.
"""

from __future__ import annotations

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from upside.core.experience import Tensor, TimeStep, Trajectory
from upside.core.spec import Spec
from upside.core.stored import stored
from upside.maths.moments import Statistics
from upside.maths.noise import uniform_noise
from upside.maths.returns import at_the_end
from upside.networks.layers import replace

_NEAR = 0.02  # a miss of this share of the range is as good as a hit
_RETURN_WEIGHT = 0.25  # beside a command on info metrics alone
_NEAR_THE_TOP = 0.3  # share of the range
_WITH_HORIZON = 0.2  # share of practice commands


class CommandState(NamedTuple):
    """An episode's command and its return so far. As one vector, it is a policy's carry."""

    desired: Float[Array, "*batch quantities"]
    given: Float[Array, "*batch quantities"]  # 1 where the quantity is asked for
    horizon: Float[Array, "*batch 1"]  # steps from the episode's start; `Spec.limit` for none
    obtained: Float[Array, "*batch 1"]

    @classmethod
    def of(cls, carry: Array) -> CommandState:
        count = carry.shape[-1] // 2 - 1
        return cls(*jnp.split(carry, [count, 2 * count, 2 * count + 1], axis=-1))

    @property
    def carry(self) -> Array:
        return jnp.concatenate(self, axis=-1)

    @property
    def any(self) -> Bool[Array, "*batch"]:
        return self.given.max(-1) > 0

    @property
    def reward_weights(self) -> Float[Array, "*batch 2"]:
        """How much a high return matters under this command, and how much meeting it does."""
        for_return = (1 - self.given[..., 0]) * jnp.where(self.any, _RETURN_WEIGHT, 1)
        return jnp.stack([for_return, self.any], axis=-1)

    def after(self, time_step: TimeStep) -> CommandState:
        return self._replace(obtained=self.obtained + time_step.reward[..., None])

    def achieved(self, time_step: TimeStep) -> Float[Array, "*batch quantities"]:
        return jnp.concatenate([self.obtained, time_step.info_metrics], axis=-1)

    def outcome(self, steps: Trajectory) -> Float[Array, "*batch quantities"]:
        """Return what has been achieved after each step, given the carries before them."""
        after = steps.next_time_step
        return self.after(steps.time_step).after(after).achieved(after)

    def in_hindsight(self, steps: Trajectory, seed: Array, limit: int) -> CommandState:
        """Relabel these carries with commands for what each step's episode went on to do."""
        achieved, ends = self.outcome(steps), steps.ends[..., None]
        draws = uniform_noise(seed, jnp.zeros((), int), achieved.size + ends.size)
        draws = at_the_end(draws.reshape(*ends.shape[:-1], -1), ends)
        length = at_the_end(steps.next_time_step.elapsed[..., None], ends)
        horizon = jnp.where(draws[..., :1] < _WITH_HORIZON, length, limit)
        given = _some_quantities(draws[..., 1:])
        return CommandState(at_the_end(achieved, ends), given, horizon, self.obtained)


def _some_quantities(draws: Float[Array, "*batch quantities"]) -> Float[Array, "*batch quantities"]:
    """Choose what a command asks for: always one quantity, and now and then others with it."""
    return 1.0 * ((draws == draws.max(-1, keepdims=True)) | (draws > 0.85))


@stored("low", "high", "length")
class CommandRange(Statistics):
    """The range of each quantity that the agent has seen, which gives commands their scale."""

    low: Float[Array, "quantities"]
    high: Float[Array, "quantities"]
    length: Array  # of recent episodes; zero before the first
    spec: Spec = eqx.field(static=True)

    @classmethod
    def empty(cls, spec: Spec) -> CommandRange:
        zeros = jnp.zeros(1 + len(spec.info_metrics))
        return cls(zeros, zeros, jnp.zeros(()), spec)

    @property
    def size(self) -> int:
        """The number of `features`."""
        return 5 * len(self.low) + 2

    @property
    def span(self) -> Array:
        return jnp.where(self.high > self.low, self.high - self.low, 1)

    @property
    def episode_end(self) -> Array:
        """The time limit, or the length of recent episodes where they outlast it."""
        return jnp.maximum(self.length, self.spec.limit)

    def deadline(self, command: CommandState) -> Float[Array, "*batch 1"]:
        """Return the step by which a command should be met."""
        horizon, end = command.horizon, self.episode_end
        return jnp.where(horizon == self.spec.limit, end, jnp.minimum(horizon, end))

    def widened(self, results: Array, lengths: Array, tail: float) -> CommandRange:
        """Take in episodes' results, but for a share at each end. Length 0 marks none."""
        results = jnp.where(lengths[..., None] > 0, results, jnp.nan).reshape(lengths.size, -1)
        low, high = jnp.nanquantile(results, jnp.array([tail, 1 - tail / 2]), axis=0)
        count = (lengths > 0).sum()
        return replace(
            self,
            low=jnp.where(self.length > 0, jnp.fmin(low, self.low), jnp.nan_to_num(low)),
            high=jnp.where(self.length > 0, jnp.fmax(high, self.high), jnp.nan_to_num(high)),
            length=jnp.where(count > 0, lengths.sum() / count, self.length),
        )

    def sample(self, draws: Float[Array, "3 quantities"]) -> CommandState:
        """Make up a command within the range, for practice. High returns are drawn most."""
        place = draws[0].at[0].power(0.75)
        horizon = jnp.ceil(self.length * (0.3 + draws[2, :1] / _WITH_HORIZON))
        horizon = jnp.where(draws[2, :1] < _WITH_HORIZON, horizon, self.spec.limit)
        desired = self.low + place * (self.high - self.low)
        return CommandState(desired, _some_quantities(draws[1]), horizon, jnp.zeros(1))

    def advice_weight(self, command: CommandState) -> Float[Array, "*batch 1"]:
        """Return 1 for a command of the highest return, falling to 0 for one well below it."""
        shortfall = (self.high[0] - command.desired[..., :1]) / self.span[0]
        return command.given[..., :1] * (1 - shortfall / _NEAR_THE_TOP).clip(0, 1)

    def features(self, command: CommandState, time_step: TimeStep) -> Float[Array, "*batch size"]:
        """Describe what is still wanted, coarsely and finely. Without a command, all are zero."""
        low, high, end = self.low, self.high, self.episode_end
        elapsed = time_step.elapsed[..., None].astype(jnp.float32)
        # Past its horizon a command stands until the episode's end.
        deadline = self.deadline(command)
        left = jnp.maximum(jnp.where(elapsed < deadline, deadline, end) - elapsed, 1)
        gap = command.desired - command.achieved(time_step)

        summed = np.array([True, *(name.endswith("/sum") for name in self.spec.info_metrics)])
        size = jnp.maximum(jnp.maximum(abs(low), abs(high)), 1e-30)
        coarse = jnp.where(summed, gap / size, (command.desired - (low + high) / 2) / self.span)
        fine = jnp.where(summed, gap / size, gap / self.span * (elapsed > 0))
        # The level at which the steps that are left must run, if the quantity is a sum or a mean.
        needed = jnp.where(summed, gap * end / left, command.desired + gap * elapsed / left)
        pace = (needed - (low + high) / 2) / self.span
        views = [jnp.ones_like(gap), 3 * coarse, jnp.tanh(8 * fine), jnp.tanh(32 * fine)]
        views.append(2 * jnp.tanh(1.5 * pace))
        times = [signed_share(left, self.spec.limit), 2 / (1 + left / 30)]
        pieces = [command.given * view for view in views]
        pieces += [command.any[..., None] * time for time in times]
        return jnp.concatenate(pieces, axis=-1).clip(-10, 10)

    def reward(
        self, command: CommandState, time_step: TimeStep, over: Array
    ) -> tuple[Array, Bool[Array, "..."]]:
        """Return the reward for meeting a command, and flag the steps that pay it."""
        horizon = command.horizon[..., 0]
        due = over | ((time_step.elapsed == horizon) & (horizon != self.spec.limit))
        misses = abs(command.desired - command.achieved(time_step)) / self.span
        return jnp.where(due, -(command.given * miss_cost(misses)).sum(-1), 0), due

    def potential(self, command: CommandState, to_go: Array) -> Array:
        """Return about what `reward` will pay for the return, if this much is yet to come."""
        miss = (command.desired[..., 0] - command.obtained[..., 0] - to_go) / self.span[0]
        return -command.given[..., 0] * miss_cost(jnp.hypot(miss, 2 * _NEAR))


def signed_share(steps: Tensor, limit: int) -> Array:
    """Map 0 … limit to −1 … 1. An episode may run far longer, so the result stops at 10."""
    return jnp.minimum(2 * steps / limit - 1, 10)


def miss_cost(miss: Array) -> Array:
    """Return log(1 + miss / 0.02) + 8 miss, for a miss as a share of the range.

    The logarithm pays for precision, and the linear term keeps far misses from coming cheap.
    """
    return jnp.log1p(miss / _NEAR) + 8 * miss
