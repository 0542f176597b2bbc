"""An evolution strategy on a flat vector, as ask and tell, and the rankings that evolution uses."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from upside.core.experience import Tensor
from upside.core.stored import stored
from upside.maths.optimiser import Optimiser


def centred_ranks(scores: Float[Array, "N"]) -> Float[Array, "N"]:
    """Map scores to ranks from −½ to ½. Equal scores share their mean rank."""
    ordered = jnp.sort(scores)
    below, up_to = (jnp.searchsorted(ordered, scores, side=side) for side in ("left", "right"))
    return (below + up_to - 1) / (2 * max(len(scores) - 1, 1)) - 0.5


def pareto_fronts(first: Float[Array, "N"], second: Float[Array, "N"]) -> Int[Array, "N"]:
    """Return 0 where nothing is better in both, 1 where only those are, and so on."""
    no_worse = (first[:, None] >= first) & (second[:, None] >= second)
    beats = no_worse & ~no_worse.T

    def deepen(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        return jnp.where(beats, carry[0][:, None] + 1, 0).max(0), carry[0]

    start = jnp.zeros(len(first), int), jnp.ones(len(first), int)
    return jax.lax.while_loop(lambda carry: (carry[0] != carry[1]).any(), deepen, start)[0]


def direction_weights(scores: Float[Array, "2 pairs"], top: int | None) -> Float[Array, "pairs"]:
    """Weigh each direction by how much better its plus side did than its minus side.

    Without `top`, by rank (Salimans et al. 2017). With it, only that many of the best directions
    count, in units of their scores' spread (Mania et al. 2018).
    """
    if top is None:
        plus, minus = centred_ranks(scores.ravel()).reshape(scores.shape)
        return 12**0.5 * (plus - minus) / len(plus)  # ranks have variance 1/12
    best = jax.lax.top_k(scores.max(0), top)[1]
    spread = scores[:, best].std()
    gaps = (scores[0] - scores[1])[best] / jnp.where(spread > 0, spread, 1)
    return jnp.zeros(scores.shape[1]).at[best].set(gaps / top)


@stored("centre", "directions", opt_state="optimiser")
class Strategy(NamedTuple):
    """A centre, and the mirrored directions in which it is being tried."""

    centre: Float[Array, "size"]
    directions: Float[Array, "pairs size"]
    opt_state: optax.OptState

    @classmethod
    def around(cls, centre: Array, pairs: int, optimiser: Optimiser, key: Array) -> Strategy:
        return cls(centre, jax.random.normal(key, (pairs, len(centre))), optimiser.init(centre))

    def ask(self, sigma: Tensor) -> Float[Array, "members size"]:
        """Return every plus side, then every minus side."""
        return self.centre + sigma * jnp.concatenate([self.directions, -self.directions])

    def tell(
        self,
        scores: Float[Array, "members"],
        top: int | None,
        optimiser: Optimiser,
        rate: Tensor,
        key: Array,
    ) -> Strategy:
        """Move uphill, and draw new directions."""
        uphill = direction_weights(scores.reshape(2, -1), top) @ self.directions
        centre, opt_state = optimiser.step(self.centre, -uphill, self.opt_state, rate)
        return Strategy(centre, jax.random.normal(key, self.directions.shape), opt_state)
