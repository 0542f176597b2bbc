"""Cutting a trajectory into sequences and minibatches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from upside.core.experience import Trajectory
from upside.maths.noise import uniform_noise
from upside.maths.precision import eval_shape


def take[Tree](tree: Tree, *index: Array) -> Tree:
    """Index the leading axes of every array of a tree."""
    return jax.tree.map(lambda array: jnp.asarray(array).at[index].get(mode="clip"), tree)


def sequences[Tree](tree: Tree, starts: Int[Array, "B"], length: int) -> tuple[Tree, Array]:
    """Gather runs of steps from a [time, lane] tree, as [B, length], and flag those that exist.

    Runs are numbered lane by lane within each block of `length` steps.
    """
    steps, lanes = jax.tree.leaves(tree)[0].shape[:2]
    block, lane = jnp.divmod(starts[:, None], lanes)
    time = block * length + jnp.arange(length)
    return take(tree, time, lane), time < steps


def minibatches(key: PRNGKeyArray, count: int, size: int, epochs: int) -> Int[Array, "M size"]:
    """Deal 0 … count − 1 into minibatches once an epoch, padding with numbers past the end.

    Each minibatch takes one member of every run of consecutive numbers, at an offset drawn for
    that run. That is stratified sampling without replacement, and it needs no sort.
    """
    batches = -(-count // size)
    size = -(-count // batches)
    offsets = (jax.random.uniform(key, (epochs, 1, size)) * batches).astype(jnp.int32)
    dealt = jnp.arange(size) * batches + (jnp.arange(batches)[:, None] + offsets) % batches
    return dealt.reshape(epochs * batches, size)


def scan_minibatches[Tree](
    update: Callable[[Tree, Trajectory, Any], tuple[Tree, Any]],
    state: Tree,
    window: Trajectory,
    targets: Any,
    batch_size: int,
    unroll: int,
    epochs: int,
    key: PRNGKeyArray,
) -> tuple[Tree, Any]:
    """Run `update` on minibatches of [B, unroll] steps and their targets. Average its metrics."""
    time, lanes = window.valid.shape
    length = min(unroll, time)

    def one(state: Tree, starts: Array) -> tuple[Tree, Any]:
        (steps, their_targets), exists = sequences((window, targets), starts, length)
        return update(state, steps._replace(valid=steps.valid & exists), their_targets)

    count, size = -(-time // length) * lanes, max(batch_size // length, 1)
    state, metrics = jax.lax.scan(one, state, minibatches(key, count, size, epochs))
    return state, jax.tree.map(jnp.mean, metrics)


class Rows(NamedTuple):
    """The valid steps of a [time, lane] layout, so that work on them skips the padding."""

    time: Int[Array, "N"]
    lane: Int[Array, "N"]
    size: Int[Array, ""]

    @classmethod
    def of(cls, valid: Bool[Array, "T lanes"]) -> Rows:
        time, lane = jnp.nonzero(valid, size=valid.size, fill_value=valid.shape)
        return cls(time, lane, valid.sum())

    def draw[Tree](self, tree: Tree, seed: Array, number: Array, count: int) -> Tree:
        """Return minibatch `number` of a series that is drawn with replacement."""
        picks = (uniform_noise(seed, number, count) * self.size).astype(int)
        return take(tree, self.time[picks], self.lane[picks])

    def map(self, function: Callable[[Any], Array], tree: Any, chunk: int = 256) -> Array:
        """Apply a function of a batch of steps to them all. Padding gets zeros."""
        chunk, layout = min(chunk, len(self.time)), jax.tree.leaves(tree)[0].shape[:2]

        def fill(number: Array, results: Array) -> Array:
            at = [jax.lax.dynamic_slice_in_dim(a, number * chunk, chunk) for a in self[:2]]
            return results.at[*at].set(function(take(tree, *at)), mode="drop")

        one = eval_shape(lambda: function(take(tree, self.time[:1], self.lane[:1])))
        empty = jnp.zeros(layout + one.shape[1:], one.dtype)
        return jax.lax.fori_loop(0, (self.size + chunk - 1) // chunk, fill, empty)
