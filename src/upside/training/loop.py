"""The iteration (behaviour, collect, learn), and the two ways to repeat it."""

from __future__ import annotations

import collections
import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from upside.backend import WIDEST_VECTORS, loop_options, release_executables
from upside.collect.action_log import ActionLog
from upside.collect.compiled import CompiledCollector, RolloutStats
from upside.collect.flat import Flat
from upside.collect.host import HostCollector
from upside.core.codec import Codec
from upside.core.errors import Diverged
from upside.core.experience import Clock, Scores, Tensor, Trajectory
from upside.core.protocols import Algorithm, Imitator, Metrics, Policy
from upside.core.reports import Tally
from upside.core.seeds import Purpose, SeedStream
from upside.core.spec import Spec
from upside.maths.precision import eval_shape, jit
from upside.storage.arrays import ArrayFile
from upside.training.interrupts import DeferredSignals
from upside.training.offset import OffsetGuard

_SLICE = 0.2  # seconds between chances to show progress
_INIT, _LEARN = range(2)


def _key(seed: Tensor, purpose: int, counter: Tensor = 0) -> Tensor:
    """Make a key whose two words are the seed and a counter, so that no two uses share one."""
    words = jnp.array([seed, 2 * jnp.uint32(counter) + purpose], jnp.uint32)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def _firm(tree: Any) -> Any:
    """Drop JAX's weak types. One that came or went between calls would mean compiling again."""
    return jax.tree.map(lambda array: jnp.asarray(array, jnp.result_type(array)), tree)


@functools.partial(jit, static_argnums=(0, 1))
def initial_state(algorithm: Algorithm[Any], spec: Spec, seed: Tensor) -> Any:
    return _firm(algorithm.init(spec, _key(seed, _INIT)))


def state_shapes(algorithm: Algorithm[Any], spec: Spec, sized_for: int | None) -> Any:
    sized = algorithm if sized_for is None else algorithm.within(sized_for)
    return initial_state.eval_shape(sized, spec, np.uint32(0))


@functools.partial(jit, static_argnums=0)
def _behaviour(algorithm: Algorithm[Any], state: Flat, clock: Clock) -> Flat:
    return Flat.of(_firm(algorithm.behaviour(state.tree, clock)))


@functools.partial(jit, static_argnums=0)
def _policy(algorithm: Algorithm[Any], state: Any) -> Policy:
    return algorithm.policy(state)


@functools.partial(jit, static_argnums=0)
def _learn(
    algorithm: Algorithm[Any],
    seed: Tensor,
    state: Flat,
    guard: OffsetGuard | None,
    experience: Any,
    clock: Clock,
) -> tuple[Flat, OffsetGuard | None, Metrics]:
    tree, key = state.tree, _key(seed, _LEARN, clock.iteration)
    if guard:
        guard, tree, experience = guard(algorithm, tree, experience)
    learned, metrics = _firm(algorithm.learn(tree, experience, clock, key))
    return Flat.of(learned), guard, metrics


# Only an outermost `jit` takes options, and the compiled loop has its own.
_learn_alone = jit(_learn, static_argnums=0, donate_argnums=2, compiler_options=WIDEST_VECTORS)


@functools.partial(jit, static_argnums=0, donate_argnums=2)
def _imitate(
    algorithm: Imitator[Any], seed: Tensor, state: Any, guard: OffsetGuard | None, logs: Trajectory
) -> tuple[Any, OffsetGuard | None, Metrics]:
    if guard:
        guard, state, logs = guard(algorithm, state, logs)
    state, metrics = _firm(algorithm.imitate(state, logs, _key(seed, _INIT, 1)))
    return state, guard, metrics


@functools.partial(jit, static_argnums=0, donate_argnums=1)
def _warm_start(algorithm: Algorithm[Any], state: Any, policy: Policy, trained: Any) -> Any:
    return _firm(algorithm.warm_start(state, policy, trained))


class Position(NamedTuple):
    """Where a run stands between two iterations."""

    state: Flat
    lanes: Any
    clock: Clock
    guard: OffsetGuard | None = None


