"""One step of a policy, as both collectors and `Agent.act` take it."""

from __future__ import annotations

import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from upside.collect.flat import Flat, Layout
from upside.core.errors import Diverged
from upside.core.experience import TimeStep
from upside.core.protocols import Policy
from upside.core.spec import Spec
from upside.envs.step_buffer import StepBuffer, fields_of, time_step_of
from upside.maths.distributions import random_action
from upside.maths.noise import uniform_noise
from upside.maths.precision import eval_shape, jit
from upside.networks.layers import Memoryless

NO_NOISE = -1  # in place of a seed, asks for the likeliest action
ONE_THREAD = {"xla_cpu_multi_thread_eigen": False}  # for the compiler; large products still spread


def act(
    policy: Policy, spec: Spec, carry: Array, time_step: TimeStep, seed: Array
) -> tuple[Array, Array, Array]:
    """Return the action, the carry that it was chosen with, and the next carry."""
    noise = uniform_noise(seed, time_step.elapsed, spec.noise_size + 1)
    noise = jnp.where(seed == NO_NOISE, 0.5, noise)
    carry = jnp.where(time_step.elapsed == 0, policy.initial_carry(noise[-1]), carry)
    next_carry, action = policy(carry, time_step, noise[:-1])
    return action, carry, next_carry


def member(population: Policy, index: Any) -> Policy:
    """Take one policy, or several, from a population."""
    return jax.tree.map(lambda array: array[index], population)


def carry_size(policy: Policy, population: bool = False) -> int:
    def initial(policy: Policy) -> Array:
        return (member(policy, 0) if population else policy).initial_carry(jnp.zeros(()))

    return eval_shape(initial, policy).size


@functools.lru_cache(maxsize=32)
def _buffer_act(layout: Layout, spec: Spec, record: np.dtype, population: bool) -> Any:
    def buffer_act(
        arrays: list[Array], sampling: Array, memory: Array, carry: Array | None
    ) -> Array:
        policy, fields = Flat(arrays, layout).tree, fields_of(memory, record)
        seeds = jnp.where(sampling, fields["seed"], NO_NOISE)
        carry = jnp.zeros((len(seeds), 0)) if carry is None else carry

        def lane_act(index: Array, *lane: Any) -> Array:
            return jnp.concatenate(
                act(member(policy, index) if population else policy, spec, *lane)
            )

        return jax.vmap(lane_act)(fields["member"], carry, time_step_of(fields), seeds)

    # The other cores are stepping environments, and asking for their help takes a fifth of a call.
    return jit(buffer_act, compiler_options=ONE_THREAD)


@functools.lru_cache(maxsize=32)
def _carry_size(layout: Layout, shapes: tuple[Any, ...], population: bool) -> int:
    arrays = [jax.ShapeDtypeStruct(*each) for each in shapes]
    return carry_size(Flat(arrays, layout).tree, population)


class BufferPolicy:
    """A policy that acts for every lane of a buffer, in one call that is cheap from Python.

    Handing JAX one more NumPy array costs as much as running a small network, so the buffer goes in
    as a single block of bytes.
    """

    def __init__(
        self,
        policy: Policy,
        spec: Spec,
        buffer: StepBuffer,
        sampling: bool = True,
        population: bool = False,
    ) -> None:
        flat = Flat.of(policy)
        function = _buffer_act(flat.layout, spec, buffer.dtype, population)
        self._act = functools.partial(function, flat.leaves, _on_device(sampling), buffer.bytes)
        self._action, self._continuous = buffer.action, bool(spec.continuous_dims)
        size = _carry_size(flat.layout, tuple((a.shape, a.dtype) for a in flat.leaves), population)
        self.blank_carry = np.zeros((buffer.lanes, size), np.float32)

    def __call__(self, carry: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Write the actions on the buffer. Return the carries that they used, and the next."""
        results = np.asarray(self._act(carry if carry.size else None))
        next_carry = carry
        if size := carry.shape[1]:
            carry, next_carry = results[:, -2 * size : -size], results[:, -size:]
            results = results[:, : -2 * size]
        self._action[:] = results
        if self._continuous and not math.isfinite(results.sum()):
            raise Diverged
        return carry, next_carry


@functools.cache
def _on_device(flag: bool) -> Array:
    return jax.device_put(np.bool_(flag))


class RandomPolicy(Memoryless):
    """Uniform among the legal options and within the bounds."""

    spec: Spec = eqx.field(static=True)

    def __call__(self, carry: Array, time_step: TimeStep, noise: Array) -> tuple[Array, Array]:
        return carry, random_action(self.spec, time_step.mask, noise)
