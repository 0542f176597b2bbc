"""The choices that depend on scores, made on episodes that the final score never uses."""

from __future__ import annotations

import numpy as np

from upside.core.protocols import Policy
from upside.core.reports import margin
from upside.core.seeds import Purpose, SeedStream
from upside.run.judge import EPISODES, Judge

_GLANCE = 16  # episodes
_TRAINING_STEPS_PER_CHECKING_STEP = 4


class Selector:
    def __init__(self, judge: Judge, seed: int) -> None:
        self._judge, self._stream = judge, SeedStream.of(seed, Purpose.SELECTION)
        self.episodes_used = 0
        self.next_check = 0  # in training steps

    def _fresh(self, count: int) -> np.ndarray:
        self.episodes_used += count
        return self._stream.at(self.episodes_used - count + np.arange(count))

    def confirms(self, policy: Policy, sampling: bool, target: float, steps: int) -> bool:
        """Glance at the policy, and if it looks good enough, make sure on many episodes."""
        result = self._judge.play(policy, self._fresh(_GLANCE), sampling)
        self.next_check = steps + _TRAINING_STEPS_PER_CHECKING_STEP * int(result.lengths.sum())
        if result.mean < target:
            return False
        result = self._judge.play(policy, self._fresh(EPISODES), sampling)
        return result.mean - margin(result.returns, confidence=0.8) >= target

    def best(self, policies: dict[int, Policy], sampling: bool, affordable: int) -> int:
        """Race policies by successive halving, and return the winner's step. Ties go to later."""
        totals, count = dict.fromkeys(policies, 0.0), max(affordable // 12, 1)
        while len(totals) > 1:
            seeds = self._fresh(count)
            for step in totals:
                totals[step] += self._judge.play(policies[step], seeds, sampling).returns.sum()
            ranked = sorted(totals, key=lambda step: (totals[step], step))
            totals, count = (
                {step: totals[step] for step in ranked[-(len(ranked) // 2) :]},
                2 * count,
            )
        return next(iter(totals))

    def sampling_is_better(self, policy: Policy, count: int) -> bool:
        seeds = self._fresh(count)
        return self._judge.play(policy, seeds, True).beats(self._judge.play(policy, seeds, False))
