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
from upside.evaluation.evaluator import EPISODES, Evaluator, evaluation_seeds
from upside.evaluation.playing import play_rule
from upside.evaluation.selection import Selector, fell_from_peak
from upside.evaluation.verdict import pass_verdict
from upside.task.task import Task
from upside.training.checkpoint import TrainerState
from upside.training.history import recent

_SCORING_SECONDS = 15.0
_FIRST_LOOK = 16  # episodes of a yardstick, which settle the matter if it is far behind


@dataclass
class Scorer:
    task: Task
    evaluator: Evaluator
    selector: Selector
    algorithm: Algorithm[Any]
    options: Options
    trainer_state: TrainerState

    def conclude(
        self, last: Policy, steps: int, seconds: float
    ) -> Generator[Note, None, tuple[Policy, int, bool, Verdict]]:
        """Return the best policy, its step, whether it samples, and its verdict."""
        task, options, trainer_state = self.task, self.options, self.trainer_state
        yield Note("Scoring on fresh episodes…")
        allowance = max(_SCORING_SECONDS, seconds / 8)  # for each policy that is scored
        sampling = self.algorithm.deterministic is False
        rivals = [
            *trainer_state.candidates,
            trainer_state.peak if fell_from_peak(trainer_state) else None,
        ]
        contenders = {
            s: trainer_state.policies[str(s)]
            for s in rivals
            if s is not None and not trainer_state.reached
        }
        contenders[steps] = last
        length = recent(trainer_state.rows, "length") or task.codec.spec.limit
        best = self.selector.best(contenders, sampling, length, task.cost.wall)
        if best != steps:
            yield Note(f"The policy of step {best:,} scored above the last one, and is kept.")
        result, sampling = self._score(
            contenders[best], sampling, math.inf if options.eval_episodes else allowance
        )
        yardsticks = {
            "random": self._yardstick(RandomPolicy(task.codec.spec), True, result, allowance),
            "untrained": self._yardstick(
                trainer_state.policies["untrained"], sampling, result, allowance
            ),
        }
        if options.baseline:
            try:
                yardsticks["baseline"] = play_rule(
                    task, options.baseline, evaluation_seeds(len(result.returns))
                )
            except UpsideError as error:  # no reason to lose the agent
                yield Note(f"The baseline has no score: {error}")
        verdict = pass_verdict(result, yardsticks, trainer_state.rows, self.algorithm, task.codec)
        return contenders[best], best, sampling, verdict

    def _score(self, policy: Policy, sampling: bool, allowance: float) -> tuple[Evaluation, bool]:
        seeds = evaluation_seeds(self.options.eval_episodes or EPISODES)
        result = self.evaluator.play_within(allowance, policy, seeds, sampling)
        # Where the observation hides something, always taking the likeliest action can get stuck.
        in_training = recent(self.trainer_state.rows, "return")
        suspect = in_training is not None and result.interval[1] < in_training
        undecided = self.algorithm.deterministic is None
        if undecided and suspect and self.selector.sampling_is_better(policy, len(result.returns)):
            return self.evaluator.play_within(allowance, policy, seeds, True), True
        return result, sampling

    def _yardstick(
        self, policy: Policy, sampling: bool, agent: Evaluation, allowance: float
    ) -> Evaluation:
        seeds = evaluation_seeds(len(agent.returns))
        first = self.evaluator.play_within(allowance, policy, seeds[:_FIRST_LOOK], sampling)
        if len(first.returns) in range(min(len(seeds), _FIRST_LOOK)) or len(seeds) <= _FIRST_LOOK:
            return first
        if agent.beats(first, confidence=0.9999):
            return first
        return first + self.evaluator.play_within(allowance, policy, seeds[_FIRST_LOOK:], sampling)
