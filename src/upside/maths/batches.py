"""Cutting a trajectory into sequences and minibatches."""

from __future__ import annotations

from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

Tree = TypeVar("Tree")


def take(tree: Tree, *index: Array) -> Tree:
    """Index the leading axes of every array of a tree."""
    return jax.tree.map(lambda array: jnp.asarray(array).at[index].get(mode="clip"), tree)


def sequences(tree: Tree, starts: Int[Array, "B"], length: int) -> tuple[Tree, Array]:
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