def iterate(
    algorithm: Algorithm[Any], collect: Callable[..., Any], learn: Callable[..., Any], at: Position
) -> tuple[Position, Metrics, Any]:
    """Gather experience with the algorithm's behaviour, and learn from it."""
    policy = _behaviour(algorithm, at.state, at.clock)
    lanes, experience, stats = collect(at.lanes, policy, at.clock.iteration)
    state, guard, metrics = learn(at, experience, stats)
    return Position(state, lanes, at.clock.tick(stats.steps), guard), metrics, stats


class Loop(ABC):
    """A run's state, moved on a slice of time at once. Where slices end never changes results."""

    position: Position

    def __init__(
        self, algorithm: Algorithm[Any], codec: Codec, seed: int, budget: int, sized_for: int | None
    ) -> None:
        """`sized_for` is a number of steps that the run will not pass, if one is known."""
        self.codec, spec = codec, codec.spec
        jitted = initial_state, _behaviour, _policy, _learn, _learn_alone, _imitate, _warm_start
        release_executables((algorithm, spec), *jitted)
        self._settings, self.spec, self.sized_for = algorithm, spec, sized_for
        self.algorithm, self.budget = self._sized(sized_for), budget
        self.plan = algorithm.plan(spec)
        self.seed, self.stream = np.uint32(seed), SeedStream.of(seed, Purpose.TRAINING)
        self.metrics: Metrics = {}  # of the latest iteration
        self.tally = Tally()  # of the episodes that have finished since the last row
        self.phases: dict[str, float] = collections.defaultdict(float)

    def _sized(self, steps: int | None) -> Algorithm[Any]:
        return self._settings if steps is None else self._settings.within(steps)

    def first_position(self, seed: Tensor, stream: SeedStream) -> Position:
        state = Flat.of(initial_state(self.algorithm, self.spec, seed))
        return Position(state, self._first_lanes(state, stream), Clock.at(0, self.budget))

    def start(self) -> Self:
        self.position = self.first_position(self.seed, self.stream)
        self.guard_offset()
        return self

    def guard_offset(self, seen: Any = None) -> None:
        """Scores are sums of the environment's own rewards, and need no guard."""
        if not isinstance(self.plan, Scores):
            self.position = self.position._replace(guard=OffsetGuard.of(self.codec.rewards, seen))

    def warm_start(self, policy: Policy, trained: Any) -> None:
        policy = jax.tree.map(np.asarray, policy)  # an agent keeps its own on the CPU
        state = _warm_start(self.algorithm, self.position.state.tree, policy, trained)
        self.position = self.position._replace(state=Flat.of(state))

    def restore(self, state: Any, sized_for: int | None, lanes: Any, clock: Clock) -> list[str]:
        """Go on from a checkpoint, and return any reasons why that is not exact."""
        if sized_for is None or sized_for > (self.sized_for or 0):
            self.algorithm, self.sized_for = self._sized(sized_for), sized_for
        elif self._sized(sized_for) != self.algorithm:
            state = jit(self.algorithm.enlarged, static_argnums=1)(state, self.spec)
        state = Flat.of(state)
        self.position = Position(
            state, self._first_lanes(state, self.stream) if lanes is None else lanes, clock
        )
        return [] if lanes is not None else [_inexact("has another kind of state now")]

    def imitate(self, logs: Trajectory) -> None:
        start = time.perf_counter()
        at = self.position
        state, guard, metrics = _imitate(self.algorithm, self.seed, at.state.tree, at.guard, logs)
        self.position = at._replace(state=Flat.of(jax.block_until_ready(state)), guard=guard)
        self.phases["logs"] += time.perf_counter() - start
        if not np.isfinite(list(metrics.values())).all():
            raise Diverged

    def shapes(self, sized_for: int | None) -> Any:
        return state_shapes(self._settings, self.spec, sized_for)

    def policy_shapes(self) -> Any:
        return _policy.eval_shape(self.algorithm, self.shapes(self.sized_for))

    @property
    def steps(self) -> int:
        return int(Clock(0, 0, *map(int, self.position.clock[2:])).steps)

    def policy(self) -> Policy:
        """Return the present policy as a copy, which outlives the state."""
        policy = _policy(self.algorithm, self.position.state.tree)
        return jax.tree.map(lambda array: jax.device_put(np.array(array)), policy)

    @abstractmethod
    def advance(self, goal: int) -> None:
        """Iterate until `goal` steps are reached, or a slice of time is up."""

    def close_row(self) -> None:
        self.tally = Tally()

    @abstractmethod
    def _first_lanes(self, state: Any, stream: SeedStream) -> Any: ...

    @abstractmethod
    def lane_arrays(self) -> Any:
        """Return the lanes as a tree of arrays, for a checkpoint."""

    @abstractmethod
    def read_lanes(self, file: ArrayFile, prefix: str) -> Any:
        """Invert `lane_arrays`, or return None if they no longer fit the environment."""


