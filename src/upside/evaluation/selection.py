"""The choices that depend on scores, made on episodes that the final score never uses."""

from __future__ import annotations

import math

import numpy as np

from upside.core.protocols import Policy
from upside.core.reports import Evaluation, margin
from upside.core.seeds import Purpose, SeedStream
from upside.evaluation.evaluator import EPISODES, Evaluator

_GLANCE = 16  # episodes
_TRAINING_STEPS_PER_CHECKING_STEP = 4
_FIRST_ROUND = 96  # episodes of all the candidates together, at most
_SHARE, _COMPILED_STEPS = 0.1, 320_000  # of the budget; and the least where steps cost nothing
_SLACK = 3  # times the length in training, for which an episode is followed
_AFTER_TRAINING = 2**28  # the number of the first episode that is played then


def confirms(
    evaluator: Evaluator, policy: Policy, sampling: bool, target: float, seed: int, number: int
) -> tuple[bool, int]:
    """Glance at the policy, and if it seems to reach the target, make sure on many episodes.

    Return the answer, and the training steps to let pass before the next check.
    """
    count = _GLANCE + EPISODES
    seeds = SeedStream.of(seed, Purpose.SELECTION).at(number * count + np.arange(count))
    result = evaluator.play(policy, seeds[:_GLANCE], sampling)
    pause = _TRAINING_STEPS_PER_CHECKING_STEP * int(result.lengths.sum())
    if result.mean < target:
        return False, pause
    result = evaluator.play(policy, seeds[_GLANCE:], sampling)
    return result.mean - margin(result.returns, confidence=0.8) >= target, pause


class Selector:
    """Chooses the policy to keep, in no more steps than a tenth of the run's budget."""

    def __init__(self, evaluator: Evaluator, seed: int, budget: int, length: float) -> None:
        """`length` is that of recent training episodes."""
        self._evaluator, self._stream = evaluator, SeedStream.of(seed, Purpose.SELECTION)
        self._used, codec = _AFTER_TRAINING, evaluator.task.codec
        self._left = max(int(budget * _SHARE), _COMPILED_STEPS * evaluator.is_compiled)
        longest = -(-codec.cut_at // codec.perception.action_repeat)
        self._limit = min(math.ceil(length * (1 if evaluator.is_compiled else _SLACK)), longest)
        # The lanes of a vector environment all step, whether or not they have an episode to play.
        self._width = evaluator.task.fixed_lanes or 1

    def best(self, candidates: dict[int, Policy], sampling: bool, share: float) -> int:
        """Find the best policy by successive halving, with a share of the steps that are left.

        Return its step. The candidates come in order of promise, and only as many compete as can
        be afforded. The later wins a tie.
        """
        spared = self._left * (1 - share)
        room = max(self._affordable(1, spared) // max(self._width, 2), 1)
        totals = dict.fromkeys(list(candidates)[:room], 0.0)
        most = max(_FIRST_ROUND // len(totals), 8)
        while len(totals) > 1:
            rounds = int(math.log2(len(totals)))
            count = self._affordable(rounds * len(totals), spared)
            count = count or min(self._affordable(len(totals), spared), self._width)
            if not count:
                break
            seeds = self._fresh(min(count, most))
            for step in totals:
                totals[step] += self._play(candidates[step], seeds, sampling).returns.sum()
            ranked = sorted(totals, key=lambda step: (totals[step], step))
            totals, most = {step: totals[step] for step in ranked[-(len(ranked) // 2) :]}, 2 * most
        return max(totals, key=lambda step: (totals[step], step))

    def sampling_is_better(self, policy: Policy, in_training: float) -> bool:
        """Where the observation hides something, the likeliest action can get an agent stuck."""
        if (count := min(self._affordable(2), 2 * _GLANCE)) < 2:
            return False
        seeds = self._fresh(count)
        likeliest = self._play(policy, seeds, False)
        if likeliest.mean >= in_training:
            return False
        sampled = self._play(policy, seeds, True)
        unsettled = sampled.mean > likeliest.mean and not sampled.beats(likeliest)
        if unsettled and (more := min(self._affordable(2), EPISODES - count)):
            seeds = self._fresh(more)
            likeliest += self._play(policy, seeds, False)
            sampled += self._play(policy, seeds, True)
        return sampled.beats(likeliest)

    def _affordable(self, policies: int, spared: float = 0) -> int:
        """Return how many episodes each of some policies can play, however long they last."""
        count = int(max(self._left - spared, 0) // (policies * self._limit))
        return count - count % self._width

    def _fresh(self, count: int) -> np.ndarray:
        self._used += count
        return self._stream.at(self._used - count + np.arange(count))

    def _play(self, policy: Policy, seeds: np.ndarray, sampling: bool) -> Evaluation:
        result = self._evaluator.play(policy, seeds, sampling, limit=self._limit)
        waves = -(-len(seeds) // self._width)
        in_step = waves * self._width * int(result.lengths.max())
        self._left -= in_step if self._width > 1 else int(result.lengths.sum())
        return result
