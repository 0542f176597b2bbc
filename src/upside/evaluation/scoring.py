"""The final score of a policy, beside random play and the untrained policy."""

from __future__ import annotations

from typing import NamedTuple

from upside.collect.acting import RandomPolicy
from upside.core.protocols import Policy
from upside.core.reports import Evaluation
from upside.evaluation.evaluator import EPISODES, Evaluator, evaluation_seeds

_FIRST_LOOK = 16  # episodes of a yardstick, which settle the matter if it is far behind
_SMALL_BUDGETS = 1_000, 10_000  # between these, a score may take as many steps as the training


class Quota(NamedTuple):
    """How many episodes each policy plays."""

    most: int
    fewest: int
    steps: int  # within which those beyond the fewest must fit

    @classmethod
    def of(cls, episodes: int | None, budget: int, any_ended: bool) -> Quota:
        """Unless `episodes` are asked for, long ones are played less often."""
        if episodes:
            return cls(episodes, episodes, 0)
        low, high = _SMALL_BUDGETS
        steps = max(budget // 4, min(max(budget or high, low), high))
        return cls(EPISODES, 5 if any_ended else 2, steps)


def final_scores(
    evaluator: Evaluator, policy: Policy, untrained: Policy, sampling: bool, quota: Quota
) -> tuple[Evaluation, dict[str, Evaluation]]:
    """Score a policy and its yardsticks on the same episodes."""
    task = evaluator.task
    random_policy = RandomPolicy(task.codec.spec)
    if task.traits.in_order:
        # State outside the instance may drift. In the middle, the agent gains nothing from that.
        random = _score(evaluator, random_policy, True, quota)
        agent = _score(evaluator, policy, sampling, quota)
        start = _score(evaluator, untrained, sampling, quota._replace(most=len(agent.returns)))
        return agent, {"random": _first(random, len(agent.returns)), "untrained": start}
    agent = _score(evaluator, policy, sampling, quota)
    if not evaluator.audit():
        return final_scores(evaluator, policy, untrained, sampling, quota)
    same = quota._replace(most=len(agent.returns))
    return agent, {
        "random": _score(evaluator, random_policy, True, same, agent),
        "untrained": _score(evaluator, untrained, sampling, same, agent),
    }


def _first(result: Evaluation, count: int) -> Evaluation:
    """Leave out the later days, on which the agent was not scored."""
    metrics = {name: values[:count] for name, values in result.by_episode.items()}
    lengths = result.lengths[:count]
    cut = min(result.cut, int((lengths == result.lengths.max()).sum()))
    return Evaluation(result.returns[:count], lengths, metrics, cut)


def _score(
    evaluator: Evaluator,
    policy: Policy,
    sampling: bool,
    quota: Quota,
    rival: Evaluation | None = None,
) -> Evaluation:
    """Play the quota's episodes, or only the first few if `rival` is far ahead."""
    seeds, result, codec = evaluation_seeds(quota.most), None, evaluator.task.codec
    all_fit = codec.limited and codec.spec.limit * quota.most <= quota.steps
    if quota.fewest < quota.most and not all_fit:
        result = evaluator.play(policy, seeds[: quota.fewest], sampling)
        if (affordable := int(quota.steps / result.lengths.mean())) < 2 * quota.fewest:
            return result
        seeds = seeds[:affordable]
    if rival and len(seeds) > _FIRST_LOOK:
        result = evaluator.play(policy, seeds[:_FIRST_LOOK], sampling, after=result)
        if rival.beats(result, confidence=0.9999):
            return result
    return evaluator.play(policy, seeds, sampling, after=result)