def _inexact(reason: str, episodes: str = "The open episodes") -> str:
    return f"{episodes} start again, so the continuation is not exact: the environment {reason}."


class _HostStats(NamedTuple):
    steps: int


class HostLoop(Loop):
    def __init__(
        self,
        algorithm: Algorithm[Any],
        collector: HostCollector,
        seed: int,
        budget: int,
        sized_for: int | None = None,
    ) -> None:
        super().__init__(algorithm, collector.codec, seed, budget, sized_for)
        self.collector = collector

    def _first_lanes(self, state: Any, stream: SeedStream) -> ActionLog:
        return self.collector.action_log

    def lane_arrays(self) -> Any:
        return self.position.lanes.stacked()

    def read_lanes(self, file: ArrayFile, prefix: str) -> ActionLog:
        return file.record(ActionLog, prefix).unstacked()

    def restore(
        self, state: Any, sized_for: int | None, lanes: ActionLog, clock: Clock
    ) -> list[str]:
        super().restore(state, sized_for, lanes, clock)
        lost = self.collector.restore(lanes)
        return [_inexact("did not replay them the same", f"{lost} open episodes")] if lost else []

    def close_row(self) -> None:
        super().close_row()
        # A check of `until` may have borrowed the lanes.
        self.position = self.position._replace(lanes=self.collector.action_log)

    def advance(self, goal: int) -> None:
        deadline = time.perf_counter() + _SLICE
        with DeferredSignals() as gate:
            collect = functools.partial(self._collect, gate)
            while self.steps < goal and time.perf_counter() < deadline:
                at = self.position._replace(
                    clock=self.position.clock._replace(budget=float(self.budget))
                )
                self.position, self.metrics, _ = iterate(self.algorithm, collect, self._learn, at)
                self.tally.add(self.collector.finished)

    def _collect(
        self, gate: DeferredSignals, lanes: Any, policy: Any, iteration: int
    ) -> tuple[Any, ...]:
        start, acting = time.perf_counter(), self.collector.acting_seconds
        with gate.opened():
            experience, steps = self.collector.collect(self.plan, policy, self.stream, iteration)
        acting = self.collector.acting_seconds - acting
        self.phases["environment"] += time.perf_counter() - start - acting
        self.phases["acting"] += acting
        return self.collector.action_log, experience, _HostStats(steps)

    def _learn(self, at: Position, experience: Any, stats: Any) -> tuple[Any, ...]:
        start = time.perf_counter()
        learned = _learn_alone(self.algorithm, self.seed, at.state, at.guard, experience, at.clock)
        jax.block_until_ready(learned[-1])
        self.phases["learning"] += time.perf_counter() - start
        return learned


