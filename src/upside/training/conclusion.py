"""The end of a run: choosing the policy to keep, and passing the verdict on it."""

from __future__ import annotations

from collections.abc import Generator
from typing import NamedTuple

from upside.core.codec import ENDLESS
from upside.core.errors import UpsideError
from upside.core.protocols import Policy
from upside.core.reports import Note, Verdict
from upside.evaluation.evaluator import EPISODES, Evaluator, evaluation_seeds
from upside.evaluation.playing import play_rule
from upside.evaluation.scoring import Quota, final_scores
from upside.evaluation.selection import Selector
from upside.evaluation.verdict import pass_verdict
from upside.training.configuration import Configuration
from upside.training.state import TrainerState

_SHARE_FOR_CANDIDATES = 0.75  # of the selection's steps, where sampling is to be tried as well


class Kept(NamedTuple):
    policy: Policy
    steps: int
    sampling: bool


def select(
    evaluator: Evaluator, configuration: Configuration, state: TrainerState, last: Kept
) -> Kept:
    """Choose among the last policy and its rivals, and whether the winner samples its actions."""
    length = state.recent("length") or configuration.codec.cut_at
    selector = Selector(evaluator, configuration.options.seed, state.budget, length)
    in_training = state.recent("return")
    undecided = configuration.algorithm.deterministic is None and not state.reached
    candidates = {last.steps: last.policy} | state.rivals()
    with evaluator.task.accounts.spending("selection"):
        best = selector.best(candidates, last.sampling, _SHARE_FOR_CANDIDATES if undecided else 1)
        if undecided and in_training is not None:
            return Kept(
                candidates[best], best, selector.sampling_is_better(candidates[best], in_training)
            )
    return Kept(candidates[best], best, last.sampling)


def judge(
    evaluator: Evaluator, configuration: Configuration, state: TrainerState, kept: Kept
) -> Generator[Note, None, Verdict]:
    task, options = evaluator.task, configuration.options
    any_ended = task.codec.limited or state.recent("length") is not None or not state.rows
    if not any_ended:
        yield Note(
            f"No episode has ended, so each is followed for up to {ENDLESS:,} steps. "
            "max_episode_steps sets a limit."
        )
    cheap = evaluator.is_compiled or (configuration.compiled and task.codec.limited)
    quota = Quota.of(
        options.eval_episodes or (EPISODES if cheap else None), state.budget, any_ended
    )
    with task.accounts.spending("scoring"):
        result, yardsticks = final_scores(
            evaluator, kept.policy, state.policies["untrained"], kept.sampling, quota
        )
        if options.baseline:
            try:
                seeds = evaluation_seeds(len(result.returns))
                yardsticks["baseline"] = play_rule(task, options.baseline, seeds)
            except UpsideError as error:  # no reason to lose the agent
                yield Note(f"The baseline has no score: {error}")
    return pass_verdict(result, yardsticks, state.rows, configuration.algorithm, task)
