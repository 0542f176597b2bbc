"""Scoring policies on whole episodes."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from upside.collect.compiled import CompiledCollector
from upside.collect.host import HostCollector
from upside.core.codec import DEFAULT_LIMIT
from upside.core.protocols import Env, Policy
from upside.core.reports import Evaluation
from upside.core.seeds import Purpose, SeedStream
from upside.maths.precision import jit
from upside.task.task import Task

EPISODES, FEWEST_EPISODES = 100, 5
_BLOCK, _LARGE_BLOCK = 32, 1024  # episodes
_COMPILED_LANES = 128


def evaluation_seeds(count: int, seed: int = 0) -> np.ndarray:
    return SeedStream.of(seed, Purpose.EVALUATION).at(np.arange(count))


class Evaluator:
    """Plays on lanes of its own, opened when first needed, or on those of `collector`."""

    def __init__(
        self,
        task: Task,
        lanes: int,
        collector: HostCollector | None = None,
        stand_in: Env | None = None,
    ) -> None:
        """With a `stand_in`, it plays that compiled copy in place of the environment."""
        self._task, self._lanes, self.collector = task, lanes, collector
        compiled = None if task.codec.perception.spans_steps else stand_in or task.compiled
        self._compiled = compiled and CompiledCollector(compiled, task.codec)
        self._play_block = jit(self._scores)

    @property
    def is_compiled(self) -> bool:
        """Whether an episode costs next to nothing."""
        return self._compiled is not None

    def play(self, policy: Policy, seeds: np.ndarray, sampling: bool) -> Evaluation:
        if self._compiled:
            return self._play_compiled(self._compiled, policy, seeds, sampling)
        if self.collector is None:
            self.collector = HostCollector(self._task.lanes(self._lanes), self._task.codec)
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

    def _play_compiled(
        self, collector: CompiledCollector, policy: Policy, seeds: np.ndarray, sampling: bool
    ) -> Evaluation:
        """Play in blocks of one size, so that any number of episodes shares a compilation."""
        size = _LARGE_BLOCK if len(seeds) >= _LARGE_BLOCK else _BLOCK
        blocks = []
        for block in np.resize(seeds, (-(-len(seeds) // size), size)):
            results, stats = self._play_block(policy, block, sampling)
            if np.asarray(stats.fault)[0]:
                raise collector.error(stats.fault)
            blocks.append(np.array(results[:2], float)[:, 0])
        returns, lengths = np.concatenate(blocks, axis=1)[:, : len(seeds)]
        return Evaluation(returns, lengths.astype(int), cut=int((lengths == DEFAULT_LIMIT).sum()))

    def _scores(self, policy: Policy, seeds: jax.Array, sampling: jax.Array) -> Any:
        assert self._compiled
        alone = jax.tree.map(lambda array: array[None], policy)
        return self._compiled.scores(alone, 1, seeds, _COMPILED_LANES, sampling)