class CompiledLoop(Loop):
    def __init__(
        self,
        algorithm: Algorithm[Any],
        collector: CompiledCollector,
        seed: int,
        budget: int,
        sized_for: int | None = None,
    ) -> None:
        super().__init__(algorithm, collector.codec, seed, budget, sized_for)
        self.collector, self._iterations = collector, 1
        self._start = jit(self._lanes_for)
        options = loop_options(algorithm, self.spec)
        self._chunk = jit(self.iterate_until, donate_argnums=0, compiler_options=options)

    def _lanes_for(self, state: Any, stream: SeedStream) -> Any:
        return self.collector.start(
            self.plan, _behaviour(self.algorithm, state, Clock(1.0)).tree, stream
        )

    def _first_lanes(self, state: Any, stream: SeedStream) -> Any:
        return self._start(state, stream)

    def lane_arrays(self) -> Any:
        return self.position.lanes

    def read_lanes(self, file: ArrayFile, prefix: str) -> Any:
        like = eval_shape(self._start, Flat.of(self.shapes(self.sized_for)), self.stream)
        return file.tree(like, prefix) if file.fits(like, prefix) else None

    def advance(self, goal: int) -> None:
        start = time.perf_counter()
        clock = Clock(np.float32(self.budget), *map(np.int32, self.position.clock[1:]))
        with DeferredSignals():
            self.position, self.metrics, stats = self._chunk(
                self.position._replace(clock=clock),
                np.array([self.tally.episodes, self.tally.returns, self.tally.lengths], np.float32),
                Clock.at(goal, self.budget),
                self._iterations,
                self.seed,
                self.stream,
            )
            episodes, *sums = np.asarray(stats.tally).tolist()
            self.tally = Tally(int(episodes), *sums)
        seconds = time.perf_counter() - start
        self.phases["compiled loop"] += seconds
        if np.asarray(stats.fault)[0]:
            raise self.collector.error(stats.fault)
        done = int(self.position.clock.iteration) - int(clock.iteration)
        self._iterations = max(1, min(int(done * _SLICE / seconds), 1_000_000))

    def iterate_until(
        self,
        at: Position,
        sums: Tensor,
        goal: Clock,
        most: Tensor,
        seed: Tensor,
        stream: SeedStream,
    ) -> tuple[Position, Metrics, RolloutStats]:
        def collect(lanes: Any, policy: Flat, iteration: Tensor) -> tuple[Any, Any, RolloutStats]:
            return self.collector.collect(self.plan, lanes, policy.tree, stream, iteration)

        def learn(at: Position, experience: Any, stats: RolloutStats) -> tuple[Any, ...]:
            """Learn unless the experience is faulty. A `cond` would copy the replay store."""
            step = functools.partial(
                _learn, self.algorithm, seed, experience=experience, clock=at.clock
            )
            start = at.state, at.guard, _zeros_like(eval_shape(step, at.state, at.guard)[-1])
            sound = (stats.fault[0] == 0).astype(int)
            return jax.lax.fori_loop(0, sound, lambda _, carry: step(*carry[:2]), start)

        once = jit(functools.partial(iterate, self.algorithm, collect, learn))
        last = at.clock.iteration + most

        def going(carry: tuple[Position, Metrics, RolloutStats]) -> Tensor:
            clock = carry[0].clock
            return clock.before(goal) & (clock.iteration < last) & (carry[2].fault[0] == 0)

        def body(
            carry: tuple[Position, Metrics, RolloutStats],
        ) -> tuple[Position, Metrics, RolloutStats]:
            at, metrics, stats = once(carry[0])
            # An iteration with a fault does not count, so that the run can go on from before it.
            lanes, clock, metrics, tally = jax.tree.map(
                functools.partial(jnp.where, stats.fault[0] == 0),
                (at.lanes, at.clock, metrics, stats.tally + carry[2].tally),
                (carry[0].lanes, carry[0].clock, carry[1], carry[2].tally),
            )
            return at._replace(lanes=lanes, clock=clock), metrics, stats._replace(tally=tally)

        metrics, stats = _zeros_like(eval_shape(once, at)[1:])
        return jax.lax.while_loop(going, body, (at, metrics, stats._replace(tally=sums)))


def _zeros_like(shapes: Any) -> Any:
    return jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)
