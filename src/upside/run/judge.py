"""Scoring policies on whole episodes of the real environment."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from upside.collect.compiled import CompiledCollector
from upside.collect.host import HostCollector
from upside.core.codec import DEFAULT_LIMIT
from upside.core.protocols import Policy
from upside.core.reports import Evaluation
from upside.core.seeds import Purpose, SeedStream
from upside.envs.task import Task

EPISODES, FEWEST_EPISODES = 100, 5
_COMPILED_LANES = 128


def evaluation_seeds(count: int, seed: int = 0) -> np.ndarray:
    return SeedStream.of(seed, Purpose.EVALUATION).at(np.arange(count))


class Judge:
    """Plays on lanes of its own, opened when first needed, or on those of `collector`."""

    def __init__(self, task: Task, lanes: int, collector: HostCollector | None = None) -> None:
        self._task, self._lanes, self.collector = task, lanes, collector

    def play(self, policy: Policy, seeds: np.ndarray, sampling: bool) -> Evaluation:
        task = self._task
        if task.compiled is not None and not task.codec.perception.spans_steps:
            compiled = CompiledCollector(task.compiled, task.codec)
            results, haul = self._compiled_play(policy, seeds, sampling)
            if np.asarray(haul.fault)[0]:
                raise compiled.error(haul.fault)
            lengths = np.asarray(results.lengths)[0]
            cut = int((lengths == DEFAULT_LIMIT).sum())
            return Evaluation(np.asarray(results.returns, float)[0], lengths, cut=cut)
        if self.collector is None:
            self.collector = HostCollector(task.lanes(self._lanes), task.codec)
        return Evaluation.of(self.collector.evaluate(policy, seeds, sampling))

    def play_within(
        self, seconds: float, policy: Policy, seeds: np.ndarray, sampling: bool
    ) -> Evaluation:
        """Play as many of the episodes as fit in about this time, and at least a few."""
        task = self._task
        if (
            task.cost.wall * task.codec.spec.limit * len(seeds) > seconds
            and len(seeds) > FEWEST_EPISODES
        ):
            first = self.play(policy, seeds[:FEWEST_EPISODES], sampling)
            affordable = int(seconds / (task.cost.wall * first.lengths.mean()))
            if affordable < 2 * FEWEST_EPISODES:
                return first
            return first + self.play(policy, seeds[FEWEST_EPISODES:affordable], sampling)
        return self.play(policy, seeds, sampling)

    @functools.cached_property
    def _compiled_play(self) -> Callable[..., Any]:
        assert self._task.compiled is not None
        collector = CompiledCollector(self._task.compiled, self._task.codec)

        def play(policy: Policy, seeds: jax.Array, sampling: jax.Array) -> Any:
            alone = jax.tree.map(lambda array: array[None], policy)
            return collector.scores(alone, 1, seeds, _COMPILED_LANES, sampling)

        return jax.jit(play)
