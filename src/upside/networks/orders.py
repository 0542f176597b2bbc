"""What an agent is asked for, how a network sees that, and how far an episode missed it.

The quantities that can be ordered are the return, then each of `Spec.info_metrics`.
"""

from __future__ import annotations

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from upside.core.experience import TimeStep, Trajectory
from upside.core.spec import Spec
from upside.maths.noise import uniform_noise
from upside.maths.returns import at_the_end
from upside.networks.layers import replace

_NEAR = 0.02  # a miss of this share of the range is as good as a hit
_THRIFT = 0.25  # how much the return matters, beside an order on other figures
_KEEN = 0.3  # share of the range
_WITH_HORIZON = 0.2  # share of practice orders


class Order(NamedTuple):
    """An episode's order and the return so far. As one vector, it is a policy's carry."""

    desired: Float[Array, "*batch quantities"]
    given: Float[Array, "*batch quantities"]  # 1 where the quantity is asked for
    horizon: Float[Array, "*batch 1"]  # steps from the episode's start
    obtained: Float[Array, "*batch 1"]

    @classmethod
    def of(cls, carry: Array) -> Order:
        count = carry.shape[-1] // 2 - 1
        return cls(*jnp.split(carry, [count, 2 * count, 2 * count + 1], axis=-1))

    @property
    def carry(self) -> Array:
        return jnp.concatenate(self, axis=-1)

    @property
    def any(self) -> Bool[Array, "*batch"]:
        return self.given.max(-1) > 0

    @property
    def concerns(self) -> Float[Array, "*batch 2"]:
        """How much a high return matters under this order, and how much meeting it does."""
        for_return = (1 - self.given[..., 0]) * jnp.where(self.any, _THRIFT, 1)
        return jnp.stack([for_return, self.any], axis=-1)

    def after(self, time_step: TimeStep) -> Order:
        return self._replace(obtained=self.obtained + time_step.reward[..., None])

    def standing(self, time_step: TimeStep) -> Float[Array, "*batch quantities"]:
        return jnp.concatenate([self.obtained, time_step.info_metrics], axis=-1)

    def in_hindsight(self, steps: Trajectory, seed: Array, limit: int) -> Order:
        """Return orders for what each step's episode went on to do, in place of these carries."""
        after, ends = steps.next_time_step, steps.ends[..., None]
        standing = self.after(steps.time_step).after(after).standing(after)
        draws = uniform_noise(seed, jnp.zeros((), int), standing.size + ends.size)
        draws = at_the_end(draws.reshape(*ends.shape[:-1], -1), ends)
        length = at_the_end(after.elapsed[..., None], ends)
        horizon = jnp.where(draws[..., :1] < _WITH_HORIZON, length, limit)
        return Order(
            at_the_end(standing, ends), _asked(draws[..., 1:]), horizon, self.obtained
        )


def _asked(draws: Float[Array, "*batch quantities"]) -> Float[Array, "*batch quantities"]:
    """Choose the quantities of an order: always one, and now and then others with it."""
    return 1.0 * ((draws == draws.max(-1, keepdims=True)) | (draws > 0.85))


class Repertoire(eqx.Module):
    """The range of each quantity that the agent has seen, which gives orders their scale."""

    low: Float[Array, "quantities"]
    high: Float[Array, "quantities"]
    length: Array  # of recent episodes; zero before the first
    spec: Spec = eqx.field(static=True)

    @classmethod
    def empty(cls, spec: Spec) -> Repertoire:
        zeros = jnp.zeros(1 + len(spec.info_metrics))
        return cls(zeros, zeros, jnp.zeros(()), spec)

    @property
    def size(self) -> int:
        """The number of `features`."""
        return 5 * len(self.low) + 2

    @property
    def span(self) -> Array:
        return jnp.where(self.high > self.low, self.high - self.low, 1)

    def widened(self, results: Array, lengths: Array, tail: float) -> Repertoire:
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

    def practice(self, draws: Float[Array, "3 quantities"]) -> Order:
        """Make up an order within the range. High returns are practised most."""
        place = draws[0].at[0].power(0.75)
        horizon = jnp.ceil(self.length * (0.3 + draws[2, :1] / _WITH_HORIZON))
        horizon = jnp.where(draws[2, :1] < _WITH_HORIZON, horizon, self.spec.limit)
        desired = self.low + place * (self.high - self.low)
        return Order(desired, _asked(draws[1]), horizon, jnp.zeros(1))

    def keenness(self, order: Order) -> Float[Array, "*batch 1"]:
        """Return 1 for an order of the highest return, falling to 0 for one well below it."""
        shortfall = (self.high[0] - order.desired[..., :1]) / self.span[0]
        return order.given[..., :1] * (1 - shortfall / _KEEN).clip(0, 1)

    def features(self, order: Order, time_step: TimeStep) -> Float[Array, "*batch features"]:
        """Describe what is still wanted, coarsely and finely. Without an order, all are zero."""
        low, high, limit = self.low, self.high, self.spec.limit
        elapsed = time_step.elapsed[..., None].astype(jnp.float32)
        # Past its horizon an order stands until the episode's end.
        deadline = jnp.where(elapsed < order.horizon, jnp.minimum(order.horizon, limit), limit)
        left = jnp.maximum(deadline - elapsed, 1)
        gap = order.desired - order.standing(time_step)

        summed = np.array([True, *(name.endswith("/sum") for name in self.spec.info_metrics)])
        size = jnp.maximum(jnp.maximum(abs(low), abs(high)), 1e-30)
        coarse = jnp.where(summed, gap / size, (order.desired - (low + high) / 2) / self.span)
        fine = jnp.where(summed, gap / size, gap / self.span * (elapsed > 0))
        # The level at which the steps that are left must run, if the quantity is a sum or a mean.
        needed = jnp.where(summed, gap * limit / left, order.desired + gap * elapsed / left)
        pace = (needed - (low + high) / 2) / self.span
        views = [jnp.ones_like(gap), 3 * coarse, jnp.tanh(8 * fine), jnp.tanh(32 * fine)]
        views.append(2 * jnp.tanh(1.5 * pace))
        time = [2 * left / limit - 1, 2 / (1 + left / 30)]
        pieces = [order.given * view for view in views] + [
            order.any[..., None] * view for view in time
        ]
        return jnp.concatenate(pieces, axis=-1).clip(-10, 10)

    def settle(
        self, order: Order, time_step: TimeStep, over: Array
    ) -> tuple[Array, Bool[Array, "..."]]:
        """Return the reward for meeting an order, and flag the steps that pay it."""
        due = over | (time_step.elapsed == order.horizon[..., 0])
        misses = abs(order.desired - order.standing(time_step)) / self.span
        return jnp.where(due, -(order.given * _cost(misses)).sum(-1), 0), due

    def outlook(self, order: Order, to_go: Array) -> Array:
        """Return about what `settle` will pay for the return, if this much is yet to come."""
        miss = (order.desired[..., 0] - order.obtained[..., 0] - to_go) / self.span[0]
        return -order.given[..., 0] * _cost(jnp.hypot(miss, 2 * _NEAR))


def _cost(miss: Array) -> Array:
    """The logarithm pays for precision, and the linear term keeps far misses from coming cheap."""
    return jnp.log1p(miss / _NEAR) + 8 * miss
