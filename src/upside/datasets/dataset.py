"""Logged episodes, whatever file they came from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from upside.core.machine import require_memory
from upside.core.spaces import row_of

EPISODE_BYTES = 2_000  # what Python's objects take for an episode, beside its numbers


class LoggedEpisode(NamedTuple):
    """An episode of T steps. Observations, actions and infos are nested arrays with a row each."""

    observations: Any  # T + 1 rows: the first is from the reset
    actions: Any
    rewards: np.ndarray
    terminated: bool  # or else truncated
    infos: dict[str, Any]  # T + 1 rows; NaN where a step had no such number
    where: Callable[[int], str]  # names the place of a step in its file

    def state(self, row: int) -> tuple[Any, dict[str, Any]]:
        """Return the observation and the info after this many steps."""
        return row_of(self.observations, row), _present(row_of(self.infos, row))

    def step_result(self, step: int) -> tuple[Any, ...]:
        """Return what the environment's `step` did."""
        (observation, info), last = self.state(step + 1), step + 1 == len(self.rewards)
        terminated = last and self.terminated
        return observation, self.rewards[step], terminated, last and not terminated, info


def _present(info: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _present(value) if isinstance(value, dict) else value
        for key, value in info.items()
        if not _is_missing(value)
    }


def _is_missing(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind == "f" and bool(np.isnan(value).all())
    return isinstance(value, np.floating) and value != value


class Dataset(NamedTuple):
    name: str
    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    episodes: Sequence[LoggedEpisode]


def require_room(needed_bytes: float, name: str) -> None:
    """Refuse logs that cannot be loaded."""
    require_memory(needed_bytes, f"loading {name}", "Give fewer episodes.")


class Playback(gym.Env[Any, Any]):
    """Replays logged episodes whatever the actions, so that logs can be probed."""

    def __init__(self, dataset: Dataset) -> None:
        self.observation_space, self.action_space = dataset.observation_space, dataset.action_space
        self._episodes = dataset.episodes

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._episode, self._steps = self._episodes[(seed or 0) % len(self._episodes)], 0
        return self._episode.state(0)

    def step(self, action: Any) -> Any:
        self._steps += 1
        return self._episode.step_result(self._steps - 1)
