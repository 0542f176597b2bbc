"""Refusing a run that cannot fit in memory, before anything is allocated."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

from upside.core.errors import UsageError
from upside.core.experience import Clock, Episodes, Results, Scores, Steps, Trajectory
from upside.core.machine import fits_in_memory, require_memory
from upside.core.protocols import Algorithm
from upside.core.spec import Spec
from upside.envs.step_buffer import StepBuffer
from upside.maths.precision import in_32_bits
from upside.networks.encoder import blank_time_step
from upside.training.loop import initial_state

_ENV_BYTES, _EPISODE_BYTES, _WORKER_BYTES = 30_000, 1_000, 50_000_000  # in Python, at the least
_POLICY_COPIES = 4  # gradients, and the policies that a run holds on to
_LIVE_ARRAYS = 3  # as large as an update's largest, at one time
_MOST_LAYERS = 100  # each is compiled apart
_MOST_RECORD_BYTES = 2**31 - 1  # of a NumPy record, which holds one step of all the lanes
# Ordinary sizes: a setting as a multiple of its default, bytes a step, and one-hots or logits.
_USUAL_FACTOR, _USUAL_STEP, _USUAL_VALUES = 10, 50_000, 2_000
_USUAL_CAUSES = ("buffer_size", "n_envs", "n_episodes", "population", "batch_size", "net_arch")
_NO_FACTOR = ("resize", "frame_stack", "noise_hold")  # the spec holds them, or they take no room


def check_memory(
    algorithm: Algorithm[Any], spec: Spec, *, compiled: bool = False, workers: int = 0
) -> None:
    """Refuse a run that is too large, and name the setting to lower."""
    if (layers := len(getattr(algorithm, "net_arch", ()))) > _MOST_LAYERS:
        raise UsageError(f"net_arch may have at most {_MOST_LAYERS} layers, not {layers:,}")
    workers = min(workers, algorithm.plan(spec).lanes - 1)
    require_memory(workers * _WORKER_BYTES, f"{workers:,} worker processes", "Lower workers.")
    needed = _needed(algorithm, spec, compiled)
    if fits_in_memory(needed):
        return
    advice = _advice(algorithm, spec, compiled, needed)
    if math.isinf(needed):
        raise UsageError(f"these settings overflow the 32-bit sizes of {algorithm.name}. {advice}")
    require_memory(needed, f"with these settings {algorithm.name}", advice)


def state_bytes(algorithm: Algorithm[Any], spec: Spec) -> int:
    return _bytes(_state(algorithm, spec))


def _needed(algorithm: Algorithm[Any], spec: Spec, compiled: bool) -> float:
    """Estimate a run's bytes, as far as they fit. Infinity stands for an overflow."""
    total = 0
    try:
        for total in itertools.accumulate(_parts(algorithm, spec, compiled)):
            if not fits_in_memory(total):
                break
    except OverflowError:
        return math.inf
    return total


def _parts(algorithm: Algorithm[Any], spec: Spec, compiled: bool) -> Iterator[int]:
    """Yield the bytes of each part of a run, from the quickest to work out to the slowest."""
    plan, step = algorithm.plan(spec), StepBuffer.size(spec, 1)
    yield plan.lanes * (step + _ENV_BYTES * (not compiled))
    if isinstance(plan, Scores):
        yield plan.members * plan.episodes * (3 * step + _EPISODE_BYTES * (not compiled))
    else:
        yield 2 * math.prod(_rollout_shape(plan, spec, compiled)) * step
    if not compiled and plan.lanes * step > _MOST_RECORD_BYTES:
        raise OverflowError
    widths = (spec.vector_size, *getattr(algorithm, "net_arch", ()), 1)
    if (weights := 4 * sum(a * b for a, b in itertools.pairwise(widths))) >= 2**32:
        yield weights * _POLICY_COPIES  # tracing them could overflow

    state = _state(algorithm, spec)
    yield _bytes(state)
    yield _bytes(jax.eval_shape(algorithm.policy, state)) * _POLICY_COPIES
    # Tracing an update takes a second, which ordinary sizes need not wait for.
    wide = step > _USUAL_STEP or spec.noise_size + sum(spec.categories) > _USUAL_VALUES
    if wide or max(_factors(algorithm).values(), default=1) >= _USUAL_FACTOR:
        yield _LIVE_ARRAYS * _largest_in_update(algorithm, spec, compiled, state)


