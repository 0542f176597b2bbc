"""Handing a return that is paid on the last step back to the steps that earned it.

Each step is credited with w · φ(step), where ridge regression fits w so that the credits of an
episode add up to its return. What they miss stays on the last step, so no return changes.
Return decomposition: Arjona-Medina et al. 2019, arXiv 1806.07857.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from upside.core.experience import Trajectory
from upside.core.spec import Spec
from upside.core.stored import stored
from upside.maths.moments import Moments
from upside.maths.returns import so_far

_EPISODES = 256  # the latest, to which the weights are fitted
_WIDEST = 64  # most discrete values, continuous dimensions or observed numbers in the regression
_RIDGE = 1e-3
_UNEXPLAINED = 0.05  # share of the variance of new returns, above which credits only add noise


def _terms(action: Array, seen: Array, spec: Spec) -> Float[Array, "*batch terms"]:
    """Return φ: a constant, the action (one-hot where discrete), what it led to, and squares."""
    owners = np.repeat(np.arange(len(spec.discrete_sizes)), spec.discrete_sizes)[:_WIDEST]
    values = np.array([value for count in spec.discrete_sizes for value in range(count)][:_WIDEST])
    continuous = action[..., len(spec.discrete_sizes) :][..., :_WIDEST].clip(-1, 1)
    numbers = seen[..., : min(spec.numbers, _WIDEST)]
    one, chosen = jnp.ones_like(action[..., :1]), action[..., owners] == values
    return jnp.concatenate([one, chosen, continuous, continuous**2, numbers, numbers**2], axis=-1)


@stored("late", "sums", "returns", "seen", "weights", "unexplained")
class LateRewards(NamedTuple):
    """Whether every reward so far came on a last step, and the episodes to fit credits to."""

    late: Bool[Array, ""]
    sums: Float[Array, "episodes terms"]
    returns: Float[Array, "episodes"]
    seen: Array  # episodes
    weights: Float[Array, "terms"]
    unexplained: Array  # by the weights, in episodes that they were not yet fitted to

    @classmethod
    def empty(cls, spec: Spec) -> LateRewards:
        weights = 0 * _terms(jnp.zeros(spec.action_size), jnp.zeros(spec.vector_size), spec)
        sums, returns = jnp.zeros((_EPISODES, len(weights))), jnp.zeros(_EPISODES)
        return cls(jnp.array(True), sums, returns, jnp.zeros((), int), weights, jnp.ones(()))

    def redistribute(self, episodes: Trajectory, spec: Spec) -> tuple[LateRewards, Array]:
        """Return the rewards to learn from. They change only if late and well explained."""
        lasts = episodes.valid & (episodes.terminated | episodes.truncated)
        firsts = episodes.time_step.elapsed == 0
        rewards = jnp.where(episodes.valid, episodes.reward, 0)
        state = self._replace(late=self.late & (lasts | (rewards == 0)).all())

        def credited() -> tuple[LateRewards, Array]:
            terms = _terms(episodes.action, episodes.next_time_step.vector, spec)
            terms = jnp.where(episodes.valid[..., None], terms, 0)
            sums = so_far(terms, firsts[..., None])
            left_over = jnp.where(lasts, rewards - sums @ state.weights, 0)
            errors, returns = (Moments.of(x, lasts).variance for x in (left_over, rewards))
            latest = jnp.where(returns > 0, jnp.minimum(errors / returns, 1), state.unexplained)
            unexplained = state.unexplained + 0.2 * (latest - state.unexplained)
            credits = jnp.where(
                unexplained < _UNEXPLAINED, terms @ state.weights + left_over, rewards
            )
            return state._add(sums, rewards, lasts)._replace(unexplained=unexplained), credits

        return jax.lax.cond(state.late, credited, lambda: (state, rewards))

    def _add(self, sums: Array, returns: Array, lasts: Array) -> LateRewards:
        number = lasts.ravel().cumsum().reshape(lasts.shape) - 1
        rows = jnp.where(lasts & (number < _EPISODES), (self.seen + number) % _EPISODES, _EPISODES)
        sums = self.sums.at[rows].set(sums, mode="drop")
        returns = self.returns.at[rows].set(returns, mode="drop")
        seen = self.seen + jnp.minimum(lasts.sum(), _EPISODES)
        weights = _ridge(sums, returns, jnp.arange(_EPISODES) < seen)
        return self._replace(sums=sums, returns=returns, seen=seen, weights=weights)


def _ridge(inputs: Array, targets: Array, valid: Array) -> Float[Array, "terms"]:
    """Regress with an intercept, which is dropped. An input that never varies gets no weight."""
    moments = Moments.of(inputs, valid)
    scale = jnp.where(moments.variance > (1e-4 * moments.mean) ** 2, 1 / moments.std, 0)
    x = jnp.where(valid[:, None], (inputs - moments.mean) * scale, 0)
    gram = x.T @ x + _RIDGE * moments.size * jnp.eye(len(scale))
    return scale * jnp.linalg.solve(gram, x.T @ (targets - Moments.of(targets, valid).mean))
