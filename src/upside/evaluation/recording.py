"""Storing episodes of an agent or a rule as a Minari dataset."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from upside.core.observations import read
from upside.core.options import PlayOptions
from upside.core.reports import Episode, Evaluation
from upside.core.seeds import Purpose, SeedStream
from upside.core.spaces import assemble, leaves
from upside.datasets.dataset import Logged
from upside.datasets.minari_files import write_minari
from upside.evaluation.playing import Player, moments
from upside.task.task import Task


def _stacked(space: gym.Space[Any], members: list[Any]) -> Any:
    arrays = (
        np.array([read(member, path, leaf.shape, np) for member in members], leaf.dtype)
        for path, leaf in leaves(space, "")
    )
    return assemble(space, arrays.__next__)


def _stacked_infos(infos: list[dict[str, Any]]) -> dict[str, Any]:
    """Keep what is numeric and of one shape, with NaN in the steps that lacked it."""
    stacked: dict[str, Any] = {}
    for key in dict.fromkeys(key for info in infos for key in info):
        values = [info.get(key) for info in infos]
        given = [value for value in values if value is not None]
        if given and all(isinstance(value, dict) for value in given):
            stacked[str(key)] = _stacked_infos([value or {} for value in values])
            continue
        try:
            if given and isinstance(given[0], tuple):  # a mask with an array for each component
                values = [value and np.concatenate(value, axis=None) for value in values]
            present = np.array([value for value in values if value is not None])
        except ValueError:
            continue
        if given and present.dtype.kind in "fiub":
            stacked[str(key)] = present
            if len(given) < len(values):
                stacked[str(key)] = np.full((len(values), *present.shape[1:]), np.nan)
                stacked[str(key)][[value is not None for value in values]] = present
    return stacked


def record(task: Task, player: Player, name: str, out: Path, options: PlayOptions) -> Evaluation:
    """Play episodes that evaluation never uses, write them to `out`, and return their scores."""
    spaces = task.codec.observation_space, task.codec.action_space
    played: list[Episode] = []

    def logged() -> Iterator[tuple[int, Logged]]:
        rows = []
        seeds = SeedStream.of(options.seed, Purpose.TRAINING).at(np.arange(options.episodes))
        for lane, info, action, finished in moments(task, player, seeds):
            rows.append(copy.deepcopy((lane.observation, action, lane.reward, info)))
            if finished:
                observations, actions, rewards, infos = map(list, zip(*rows, strict=True))
                seen, done = _stacked(spaces[0], observations), _stacked(spaces[1], actions[1:])
                episode = Logged(
                    seen, done, np.array(rewards[1:]), lane.terminated, _stacked_infos(infos), str
                )
                yield int(seeds[len(played)]), episode
                played.append(finished)
                rows = []

    write_minari(out, spaces, logged(), name)
    return Evaluation.of(played)
