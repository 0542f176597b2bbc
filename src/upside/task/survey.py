"""A little more random play, for the facts from which settings are chosen."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence

import numpy as np

from upside.core.facts import Facts
from upside.core.spec import Spec
from upside.envs.random_play import RandomPlay, Step, unscaled
from upside.envs.vector import VectorLanes
from upside.task.regression import (
    History,
    rewards_are_sparse,
    shared_noise,
    shows_a_clock,
    what_the_past_predicts,
)
from upside.task.task import Task

_SHARE, _FEWEST_STEPS, _MOST_STEPS = 0.025, 100, 500  # of the budget, for each of two plays
_FIRST_EPISODE = 2**21  # beyond those of the probe
_USUAL_HORIZON = 1_000
_NOISY = 0.1  # the share of a number's changes
_MOST_COLUMNS, _MOST_VALUES = 512, 32  # of a play, and of one category


class Survey:
    """Two plays on the same seeds with other actions. A small budget makes do with the probe's."""

    def __init__(self, task: Task, budget: int) -> None:
        self._task = task
        steps = min(int(budget * _SHARE), _MOST_STEPS)
        self._plays = [task.first_play]
        if steps >= _FEWEST_STEPS:
            with task.accounts.spending("probing"):
                self._plays = [self._play(steps, other) for other in (False, True)]
        histories = [_history(play.steps, task.codec.spec) for play in self._plays]
        self._all = History(*map(np.concatenate, zip(*histories, strict=True)))
        self._sparse = rewards_are_sparse(self._all)
        paired = len(histories) == 2 and task.vector is None
        # What is hidden from the present is no noise, though both plays meet it.
        self._noisy = paired and shared_noise(*histories) > _NOISY and not self.past_predicts

    def _play(self, steps: int, other_actions: bool) -> RandomPlay:
        task, codec = self._task, unscaled(self._task.probed_codec)
        if task.vector is not None:
            lanes = task.accounts.watch(VectorLanes(task.vector, codec))
            return RandomPlay(lanes, _FIRST_EPISODE, 0, other_actions).run(steps)
        with contextlib.closing(task.single(codec)) as single:
            return RandomPlay(single, _FIRST_EPISODE, 0, other_actions).run(steps)

    def facts(self, budget: int) -> Facts:
        codec, plays = self._task.codec, {self._task.first_play, *self._plays}
        repeat = codec.perception.action_repeat
        lengths = {-(-each.length // repeat) for play in plays for each in play.episodes}
        horizon = codec.spec.limit if codec.limited else max([_USUAL_HORIZON, *lengths])
        if len(lengths) == 1 and sum(len(play.episodes) for play in plays) > 1:
            horizon = min(lengths)
        ends_early = min(lengths, default=horizon) < horizon
        # A steady prize for going on is no rare reward, if random play soon loses it.
        survival = ends_early and bool(np.median(self._all.rewards) > 0)
        return Facts(
            codec.spec,
            budget,
            horizon,
            ends_early=ends_early,
            survival=survival,
            sparse=self._sparse and not survival,
            late=codec.delay_rewards,
            noisy=self._noisy,
            clocked=shows_a_clock(self._all),
        )

    @functools.cached_property
    def past_predicts(self) -> str | None:
        """Pixels are left out of the regression, which would take what they show for hidden."""
        return None if self._task.codec.spec.images else what_the_past_predicts(self._all)


def _history(steps: Sequence[Step], spec: Spec) -> History:
    """Put each lane's steps together. Its last one counts as an ending."""
    steps = sorted(steps, key=lambda step: step.lane)
    lanes, numbers, categories, actions, rewards, _, over, *_ = map(
        np.array, zip(*steps, strict=True)
    )
    discrete, continuous = np.split(actions, [len(spec.discrete_sizes)], axis=1)
    seen = np.hstack([numbers, _one_hot(categories)])
    every = -(-seen.shape[1] // _MOST_COLUMNS) or 1
    last = np.append(lanes[1:] != lanes[:-1], True)
    return History(
        seen[:, ::every], np.hstack([_one_hot(discrete), continuous]), rewards, over | last
    )


def _one_hot(indices: np.ndarray) -> np.ndarray:
    """Values beyond the first few share columns."""
    values = indices[:, : _MOST_COLUMNS // _MOST_VALUES, None] % _MOST_VALUES
    return (values == np.arange(_MOST_VALUES)).reshape(len(indices), -1).astype(float)