def _rollout_shape(plan: Steps | Episodes, spec: Spec, compiled: bool) -> tuple[int, int]:
    if isinstance(plan, Steps):
        return plan.length, plan.lanes
    # On the host, room grows with the episodes, and the collector watches it.
    return spec.limit if compiled else min(spec.limit, 16 if spec.images else 1024), plan.count


def _largest_in_update(algorithm: Algorithm[Any], spec: Spec, compiled: bool, state: Any) -> int:
    """Return the bytes of the largest array that an iteration makes, beside the state's own."""
    plan = algorithm.plan(spec)

    def iteration(state: Any, clock: Clock, key: jax.Array) -> Any:
        policy = algorithm.behaviour(state, clock)
        if isinstance(plan, Scores):
            shape, vector = (plan.members, plan.episodes), jnp.zeros(spec.vector_size)
            one: Any = Results(jnp.zeros(()), jnp.zeros((), int), vector, vector)
        else:
            shape, time_step = _rollout_shape(plan, spec, compiled), blank_time_step(spec)
            carry, flag = policy.initial_carry(jnp.zeros(())), jnp.array(False)
            action, reward = jnp.zeros(spec.action_size), jnp.zeros(())
            one = Trajectory(time_step, carry, action, reward, flag, flag, flag, time_step)
        experience = jax.tree.map(lambda x: jnp.broadcast_to(x, shape + x.shape), one)
        return algorithm.learn(state, experience, clock, key)

    key = jax.eval_shape(jax.random.key, 0)
    with warnings.catch_warnings(action="ignore"):  # of 64-bit indices, which a refusal follows
        traced = in_32_bits(jax.make_jaxpr(iteration))(state, Clock.at(0, 1), key)
    # Replay is changed in place, and has been counted.
    held = set(map(_bytes, jax.tree.leaves(state)))
    return max(set(_array_bytes(traced.jaxpr)) - held, default=0)


def _array_bytes(jaxpr: Jaxpr) -> Iterator[int]:
    for equation in jaxpr.eqns:
        yield from (_bytes(result.aval) for result in equation.outvars)
        for inner in jaxprs_in_params(equation.params):
            yield from _array_bytes(inner)


def _state(algorithm: Algorithm[Any], spec: Spec) -> Any:
    return initial_state.eval_shape(algorithm, spec, np.uint32(0))


def _bytes(shapes: Any) -> int:
    arrays = (leaf for leaf in jax.tree.leaves(shapes) if hasattr(leaf, "shape"))
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)


def _defaults(algorithm: Algorithm[Any]) -> dict[str, Any]:
    return {field.name: field.default for field in dataclasses.fields(algorithm)}


def _factors(algorithm: Algorithm[Any]) -> dict[str, float]:
    """Return each numeric setting as a multiple of its default, if that is neither none nor 0."""

    def size(value: Any) -> float:
        numbers = value if isinstance(value, tuple) else (value,)
        return max(sum(x for x in numbers if isinstance(x, int | float)), 1)

    return {
        name: size(getattr(algorithm, name)) / size(default)
        for name, default in _defaults(algorithm).items()
        if default not in (None, 0) and name not in _NO_FACTOR
    }


def _advice(algorithm: Algorithm[Any], spec: Spec, compiled: bool, needed: float) -> str:
    """Name a raised setting whose default would halve the need, or else the usual ones."""
    factors, defaults = _factors(algorithm), _defaults(algorithm)
    raised = [name for name in factors if factors[name] > 1]
    for name in sorted(raised, key=factors.__getitem__, reverse=True)[:3]:
        with contextlib.suppress(UsageError):  # another setting may depend on it
            if _needed(algorithm.replace(**{name: defaults[name]}), spec, compiled) < needed / 2:
                return f"Lower {name}."
    names = [
        *["max_episode_steps"] * isinstance(algorithm.plan(spec), Episodes),
        *(name for name in _USUAL_CAUSES if name in defaults),
        *["frame_stack"] * (spec.frames > 1),
    ]
    otherwise = "shrink the images with resize" if spec.images else "use smaller spaces"
    return f"Lower {', '.join(names)}, or {otherwise}."
