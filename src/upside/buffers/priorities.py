"""Sampling in proportion to priority. Schaul et al. 2016, arXiv 1511.05952."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from upside.core.experience import Tensor
from upside.core.stored import stored

_BRANCHES = 16
_ALPHA, _EPSILON = 0.6, 1e-4


def priority_of(errors: Float[Array, "B"]) -> Float[Array, "B"]:
    """Return p = (|δ| + ε)^α. A step is sampled with probability p / Σ p."""
    return (abs(errors) + _EPSILON) ** _ALPHA


def importance_weights(priorities: Float[Array, "B"], beta: Tensor) -> Float[Array, "B"]:
    """Return w ∝ p^−β, with the largest of the minibatch at 1. β = 1 undoes the sampling's bias."""
    return (priorities.min() / priorities) ** beta


@stored("levels", "highest")
class Priorities(NamedTuple):
    """A sum tree. Each level has a row for every entry of the level above, root first."""

    levels: tuple[Float[Array, "rows branches"], ...]
    highest: Float[Array, ""]

    @classmethod
    def empty(cls, size: int) -> Priorities:
        levels: list[Array] = []
        while not levels or size > 1:
            size = -(-size // _BRANCHES)
            levels.insert(0, jnp.zeros((size, _BRANCHES)))
        return cls(tuple(levels), jnp.ones(()))

    def set(self, index: Int[Array, "B"], values: Float[Array, "B"]) -> Priorities:
        """Change priorities. Sums are taken afresh, so rounding errors never build up."""
        highest, levels = jnp.maximum(self.highest, values.max()), []
        for level in reversed(self.levels):
            index, branch = jnp.divmod(index, _BRANCHES)
            level = level.at[index, branch].set(values, mode="drop")
            values = level.at[index].get(mode="fill", fill_value=0).sum(-1)
            levels.append(level)
        return Priorities(tuple(reversed(levels)), highest)

    def moved_into(self, larger: Priorities) -> Priorities:
        """Fill the start of an empty, larger tree."""
        values = self.levels[-1].ravel()
        return larger.set(jnp.arange(len(values)), values)._replace(highest=self.highest)

    def sample(self, draws: Float[Array, "B"]) -> tuple[Int[Array, "B"], Float[Array, "B"]]:
        """Turn uniform numbers into indices, with their priorities."""
        index, rest = jnp.zeros(len(draws), int), draws * self.levels[0].sum()
        earlier = jnp.triu(jnp.ones((_BRANCHES, _BRANCHES)), 1)
        for level in self.levels:
            row = level[index]
            before = row @ earlier
            # The last branch with any weight that starts at or before the draw.
            started = (row > 0) & (before <= rest[:, None])
            branch = jnp.where(started, jnp.arange(_BRANCHES), 0).max(-1)
            chosen = branch[:, None] == jnp.arange(_BRANCHES)
            rest = jnp.maximum(rest - (before * chosen).sum(-1), 0)
            index = index * _BRANCHES + branch
        # A product reads `row` as it was gathered. XLA may put any other read of the tree off
        # until after `set`, and copy the tree for it.
        return index, ((row @ jnp.eye(_BRANCHES)) * chosen).sum(-1)
