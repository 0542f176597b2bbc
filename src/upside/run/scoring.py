"""The end of a run: choosing the policy to keep, and scoring it beside its yardsticks."""

from __future__ import annotations

import math
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from upside.collect.acting import RandomPolicy
from upside.core.errors import UpsideError
from upside.core.options import Options
from upside.core.protocols import Algorithm, Policy
from upside.core.reports import Evaluation, Note, Verdict
from upside.envs.task import Task
from upside.run.checkpoint import Standing
from upside.run.history import recent
from upside.run.judge import EPISODES, Judge, evaluation_seeds
from upside.run.playing import play_rule
from upside.run.selection import Selector, fell_from_peak
from upside.run.verdict import pass_verdict

_SCORING_SECONDS = 15.0
_FIRST_LOOK = 16  # episodes of a yardstick, which settle the matter if it is far behind


@dataclass
class Scorer:
    task: Task
    judge: Judge
    selector: Selector
    algorithm: Algorithm[Any]
    options: Options
    standing: Standing

    def conclude(
        self, last: Policy, steps: int, seconds: float
    ) -> Generator[Note, None, tuple[Policy, int, bool, Verdict]]:
        """Return the best policy, its step, whether it samples, and its verdict."""
        task, options, standing = self.task, self.options, self.standing
        yield Note("Scoring on fresh episodes…")
        allowance = max(_SCORING_SECONDS, seconds / 8)  # for each policy that is scored
        sampling = self.algorithm.deterministic is False
        rivals = [*standing.candidates, standing.peak if fell_from_peak(standing) else None]
        contenders = {
            s: standing.policies[str(s)] for s in rivals if s is not None and not standing.reached
        }
        contenders[steps] = last
        length = recent(standing.rows, "length") or task.codec.spec.limit
        best = self.selector.best(contenders, sampling, length, task.cost.wall)
        if best != steps:
            yield Note(f"The policy of step {best:,} scored above the last one, and is kept.")
        result, sampling = self._score(
            contenders[best], sampling, math.inf if options.eval_episodes else allowance
        )
        yardsticks = {
            "random": self._yardstick(RandomPolicy(task.codec.spec), True, result, allowance),
            "untrained": self._yardstick(
                standing.policies["untrained"], sampling, result, allowance
            ),
        }
        if options.baseline:
            try:
                yardsticks["baseline"] = play_rule(
                    task, options.baseline, evaluation_seeds(len(result.returns))
                )
            except UpsideError as error:  # no reason to lose the agent
                yield Note(f"The baseline has no score: {error}")
        verdict = pass_verdict(result, yardsticks, standing.rows, self.algorithm, task.codec)
        return contenders[best], best, sampling, verdict

    def _score(self, policy: Policy, sampling: bool, allowance: float) -> tuple[Evaluation, bool]:
        seeds = evaluation_seeds(self.options.eval_episodes or EPISODES)
        result = self.judge.play_within(allowance, policy, seeds, sampling)
        # Where the observation hides something, always taking the likeliest action can get stuck.
        in_training = recent(self.standing.rows, "return")
        suspect = in_training is not None and result.interval[1] < in_training
        undecided = self.algorithm.deterministic is None
        if undecided and suspect and self.selector.sampling_is_better(policy, len(result.returns)):
            return self.judge.play_within(allowance, policy, seeds, True), True
        return result, sampling

    def _yardstick(
        self, policy: Policy, sampling: bool, agent: Evaluation, allowance: float
    ) -> Evaluation:
        seeds = evaluation_seeds(len(agent.returns))
        first = self.judge.play_within(allowance, policy, seeds[:_FIRST_LOOK], sampling)
        if len(first.returns) in range(min(len(seeds), _FIRST_LOOK)) or len(seeds) <= _FIRST_LOOK:
            return first
        if agent.beats(first, confidence=0.9999):
            return first
        return first + self.judge.play_within(allowance, policy, seeds[_FIRST_LOOK:], sampling)
