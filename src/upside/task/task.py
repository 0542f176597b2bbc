"""An opened environment: its codec, and lanes of it on request."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, Self

import gymnasium as gym
import psutil

from upside.core.codec import Codec
from upside.core.errors import EnvironmentFault, UsageError
from upside.core.options import EnvOptions
from upside.core.protocols import Env, Perception
from upside.core.spaces import lies_within
from upside.envs.copies import Borrowed, copies_faithfully
from upside.envs.description import describe, is_compiled
from upside.envs.lane import env_name
from upside.envs.pool import Lanes, Pool
from upside.envs.probe import Cost, Probe
from upside.envs.source import PortableId, Source
from upside.envs.vector import VectorLanes, is_vector, lane_count
from upside.workers.cluster import Actors, RemotePool
from upside.workers.group import WorkerGroup

_ROUND_TRIP = 60e-6  # seconds that a worker adds to each vector step
_WORTH_STARTING = 0.5  # seconds of stepping
_MOST_WAITING_PROCESSES = 16


def cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1


class Task(contextlib.AbstractContextManager):
    """Owns every environment and process that it makes, and closes them."""

    def __init__(
        self,
        source: Source,
        perception: Perception,
        options: EnvOptions,
        delay_rewards: bool = False,
    ) -> None:
        self.source, self._options = source, options
        self.compiled: Env | None = None  # set where the user's environment is a compiled one
        self.fixed_lanes: int | None = None  # set where we cannot make copies
        self.cost = Cost(0.0, 0.0, 0.0)
        self.notes: list[str] = []
        self._vector: Any = None
        self._registration: PortableId | None = None
        self._group: WorkerGroup | None = None
        self._actors: Actors | None = None
        self._closing = contextlib.ExitStack()
        with self._closing:
            env = source.make() if source.make else source.instance
            self.codec = describe(env, perception, options.max_episode_steps, delay_rewards)
            self.make = self._maker(env)
            self._closing = self._closing.pop_all()

    def _maker(self, env: Any) -> Callable[[], Any]:
        """Return a function that makes an environment for one lane."""
        if is_vector(env):
            if self.codec.perception.action_repeat > 1:
                raise UsageError("action_repeat needs separate copies, not a vector environment")
            self._vector, self.fixed_lanes = env, lane_count(env)
            if self.source.make:
                self._closing.callback(env.close)
            return lambda: env
        if is_compiled(env):
            from upside.envs.compiled.adapter import AsGymnasium  # loads JAX

            self.compiled = env
            return functools.partial(AsGymnasium, env)
        # A worker learns the ids of a file or module by importing it, and others only from us.
        if env.spec and env.spec.id in gym.registry and ":" not in (self.source.reference or ""):
            self._registration = PortableId(env.spec.id)
        if self.source.id:
            if type(env.unwrapped).__module__ == "upside.envs.compiled.adapter":
                self.compiled = env.unwrapped.compiled
            env.close()
        elif self.source.make:
            try:
                other = self.source.make()
            except EnvironmentFault as error:
                self._closing.callback(env.close)
                return self._alone(env, f"Only one copy runs, since for a second, {error}")
            if other.unwrapped is env.unwrapped:  # such as `lambda: env`
                return self._copier(env)
            env.close()
            other.close()
        return self.source.make or self._copier(env)

    def _copier(self, env: gym.Env[Any, Any]) -> Callable[[], Any]:
        """Copy an instance for each lane if copies are faithful, and otherwise use it alone."""
        if copies_faithfully(env, self.codec):
            return functools.partial(copy.deepcopy, env)
        return self._alone(
            env,
            f"This instance of {env_name(env)} cannot be copied faithfully, so it runs alone. "
            "Give a function that makes one, and many copies will run side by side.",
        )

    def _alone(self, env: gym.Env[Any, Any], why: str) -> Callable[[], Any]:
        self.fixed_lanes = 1
        self.notes.append(why)
        return functools.partial(Borrowed, env)

    def measure(self) -> None:
        """Find what a step of a Python environment costs."""
        if self.compiled is None:
            with contextlib.closing(self._probe()) as probe:
                self.cost = probe.cost()

    @contextlib.contextmanager
    def calibrating(self) -> Iterator[None]:
        """Measure on entering, and on leaving fit the codec to the environment's scales.

        Workers that are hired in between start up while the probe goes on.
        """
        if self.compiled is not None:
            yield
            return
        with contextlib.closing(self._probe()) as probe:
            self.cost = probe.cost()
            yield
            self.codec, self.cost = probe.calibrated(), probe.cost()

    def _probe(self) -> Probe:
        return Probe(functools.partial(self._open, 1), self.codec)

    def adopt(self, codec: Codec) -> None:
        """Perceive the environment as a trained policy does, if their spaces agree."""
        ours = self.codec
        for kind, same in (
            ("observation", ours.spec.parts == codec.spec.parts),
            ("action", lies_within(codec.action_space, ours.action_space)),
        ):
            if not same:
                theirs, own = (getattr(each, f"{kind}_space") for each in (codec, ours))
                raise UsageError(
                    f"the agent was trained with the {kind} space {theirs}, "
                    f"but {self.source.name} has {own}"
                )
        self.codec = dataclasses.replace(codec, limit=ours.limit)

    @property
    def is_vector(self) -> bool:
        return self._vector is not None

    def hire(self, lanes: int, steps: int) -> int:
        """Start the workers that pay for about this many steps, and say how many."""
        count, (wall, processor, _) = self._options.workers, self.cost
        mostly_waits = wall > 1e-3 and processor < wall / 3
        if address := getattr(self._options, "ray", None):
            if self.fixed_lanes or not self.source.make:
                raise UsageError(
                    "lanes on a Ray cluster need an id, a class or a function that makes copies"
                )
            self._actors = Actors(
                address,
                self.source.reference or self.source.factory,
                self._options,
                lanes,
                mostly_waits,
            )
            self._closing.callback(self._actors.close)
            return len(self._actors.steppers)
        if self.fixed_lanes or self.compiled or os.name != "posix":
            return 0
        if count is None:
            count = (_MOST_WAITING_PROCESSES if mostly_waits else cores()) - 1
            count = min(count, int(wall * lanes / (2 * _ROUND_TRIP)))
            count *= wall * steps > _WORTH_STARTING
        self._group = WorkerGroup(min(count, lanes - 1), self.make, self._registration)
        self._closing.callback(self._group.close)
        return len(self._group)

    def lanes(self, count: int) -> Lanes:
        """Open lanes: `count` of them, or the number that the environment fixes."""
        lanes = self._open(count, self.codec)
        self._closing.callback(lanes.close)
        if self._group is not None and self._group.refusal:
            self.notes.append(f"One process steps {self.source.name}: {self._group.refusal}.")
            self._group = None
        return lanes

    def _open(self, count: int, codec: Codec) -> Lanes:
        if self._vector is not None:
            return VectorLanes(self._vector, codec)
        if self._actors:
            return RemotePool(count, codec, self._actors)
        return Pool(self.fixed_lanes or count, codec, self.make, self._group)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: Any) -> None:
        self._closing.close()
