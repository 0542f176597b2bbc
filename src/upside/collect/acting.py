"""One step of a policy, as both collectors and `Agent.act` take it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from upside.core.experience import Percept
from upside.core.protocols import Policy
from upside.core.spec import Spec
from upside.maths.distributions import random_action
from upside.maths.noise import uniform_noise

NO_NOISE = -1  # in place of a seed, asks for the likeliest action


def act(
    policy: Policy, spec: Spec, carry: Array, percept: Percept, seed: Array
) -> tuple[Array, Array, Array]:
    """Return the action, the carry that it was chosen with, and the next carry."""
    noise = uniform_noise(seed, percept.elapsed, spec.noise_size + 1)
    noise = jnp.where(seed == NO_NOISE, 0.5, noise)
    carry = jnp.where(percept.elapsed == 0, policy.initial_carry(noise[-1]), carry)
    next_carry, action = policy(carry, percept, noise[:-1])
    return action, carry, next_carry


def member(population: Policy, index: Any) -> Policy:
    """Take one policy, or several, from a population."""
    return jax.tree.map(lambda array: array[index], population)


def carry_size(policy: Policy, population: bool = False) -> int:
    def initial(policy: Policy) -> Array:
        return (member(policy, 0) if population else policy).initial_carry(jnp.zeros(()))

    return jax.eval_shape(initial, policy).size


@functools.lru_cache(maxsize=32)
def _lanes_act(structure: Any, spec: Spec) -> tuple[Callable[..., Array], dict[bool, int]]:
    def lanes_act(
        arrays: list[Array], carry: Array, percept: Percept, seed: Array, members: Any
    ) -> Array:
        policy = jax.tree.unflatten(structure, arrays)

        def one(index: Any, *lane: Any) -> Array:
            own = policy if index is None else member(policy, index)
            return jnp.concatenate(act(own, spec, *lane))

        return jax.vmap(one)(members, carry, percept, seed)

    return jax.jit(lanes_act), {}


def bind(policy: Policy, spec: Spec, population: bool = False) -> tuple[Callable[..., Array], int]:
    """Return `act` for many lanes as one cheap call from Python, and the size of the carry.

    The call takes (carry, percept, seed, members) and gives `act`'s results side by side. Walking a
    module's tree costs more than running a small network, so that is done once, here.
    """
    arrays, structure = jax.tree.flatten(policy)
    function, sizes = _lanes_act(structure, spec)
    if population not in sizes:
        sizes[population] = carry_size(policy, population)
    return functools.partial(function, arrays), sizes[population]


class RandomPolicy(eqx.Module):
    """Uniform among the legal options and within the bounds."""

    spec: Spec = eqx.field(static=True)

    def initial_carry(self, noise: Array) -> Array:
        return jnp.zeros(0)

    def __call__(self, carry: Array, percept: Percept, noise: Array) -> tuple[Array, Array]:
        return carry, random_action(self.spec, percept.mask, noise)
