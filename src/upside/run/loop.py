"""The iteration (behaviour, collect, learn), and the two ways to repeat it."""

from __future__ import annotations

import collections
import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from upside.collect.compiled import CompiledCollector, Haul
from upside.collect.host import HostCollector
from upside.core.experience import Clock, Tensor
from upside.core.protocols import Algorithm, Metrics, Policy
from upside.core.reports import Tally
from upside.core.seeds import Purpose, SeedStream
from upside.core.spec import Spec
from upside.run.interrupts import Gate

_SLICE = 0.2  # seconds between chances to show progress
_INIT, _LEARN = range(2)


def _key(seed: Tensor, purpose: int, counter: Tensor = 0) -> Tensor:
    """Make a key whose two words are the seed and a counter, so that no two uses share one."""
    words = jnp.array([seed, 2 * jnp.uint32(counter) + purpose], jnp.uint32)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def _firm(tree: Any) -> Any:
    """Drop JAX's weak types. One that came or went between calls would mean compiling again."""
    return jax.tree.map(lambda array: jnp.asarray(array, jnp.result_type(array)), tree)


@functools.partial(jax.jit, static_argnums=(0, 1))
def initial_state(algorithm: Algorithm[Any], spec: Spec, seed: Tensor) -> Any:
    return _firm(algorithm.init(spec, _key(seed, _INIT)))


@functools.partial(jax.jit, static_argnums=0)
def _behaviour(algorithm: Algorithm[Any], state: Any, clock: Clock) -> Policy:
    return _firm(algorithm.behaviour(state, clock))


@functools.partial(jax.jit, static_argnums=0)
def _policy(algorithm: Algorithm[Any], state: Any) -> Policy:
    return algorithm.policy(state)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _learn(
    algorithm: Algorithm[Any], seed: Tensor, state: Any, experience: Any, clock: Clock
) -> tuple[Any, Metrics]:
    return _firm(algorithm.learn(state, experience, clock, _key(seed, _LEARN, clock.iteration)))


class Position(NamedTuple):
    """Where a run stands between two iterations."""

    state: Any
    lanes: Any
    clock: Clock


def iterate(
    algorithm: Algorithm[Any], collect: Callable[..., Any], learn: Callable[..., Any], at: Position
) -> tuple[Position, Metrics, Any]:
    """Gather experience with the algorithm's behaviour, and learn from it."""
    policy = _behaviour(algorithm, at.state, at.clock)
    lanes, experience, haul = collect(at.lanes, policy, at.clock.iteration)
    state, metrics = learn(at.state, experience, at.clock, haul)
    return Position(state, lanes, at.clock.tick(haul.steps)), metrics, haul


class Loop(ABC):
    """A run's state, moved on a slice of time at once. Where slices end never changes results."""

    def __init__(self, algorithm: Algorithm[Any], spec: Spec, seed: int, budget: int) -> None:
        self.algorithm, self.plan, self.budget = algorithm, algorithm.plan(spec), budget
        self.seed, self.stream = np.uint32(seed), SeedStream.of(seed, Purpose.TRAINING)
        self.position = Position(initial_state(algorithm, spec, self.seed), (), Clock.at(0, budget))
        self.metrics: Metrics = {}  # of the latest iteration
        self.phases: dict[str, float] = collections.defaultdict(float)

    @property
    def steps(self) -> int:
        return int(Clock(0, 0, *map(int, self.position.clock[2:])).steps)

    def policy(self) -> Policy:
        """Return the present policy as a copy, which outlives the state."""
        policy = _policy(self.algorithm, self.position.state)
        return jax.tree.map(lambda array: jax.device_put(np.array(array)), policy)

    @abstractmethod
    def advance(self, goal: int) -> None:
        """Iterate until `goal` steps are reached, or a slice of time is up."""

    @abstractmethod
    def take_tally(self) -> Tally:
        """Return the episodes that have finished since the last call."""


class _HostHaul(NamedTuple):
    steps: int


