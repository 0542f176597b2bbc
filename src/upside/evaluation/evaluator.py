"""Scoring policies on whole episodes, as one instance in the user's own loop would."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from upside.collect.compiled import CompiledCollector
from upside.collect.host import HostCollector
from upside.core.errors import EnvironmentFault
from upside.core.protocols import Env, Policy
from upside.core.reports import Evaluation
from upside.core.seeds import Purpose, SeedStream
from upside.envs.pool import Lanes
from upside.maths.precision import jit
from upside.task.probe import UNSEEN
from upside.task.task import Task

EPISODES = 100
LANES = 32  # where no training has opened any
_BLOCK, _LARGE_BLOCK = 32, 1024  # episodes
_COMPILED_LANES = 128


def evaluation_seeds(count: int, seed: int = 0) -> np.ndarray:
    return SeedStream.of(seed, Purpose.EVALUATION).at(np.arange(count))


class Evaluator:
    """Plays on lanes side by side where a seed fixes an episode, and else on one new instance."""

    def __init__(
        self, task: Task, open_lanes: Callable[[], Lanes], stand_in: Env | None = None
    ) -> None:
        """With a `stand_in`, it plays that compiled copy in place of the environment."""
        self.task, self._open_lanes = task, open_lanes
        self.collector: HostCollector | None = None  # it may be handed that of training
        self.keeps_lanes = task.vector is not None  # whether no new instance can be had
        compiled = None if task.codec.perception.spans_steps else stand_in or task.compiled
        self._compiled = compiled and CompiledCollector(compiled, task.codec)
        self._play_block = jit(self._scores)

    @property
    def is_compiled(self) -> bool:
        """Whether an episode costs next to nothing."""
        return self._compiled is not None

    def play(
        self,
        policy: Policy,
        seeds: np.ndarray,
        sampling: bool,
        *,
        after: Evaluation | None = None,
        limit: int | None = None,
    ) -> Evaluation:
        """Play an episode for each seed, for at most `limit` actions if that is given.

        `after` is this policy's latest evaluation, to be continued with the seeds beyond it.
        """
        seeds = seeds[len(after.returns) :] if after else seeds
        if after and not len(seeds):
            return after
        if self._compiled:
            result = self._play_compiled(self._compiled, policy, seeds, sampling)
        else:
            collector = self._collector(going_on=after is not None)
            result = Evaluation.of(collector.evaluate(policy, seeds, sampling, limit))
            result = dataclasses.replace(result, last_actions=np.array(collector.last_actions[1:]))
        return after + result if after else result

    def audit(self) -> bool:
        """Whether the scores so far stand. If not, later ones are played in order."""
        task = self.task
        if self.collector is None or not task.needs_audit:
            return True
        with task.accounts.spending("probing"):
            if local := self.collector.lanes.local:
                task.audit(local[0].env)  # type: ignore[attr-defined]
            if task.needs_audit and not self._repeats_alone(self.collector):
                task.note_memory(UNSEEN)
        return task.needs_audit

    def _repeats_alone(self, collector: HostCollector) -> bool:
        """Replay a scored episode on a used copy and a new one. The probe may see no ending."""
        with contextlib.suppress(EnvironmentFault):  # an action that was legal may no longer be
            if collector.repeats_on(collector.lanes):
                with contextlib.closing(self.task.single()) as lanes:
                    return collector.repeats_on(lanes)
        return False

    def _collector(self, going_on: bool) -> HostCollector:
        task = self.task
        if task.traits.in_order and not (self.keeps_lanes or going_on):
            self.collector = HostCollector(task.single(), task.codec)
        elif self.collector is None:
            self.collector = HostCollector(self._open_lanes(), task.codec)
        return self.collector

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
            self.task.accounts.add(int(stats.steps))
        returns, lengths = np.concatenate(blocks, axis=1)[:, : len(seeds)]
        cut = 0 if collector.codec.limited else int((lengths == collector.codec.cut_at).sum())
        return Evaluation(returns, lengths.astype(int), cut=cut)

    def _scores(self, policy: Policy, seeds: jax.Array, sampling: jax.Array) -> Any:
        assert self._compiled
        alone = jax.tree.map(lambda array: array[None], policy)
        return self._compiled.scores(alone, 1, seeds, _COMPILED_LANES, sampling)
