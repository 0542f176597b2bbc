"""Collecting from a compiled environment, inside the training loop's own executable."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from upside.collect.acting import NO_NOISE, act, carry_size, member
from upside.core.codec import Codec, delayed
from upside.core.errors import Diverged, EnvironmentFault, UpsideError
from upside.core.experience import Episodes, Plan, Results, Steps, TimeStep, Trajectory
from upside.core.protocols import Env, Outcome, Policy
from upside.core.seeds import SeedStream
from upside.core.sensor import EMPTY_MASK, find_mask
from upside.core.stored import stored
from upside.envs.compiled.adapter import info_of, reset_key, step_key
from upside.maths.precision import eval_shape


@stored("state", "carry", "seed", "total", time_step="percept")
class LaneState(NamedTuple):
    state: Any
    time_step: TimeStep
    carry: Array
    seed: Array
    total: Array  # the return so far


class RolloutStats(NamedTuple):
    """What a collection gave besides experience."""

    steps: Array
    tally: Array  # finished episodes, the sum of their returns, and of their lengths
    fault: Array  # the first value that is not finite: its place, lane and step; or zeros


def _where(flags: Array, chosen: Any, otherwise: Any) -> Any:
    """Choose between two trees lane by lane."""
    return jax.tree.map(
        lambda a, b: jnp.where(flags.reshape(-1, *[1] * (a.ndim - 1)), a, b), chosen, otherwise
    )


def _stuck(time_step: TimeStep) -> Array:
    """Flag the masks that allow no action."""
    return ~time_step.mask.any(-1) & (time_step.mask.shape[-1] > 0)


def _first_fault(action: Array, after: TimeStep, valid: Array) -> Array:
    """Search steps whose last axis is the lane. Places count from 1: action, reward, vector.

    The place after those stands for an empty mask.
    """
    values = [action.sum(-1, keepdims=True), after.reward[..., None], after.vector]
    bad = ~jnp.isfinite(jnp.concatenate(values, axis=-1))
    bad = jnp.concatenate([bad, _stuck(after)[..., None]], axis=-1) & valid[..., None]
    *step, place = jnp.unravel_index(bad.argmax(), bad.shape)
    return jnp.stack([place + 1, step[-1], after.elapsed[tuple(step)]]) * bad.any()


def _stats(steps: Trajectory, totals: Array) -> RolloutStats:
    over = steps.valid & (steps.terminated | steps.truncated)
    sums = [jnp.where(over, x, 0).sum() for x in (1.0, totals, steps.next_time_step.elapsed)]
    fault = _first_fault(steps.action, steps.next_time_step, steps.valid)
    return RolloutStats(steps.valid.sum(), jnp.stack(sums), fault)


class CompiledCollector:
    """The three plans as pure functions. Seeds and noise are the host collector's."""

    def __init__(self, env: Env, codec: Codec) -> None:
        self.env, self.codec, self.spec = env, codec, codec.spec

    def start(self, plan: Plan, policy: Policy, stream: SeedStream) -> Any:
        """Return what lasts from one collection to the next: lanes and their episodes' numbers."""
        if not isinstance(plan, Steps):
            return ()
        numbers = jnp.arange(plan.lanes)
        return self._begin(stream.at(numbers), carry_size(policy)), numbers

    def collect(
        self, plan: Plan, lanes: Any, policy: Policy, stream: SeedStream, iteration: Array
    ) -> tuple[Any, Any, RolloutStats]:
        if isinstance(plan, Steps):
            return self.window(lanes, policy, plan.length, stream)
        if isinstance(plan, Episodes):
            return (), *self.episodes(
                policy, stream.at(iteration * plan.count + jnp.arange(plan.count))
            )
        seeds = stream.at(iteration * plan.episodes + jnp.arange(plan.episodes))
        return (), *self.scores(policy, plan.members, seeds, plan.lanes)

    def window(
        self, lanes: Any, policy: Policy, length: int, stream: SeedStream
    ) -> tuple[Any, Trajectory, RolloutStats]:
        def tick(carry: tuple[LaneState, Array], _: None) -> tuple[Any, Any]:
            lanes, numbers = carry
            lanes, step = jax.vmap(self._step, (None, 0))(policy, lanes)
            over = step.terminated | step.truncated
            numbers += over * len(numbers)
            return (self._renew(lanes, over, stream.at(numbers)), numbers), (step, lanes.total)

        lanes, (steps, totals) = jax.lax.scan(tick, lanes, length=length)
        return lanes, steps, _stats(steps, totals)

    def episodes(self, policy: Policy, seeds: Array) -> tuple[Trajectory, RolloutStats]:
        within_arrays = functools.partial(self._step, limit=self.spec.limit)

        def tick(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            time, lanes, running, steps = carry
            stepped, step = jax.vmap(within_arrays, (None, 0))(policy, lanes)
            step = _where(running, step, jax.tree.map(jnp.zeros_like, step))
            steps = jax.tree.map(lambda rows, row: rows.at[time].set(row), steps, step)
            going_on = running & ~(step.terminated | step.truncated)
            return time + 1, _where(running, stepped, lanes), going_on, steps

        lanes = self._begin(seeds, carry_size(policy))
        _, shapes = eval_shape(jax.vmap(self._step, (None, 0)), policy, lanes)
        empty = jax.tree.map(lambda s: jnp.zeros((self.spec.limit, *s.shape), s.dtype), shapes)
        start = 0, lanes, jnp.ones(len(seeds), bool), empty
        _, lanes, _, steps = jax.lax.while_loop(lambda carry: carry[2].any(), tick, start)
        return steps, _stats(steps, lanes.total)

    def scores(
        self, population: Policy, members: int, seeds: Array, width: int, sampling: Any = True
    ) -> tuple[Results, RolloutStats]:
        """Play every member on every seed. A lane that finishes takes the next episode."""
        each, count = len(seeds), members * len(seeds)
        width = min(width, count)
        step_all = jax.vmap(self._step, (0 if members > 1 else None, 0, None))

        def zeros(rows: int) -> Results:
            vector = jnp.zeros((rows, self.spec.vector_size))
            return Results(jnp.zeros(rows), jnp.zeros(rows, int), vector, vector)

        def play_on(
            jobs: Array, policies: Policy, lanes: LaneState, sums: Results
        ) -> tuple[Any, ...]:
            """Step until a lane finishes. Nothing is gathered or scattered in this inner loop."""

            def tick(carry: tuple[Any, ...]) -> tuple[Any, ...]:
                lanes, sums, _ = carry
                seen = lanes.time_step.vector
                lanes, step = step_all(policies, lanes, sampling)
                sums = Results(
                    lanes.total, lanes.time_step.elapsed, sums.sums + seen, sums.squares + seen**2
                )
                # XLA vectorises this product, and not the sum that it stands for.
                broken = _stuck(lanes.time_step) | ~jnp.isfinite(
                    lanes.total + lanes.time_step.vector @ jnp.ones(seen.shape[1])
                )
                return lanes, sums, (step.terminated | step.truncated | broken) & (jobs < count)

            start = lanes, sums, jnp.zeros(width, bool)
            return jax.lax.while_loop(lambda carry: ~carry[2].any(), tick, start)

        def hand_over(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            jobs, lanes, sums, results, _ = carry
            policies = member(population, jobs // each if members > 1 else 0)
            lanes, sums, over = play_on(jobs, policies, lanes, sums)
            fault = _first_fault(jnp.zeros((width, 1)), lanes.time_step, over)
            rows = jnp.where(over, jobs, count)
            results = jax.tree.map(lambda a, b: a.at[rows].set(b, mode="drop"), results, sums)
            jobs = jnp.where(over, jobs.max() + over.cumsum(), jobs)
            lanes = _where(over, self._begin(seeds[jobs % each], lanes.carry.shape[1]), lanes)
            return jobs, lanes, _where(over, zeros(width), sums), results, fault

        jobs = jnp.arange(width)
        lanes = self._begin(seeds[jobs % each], carry_size(population, population=True))
        start = jobs, lanes, zeros(width), zeros(count), jnp.zeros(3, int)
        *_, results, fault = jax.lax.while_loop(
            lambda carry: (carry[0] < count).any() & (carry[-1][0] == 0), hand_over, start
        )
        steps = results.lengths.sum()
        stats = RolloutStats(steps, jnp.array([count, results.returns.sum(), steps]), fault)
        return jax.tree.map(lambda a: a.reshape(members, each, *a.shape[1:]), results), stats

    def error(self, fault: Any) -> UpsideError:
        """Put a `RolloutStats`'s fault into words."""
        place, lane, step = map(int, fault)
        if place == 1:
            return Diverged()
        what = EMPTY_MASK
        if place - 3 < self.spec.vector_size:
            name = "reward" if place == 2 else self.codec.observations.field_at(place - 3)
            what = f"a NaN or infinite {name}"
        return EnvironmentFault(
            f"{type(self.env).__name__}.step() returned {what} "
            f"(lane {lane}, step {step} of its episode)."
        )

    def _time_step(
        self, state: Any, observation: Any, reward: Any, elapsed: Any, over: Any = False
    ) -> TimeStep:
        vector, images = self.codec.observations.encode(observation, jnp)
        mask, _ = find_mask(observation, info_of(self.env, state), None)
        flags = jnp.ones(self.spec.discrete_values, bool)
        if mask is not None and self.spec.discrete_sizes:
            actions = self.codec.actions
            flags, empty = actions.playable(actions.encode_mask(mask, jnp), jnp)
            flags &= jnp.logical_or(over, jnp.logical_not(empty))  # left empty, it is a fault
        reward, elapsed = jnp.asarray(reward, jnp.float32), jnp.asarray(elapsed, jnp.int32)
        return TimeStep(
            vector.astype(jnp.float32), tuple(images), flags, reward, elapsed, jnp.zeros(0)
        )

    def _begin(self, seeds: Array, carry_size: int) -> LaneState:
        def begin(seed: Array) -> LaneState:
            state, observation = self.env.reset(reset_key(seed))
            state = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), state)
            time_step = self._time_step(state, observation, 0, 0)
            return LaneState(state, time_step, jnp.zeros(carry_size), seed, jnp.zeros(()))

        return jax.vmap(begin)(seeds)

    def _renew(self, lanes: LaneState, over: Array, seeds: Array) -> LaneState:
        """Start new episodes. Most steps end none, and skip the random numbers of a reset."""
        size = lanes.carry.shape[1]
        return jax.lax.cond(
            over.any(), lambda: _where(over, self._begin(seeds, size), lanes), lambda: lanes
        )

    def _step(
        self, policy: Policy, lane: LaneState, sampling: Any = True, limit: int | None = None
    ) -> tuple[LaneState, Trajectory]:
        before = lane.time_step
        noise_seed = jnp.where(sampling, lane.seed, NO_NOISE)
        action, carry, next_carry = act(policy, self.spec, lane.carry, before, noise_seed)
        key = step_key(lane.seed, before.elapsed)
        state, outcome = self.env.step(lane.state, self.codec.actions.decode(action, jnp), key)
        observation, reward, terminated, truncated = Outcome(*outcome)
        reward = jnp.asarray(reward, jnp.float32).reshape(())
        terminated = jnp.asarray(terminated, bool)
        total, elapsed = lane.total + reward, before.elapsed + 1
        over = terminated | jnp.asarray(truncated, bool) | (elapsed >= (limit or self.codec.cut_at))
        if self.codec.delay_rewards:
            reward, terminated = delayed(total, terminated, over)
        after = self._time_step(state, observation, reward, elapsed, over)
        after = after._replace(mask=after.mask & ~_stuck(before))  # a fault of `reset` shows now
        reward = self.codec.rewards(reward)
        step = Trajectory(
            before, carry, action, reward, terminated, over & ~terminated, jnp.array(True), after
        )
        return LaneState(state, after, next_carry, lane.seed, total), step
