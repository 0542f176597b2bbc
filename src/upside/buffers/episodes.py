"""A store that keeps the highest-ranked episodes."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from upside.core.stored import stored
from upside.maths.batches import take

PAGE = 16  # steps
_MOST_STEPS, _MOST_BYTES = 1_000_000, 2**30


def _pages(lengths: Array) -> Array:
    return (lengths + PAGE - 1) // PAGE


def _starts(lengths: Array) -> Array:
    return _pages(lengths).cumsum() - _pages(lengths)


@stored("steps", "pages", "lengths", "ranks")
class EpisodeStore(NamedTuple):
    """Episodes in order of rank, best first; the empty places have length zero.

    Steps lie in pages that never move, so memory follows the steps kept and not the longest
    episode, and adding costs the new steps alone. `pages` lists each episode's pages in turn.
    Of an episode that is longer than the whole store, the last steps are kept.
    """

    steps: Any  # a pytree whose arrays have a row a step
    pages: Int[Array, "pages"]
    lengths: Int[Array, "episodes"]
    ranks: Float[Array, "episodes"]

    @classmethod
    def empty(cls, step: Any, episodes: int, limit: int) -> EpisodeStore:
        """Make room for `episodes` episodes, or for a million steps or 1 GiB if that is less.

        One episode of `limit` steps always fits.
        """
        step_bytes = sum(array.nbytes for array in jax.tree.leaves(step))
        longest = -(-limit // PAGE)
        affordable = min(_MOST_STEPS, _MOST_BYTES // step_bytes) // PAGE
        pages = max(longest, min(episodes * longest, affordable))
        rows = jax.tree.map(lambda a: jnp.zeros((pages * PAGE, *a.shape), a.dtype), step)
        ranks = jnp.full(episodes, -jnp.inf, jnp.float32)
        return cls(rows, jnp.arange(pages), jnp.zeros(episodes, int), ranks)

    @property
    def size(self) -> Array:
        return (self.lengths > 0).sum()

    def add(
        self, steps: Any, episode: Array, time: Array, lengths: Int[Array, "offered"], ranks: Array
    ) -> EpisodeStore:
        """Offer episodes, and keep the best that fit. The newer wins a tie.

        `episode` and `time` say where each step belongs. Steps outside those offered are ignored.
        """
        capacity, total, offered = len(self.lengths), len(self.pages), len(lengths)
        skipped = jnp.maximum(lengths - total * PAGE, 0)
        ranks = jnp.concatenate([jnp.where(lengths > 0, ranks, -jnp.inf), self.ranks])
        chosen = jnp.argsort(-ranks, stable=True)[:capacity]
        kept = jnp.concatenate([lengths - skipped, self.lengths])[chosen]
        kept = jnp.where(_pages(kept).cumsum() <= total, kept, 0)

        # Survivors keep their pages, and every other place in the list takes a free one.
        place, starts = jnp.arange(total), _starts(kept)
        owner = jnp.repeat(jnp.arange(capacity), _pages(kept), total_repeat_length=total)
        survives = (chosen[owner] >= offered) & (place < _pages(kept).sum())
        former = self.pages[_starts(self.lengths)[chosen[owner] - offered] + place - starts[owner]]
        free = jnp.ones(total, bool).at[jnp.where(survives, former, total)].set(False, mode="drop")
        unused = jnp.nonzero(free, size=total)[0]
        pages = jnp.where(survives, former, unused[(~survives).cumsum() - 1])
        store = EpisodeStore(self.steps, pages, kept, jnp.where(kept > 0, ranks[chosen], -jnp.inf))

        slots = jnp.full(offered, capacity).at[chosen].set(jnp.arange(capacity), mode="drop")
        slots = slots.at[episode].get(mode="fill", fill_value=capacity)
        time = time - skipped[episode]
        wanted = (time >= 0) & (time < jnp.append(kept, 0)[slots])
        rows = jnp.where(wanted, store._rows(slots, time), total * PAGE)
        written = jax.tree.map(lambda a, new: a.at[rows].set(new, mode="drop"), self.steps, steps)
        return store._replace(steps=written)

    def at(self, episode: Array, time: Array) -> Any:
        """Return the steps of these episodes at these times."""
        return take(self.steps, self._rows(episode, time))

    def _rows(self, episode: Array, time: Array) -> Array:
        return self.pages[_starts(self.lengths)[episode] + time // PAGE] * PAGE + time % PAGE