class HostLoop(Loop):
    def __init__(
        self, algorithm: Algorithm[Any], collector: HostCollector, seed: int, budget: int
    ) -> None:
        super().__init__(algorithm, collector.spec, seed, budget)
        self.collector = collector

    def advance(self, goal: int) -> None:
        deadline = time.perf_counter() + _SLICE
        with Gate() as gate:
            collect = functools.partial(self._collect, gate)
            while self.steps < goal and time.perf_counter() < deadline:
                self.position, self.metrics, _ = iterate(
                    self.algorithm, collect, self._learn, self.position
                )

    def _collect(self, gate: Gate, lanes: Any, policy: Policy, iteration: int) -> tuple[Any, ...]:
        start, acting = time.perf_counter(), self.collector.acting_seconds
        with gate.opened():
            experience, steps = self.collector.collect(self.plan, policy, self.stream, iteration)
        acting = self.collector.acting_seconds - acting
        self.phases["environment"] += time.perf_counter() - start - acting
        self.phases["acting"] += acting
        return lanes, experience, _HostHaul(steps)

    def _learn(self, state: Any, experience: Any, clock: Clock, haul: Any) -> tuple[Any, Metrics]:
        start = time.perf_counter()
        state, metrics = _learn(self.algorithm, self.seed, state, experience, clock)
        jax.block_until_ready(metrics)
        self.phases["learning"] += time.perf_counter() - start
        return state, metrics

    def take_tally(self) -> Tally:
        tally, self.collector.tally = self.collector.tally, Tally()
        return tally


class CompiledLoop(Loop):
    def __init__(
        self, algorithm: Algorithm[Any], collector: CompiledCollector, seed: int, budget: int
    ) -> None:
        super().__init__(algorithm, collector.spec, seed, budget)
        self.collector, self._iterations = collector, 1
        self.sums = np.zeros(3, np.float32)
        self._chunk = jax.jit(self._iterate_until, donate_argnums=0)
        state, _, clock = self.position

        def start(state: Any, stream: SeedStream) -> Any:
            return collector.start(self.plan, _behaviour(algorithm, state, clock), stream)

        self.position = Position(state, jax.jit(start)(state, self.stream), clock)

    def advance(self, goal: int) -> None:
        start = time.perf_counter()
        clock = Clock(np.float32(self.budget), *map(np.int32, self.position.clock[1:]))
        with Gate():
            self.position, self.metrics, haul = self._chunk(
                self.position._replace(clock=clock),
                self.sums,
                Clock.at(goal, self.budget),
                self._iterations,
                self.seed,
                self.stream,
            )
            self.sums = np.asarray(haul.tally)
        seconds = time.perf_counter() - start
        self.phases["compiled loop"] += seconds
        if np.asarray(haul.fault)[0]:
            raise self.collector.error(haul.fault)
        done = int(self.position.clock.iteration) - int(clock.iteration)
        self._iterations = max(1, min(int(done * _SLICE / seconds), 1_000_000))

    def _iterate_until(
        self,
        at: Position,
        sums: Tensor,
        goal: Clock,
        most: Tensor,
        seed: Tensor,
        stream: SeedStream,
    ) -> tuple[Position, Metrics, Haul]:
        def collect(lanes: Any, policy: Policy, iteration: Tensor) -> tuple[Any, Any, Haul]:
            return self.collector.collect(self.plan, lanes, policy, stream, iteration)

        def learn(state: Any, experience: Any, clock: Clock, haul: Haul) -> tuple[Any, Metrics]:
            """Learn unless the experience is faulty. A `cond` would copy the replay store."""
            step = functools.partial(
                _learn, self.algorithm, seed, experience=experience, clock=clock
            )
            start = state, _zeros_like(jax.eval_shape(step, state)[1])
            sound = (haul.fault[0] == 0).astype(int)
            return jax.lax.fori_loop(0, sound, lambda _, carry: step(carry[0]), start)

        once = jax.jit(functools.partial(iterate, self.algorithm, collect, learn))
        last = at.clock.iteration + most

        def going(carry: tuple[Position, Metrics, Haul]) -> Tensor:
            clock = carry[0].clock
            return clock.before(goal) & (clock.iteration < last) & (carry[2].fault[0] == 0)

        def body(carry: tuple[Position, Metrics, Haul]) -> tuple[Position, Metrics, Haul]:
            at, metrics, haul = once(carry[0])
            return at, metrics, haul._replace(tally=haul.tally + carry[2].tally)

        metrics, haul = _zeros_like(jax.eval_shape(once, at)[1:])
        return jax.lax.while_loop(going, body, (at, metrics, haul._replace(tally=sums)))

    def take_tally(self) -> Tally:
        (episodes, returns, lengths), self.sums = self.sums.tolist(), np.zeros(3, np.float32)
        return Tally(int(episodes), returns, lengths)


def _zeros_like(shapes: Any) -> Any:
    return jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)
