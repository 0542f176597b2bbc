"""Random play from fixed seeds, recorded so that it can be compared with another."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import random
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import gymnasium as gym
import numpy as np

from upside.core.codec import Codec, RewardScale
from upside.core.reports import Episode
from upside.core.seeds import Purpose, SeedStream
from upside.envs.pool import Lanes, Pool
from upside.envs.step_buffer import NO_SEED

MAIN, SIDE = 0, 2**20  # the numbers of the first episodes of two different plays
SIDE_STEPS = 24


class Borrowed(gym.Wrapper):
    """An environment that stays open when its borrower is done with it."""

    def close(self) -> None:
        pass


class GlobalGenerators(NamedTuple):
    """The states of `random` and `np.random`."""

    python: Any
    numpy: Any

    @classmethod
    def now(cls) -> Self:
        return cls(random.getstate(), np.random.get_state(legacy=False))

    @classmethod
    def seeded(cls, seed: int) -> Self:
        kind = getattr(np.random, np.random.get_state(legacy=False)["bit_generator"])
        numpy = np.random.RandomState(kind(seed))
        return cls(random.Random(seed).getstate(), numpy.get_state(legacy=False))

    def install(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)

    def differing(self, other: GlobalGenerators) -> set[str]:
        def plain(state: dict[str, Any]) -> list[Any]:
            return [
                state["has_gauss"],
                *(np.asarray(x).tobytes() if np.ndim(x) else x for x in state["state"].values()),
            ]

        changed = self.python != other.python, plain(self.numpy) != plain(other.numpy)
        return set(itertools.compress(("random", "np.random"), changed))


class Step(NamedTuple):
    """What one lane saw, and what its action brought."""

    lane: int
    numbers: np.ndarray  # of the observation before, in their own units
    categories: np.ndarray  # of the same observation, as indices
    action: np.ndarray
    reward: float
    rest: float  # a sum over what else the agent sees afterwards
    over: bool
    wall: float  # seconds
    processor: float  # of those, the seconds that this process was busy


class Reference(NamedTuple):
    """How a play went on one instance."""

    first: int  # the number of its first episode
    checksums: list[int]


def unscaled(codec: Codec) -> Codec:
    """Until the scales are known, a vast unit lets any finite number through to float32."""
    return dataclasses.replace(codec, origin=(0.0,), unit=(1e300,), rewards=RewardScale(unit=1e300))


class RandomPlay:
    """Plays the same seeds and actions each time, with global generators of its own.

    So two plays differ only if their environments do, and the user's generators are left alone.
    """

    def __init__(
        self, lanes: Lanes, first: int = MAIN, generator_seed: int = 0, other_actions: bool = False
    ) -> None:
        self.lanes, self._codec = lanes, lanes.local[0].codec
        self._first_category = self._codec.spec.vector_size - len(self._codec.spec.categories)
        self.steps: list[Step] = []
        self.episodes: list[Episode] = []
        self.checksums: list[int] = []  # of all that each advance showed
        self.generators = GlobalGenerators.seeded(generator_seed)
        self.drawn_from: set[str] = set()  # the global generators that `step` used
        self.used_in_reset: set[str] = set()
        self._rng = np.random.default_rng(first + other_actions)
        self._seeds = map(SeedStream.of(0, Purpose.SELECTION).at, itertools.count(first))
        lanes.restart()

    @classmethod
    def of(cls, env: Any, codec: Codec, first: int = MAIN, generator_seed: int = 0) -> Self:
        """Play in one environment, which is left open."""
        return cls(Pool(1, unscaled(codec), lambda: Borrowed(env)), first, generator_seed)

    def matches(self, other: RandomPlay) -> bool:
        """Whether both went alike, as far as the shorter one goes."""
        return all(a == b for a, b in zip(self.checksums, other.checksums, strict=False))

    def run(self, steps: int) -> Self:
        """Go on until this many steps have been taken in all. With 0, only begin."""
        return self._run(lambda: len(self.steps) < steps or not self.checksums)

    def _run(self, goes_on: Callable[[], bool]) -> Self:
        with self._own_generators():
            while goes_on():
                resetting = not self.lanes.buffer.running.any()
                if resetting:
                    self.drawn_from |= self._generators_used()
                self._advance()
                if resetting:
                    self.used_in_reset |= self._generators_used()
            self.drawn_from |= self._generators_used()
        return self

    def finish_an_episode(self, most: int) -> int:
        """Go on, for at most so many steps in all. Return the step of the first ending, or 0."""
        self._run(lambda: not self.episodes and len(self.steps) < most)
        return self.episodes[0].length if self.episodes else 0

    def _generators_used(self) -> set[str]:
        before, self.generators = self.generators, GlobalGenerators.now()
        return before.differing(self.generators)

    @contextlib.contextmanager
    def _own_generators(self) -> Iterator[None]:
        users = GlobalGenerators.now()
        self.generators.install()
        try:
            yield
        finally:
            users.install()

    def _advance(self) -> None:
        lanes, buffer, codec = self.lanes, self.lanes.buffer, self._codec
        stepping = [lane for lane in lanes.local if buffer.running[lane.index]]
        for index in np.flatnonzero(buffer.next_seed == NO_SEED):
            if not (lanes.independent and stepping):  # so that a reset is an advance of its own
                buffer.next_seed[index] = next(self._seeds)
        for lane in stepping:
            mask = buffer.time_step.mask[lane.index]
            buffer.action[lane.index] = codec.actions.sample(mask, self._rng)
        before = [codec.observations.numbers(lane.observation).astype(float) for lane in stepping]
        categories = buffer.time_step.vector[:, self._first_category :].copy()
        actions = buffer.action.copy()
        wall, processor = time.perf_counter(), time.thread_time()
        self.episodes += lanes.advance()
        times = time.perf_counter() - wall, time.thread_time() - processor
        vector, images, mask, *_ = buffer.time_step
        for lane, numbers in zip(stepping, before, strict=True):
            rest = sum(array[lane.index].sum(dtype=float) for array in (vector, mask, *images))
            over = buffer.terminated[lane.index] or buffer.truncated[lane.index]
            did = numbers, categories[lane.index], actions[lane.index]
            self.steps.append(Step(lane.index, *did, lane.reward, rest, bool(over), *times))
        exact = [[lane.reward for lane in stepping], *before]
        self.checksums.append(zlib.crc32(np.concatenate(exact).data, zlib.crc32(buffer.bytes.data)))
