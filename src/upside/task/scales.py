"""Finding offsets and units that float32 could not hold, from a little random play."""

from __future__ import annotations

import dataclasses

import numpy as np

from upside.core.codec import Codec, RewardScale
from upside.envs.random_play import RandomPlay

_SMALLEST_UNIT = 1e-15
_LARGEST_OFFSET = 1e12  # in units, so that float32 can square it if it has to be put back


def calibrated(codec: Codec, play: RandomPlay) -> Codec:
    """Return the codec with its scales and the mask's source filled in."""
    source = next((lane.mask_source for lane in play.lanes.local if lane.mask_source), None)
    origin, unit = number_scales(np.array([step.numbers for step in play.steps]))
    rewards, lengths = np.array([s.reward for s in play.steps]), {e.length for e in play.episodes}
    scale = RewardScale() if codec.delay_rewards else reward_scale(rewards, len(lengths) < 2)
    return dataclasses.replace(codec, mask_source=source, origin=origin, unit=unit, rewards=scale)


def number_scales(samples: np.ndarray) -> tuple[tuple[float, ...], tuple[float, ...]]:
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


def reward_scale(rewards: np.ndarray, equally_long: bool) -> RewardScale:
    """Take off a mean that dwarfs the variation, unless it is the price or the prize of a step."""
    mean = float(rewards.mean())
    offset = mean if equally_long and 0 < 3 * np.ptp(rewards) < abs(mean) else 0.0
    size = float(abs(rewards - offset).max())
    unit = size if size > 1e6 else _small_unit(rewards - offset) if 0 < size < 1e-6 else 1.0
    return RewardScale(offset, max(unit, abs(offset) / _LARGEST_OFFSET))
