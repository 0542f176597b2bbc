"""A little random play before training: what a step costs, and the scale of what comes back."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from upside.core.codec import Codec, RewardScale
from upside.core.reports import Episode
from upside.core.seeds import Purpose, SeedStream
from upside.envs.pool import Lanes, Pool
from upside.envs.step_buffer import NO_SEED

_STEPS, _MOST_STEPS = 200, 2_000
_FEWEST_TIMED, _TIMING_SECONDS = 5, 0.3
_SMALLEST_UNIT = 1e-15


class Cost(NamedTuple):
    """What random play takes."""

    wall: float  # seconds a step
    processor: float  # of those, the seconds that this process was busy
    length: float  # steps an episode, as far as the probe saw


def random_play(lanes: Lanes, codec: Codec) -> Iterator[list[Episode]]:
    """Advance the lanes without end, always from the same seeds, yielding what finishes."""
    buffer, rng = lanes.buffer, np.random.default_rng(0)
    seeds = map(SeedStream.of(0, Purpose.SELECTION).at, itertools.count())
    lanes.restart()
    while True:
        for lane in range(buffer.lanes):
            if buffer.next_seed[lane] == NO_SEED:
                buffer.next_seed[lane] = next(seeds)
            if buffer.running[lane]:
                buffer.action[lane] = codec.actions.sample(buffer.time_step.mask[lane], rng)
        yield lanes.advance()


def fingerprint(make: Callable[[], Any], codec: Codec, steps: int = 16) -> str:
    """Digest a new environment's first steps. Equal environments that obey seeds give the same."""
    digest = hashlib.sha256()
    with contextlib.closing(Pool(1, codec, make)) as pool:
        for _ in itertools.islice(random_play(pool, codec), steps):
            digest.update(pool.buffer.bytes.data)
    return digest.hexdigest()


class Probe:
    """Random play that can pause once a step's cost is known, and go on to find the scales."""

    def __init__(self, open_lanes: Callable[[Codec], Lanes], codec: Codec) -> None:
        # Until the scales are known, a vast unit lets any finite number through to float32.
        vast = RewardScale(unit=1e300)
        blind = dataclasses.replace(codec, origin=(0.0,), unit=(1e300,), rewards=vast)
        self._codec, self._lanes = codec, open_lanes(blind)
        self._play = random_play(self._lanes, blind)
        self._rewards: list[float] = []
        self._lengths: list[int] = []
        self._numbers: list[np.ndarray] = []
        self._timings: list[tuple[float, float]] = []

    def cost(self) -> Cost:
        """Time steps, for a moment at most."""
        deadline = time.perf_counter() + _TIMING_SECONDS
        while len(self._rewards) < _STEPS and (
            len(self._rewards) < _FEWEST_TIMED or time.perf_counter() < deadline
        ):
            self._step()
        wall, processor = np.median(self._timings, axis=0)
        return Cost(wall, processor, len(self._rewards) / max(len(self._lengths), 1))

    def calibrated(self) -> Codec:
        """Return the codec with its scales and the mask's source filled in."""
        rewards, lengths, codec = self._rewards, self._lengths, self._codec
        while len(rewards) < _STEPS:
            self._step()
        if _offset(rewards[:_STEPS]):  # it is taken off only if episodes are all as long
            while len(rewards) < _MOST_STEPS and len(lengths) < 2:
                self._step()
        source = next((lane.mask_source for lane in self._lanes.local if lane.mask_source), None)
        origin, unit = _number_scales(np.array(self._numbers))
        scale = RewardScale() if codec.delay_rewards else _reward_scale(np.array(rewards), lengths)
        return dataclasses.replace(
            codec, mask_source=source, origin=origin, unit=unit, rewards=scale
        )

    def close(self) -> None:
        self._lanes.close()

    def _step(self) -> None:
        lanes, numbers = self._lanes, self._codec.observations.numbers
        stepping = [lane for lane in lanes.local if lanes.buffer.running[lane.index]]
        self._numbers += [numbers(lane.observation).astype(float) for lane in stepping]
        wall, processor = time.perf_counter(), time.thread_time()
        self._lengths += [episode.length for episode in next(self._play)]
        self._timings += [(time.perf_counter() - wall, time.thread_time() - processor)] * bool(
            stepping
        )
        self._rewards += [lane.reward for lane in stepping]


def _number_scales(samples: np.ndarray) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return an origin and a unit for each number, or nothing if none is extreme."""
    centre, spread = np.median(samples, axis=0), np.ptp(samples, axis=0)
    origin = np.where(abs(centre) > 100 * np.where(spread > 0, spread, 1), centre, 0)
    unit = np.where(spread > 100, spread / 4, 1)
    for index in np.flatnonzero((spread > 0) & (spread < 1e-4)):
        unit[index] = _small_unit(samples[:, index] - origin[index])
    if (origin == 0).all() and (unit == 1).all():
        return (), ()
    return tuple(origin.tolist()), tuple(unit.tolist())


def _small_unit(values: np.ndarray) -> float:
    """Return the size of tiny values, or 1 if they look like the far tail of something larger."""
    sizes = abs(values[values != 0])
    return max(float(sizes.max()), _SMALLEST_UNIT) if sizes.min() > 1e-5 * sizes.max() else 1.0


def _offset(rewards: Any) -> float:
    """Return the mean reward if it dwarfs their variation, and otherwise zero."""
    mean = float(np.mean(rewards))
    return mean if 0 < 3 * np.ptp(rewards) < abs(mean) else 0.0


def _reward_scale(rewards: np.ndarray, lengths: list[int]) -> RewardScale:
    # Where episodes differ in length, an offset is the price or the prize of a step.
    offset = _offset(rewards) if len(lengths) > 1 and len(set(lengths)) == 1 else 0.0
    size = float(abs(rewards - offset).max())
    unit = size if size > 1e6 else _small_unit(rewards - offset) if 0 < size < 1e-6 else 1.0
    return RewardScale(offset, lengths[0] if offset else 0, unit)
