"""Logged episodes, whatever file they came from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from upside.core.spaces import row_of


class Logged(NamedTuple):
    """An episode of T steps. Observations, actions and infos are nested arrays with a row each."""

    observations: Any  # T + 1 rows: the first is from the reset
    actions: Any
    rewards: np.ndarray
    terminated: bool  # or else it was cut short
    infos: dict[str, Any]  # T + 1 rows; NaN where a step had no such number
    where: Callable[[int], str]  # names the place of a step in its file

    def seen(self, row: int) -> tuple[Any, dict[str, Any]]:
        return row_of(self.observations, row), _present(row_of(self.infos, row))

    def outcome(self, step: int) -> tuple[Any, ...]:
        """Return what the environment's `step` did."""
        (observation, info), last = self.seen(step + 1), step + 1 == len(self.rewards)
        ended = last and self.terminated
        return observation, self.rewards[step], ended, last and not ended, info


def _present(info: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _present(value) if isinstance(value, dict) else value
        for key, value in info.items()
        if not (isinstance(value, np.floating) and value != value)
    }


class Dataset(NamedTuple):
    name: str
    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    episodes: Sequence[Logged]


class Playback(gym.Env[Any, Any]):
    """Shows logged episodes whatever is done, so that logs are probed as an environment is."""

    def __init__(self, dataset: Dataset) -> None:
        self.observation_space, self.action_space = dataset.observation_space, dataset.action_space
        self._episodes = dataset.episodes

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._episode, self._steps = self._episodes[(seed or 0) % len(self._episodes)], 0
        return self._episode.seen(0)

    def step(self, action: Any) -> Any:
        self._steps += 1
        return self._episode.outcome(self._steps - 1)
