"""The choices that depend on scores, made on episodes that the final score never uses."""

from __future__ import annotations

import math

import numpy as np

from upside.core.protocols import Policy
from upside.core.reports import margin
from upside.core.seeds import Purpose, SeedStream
from upside.run.judge import EPISODES, Judge

_GLANCE = 16  # episodes
_TRAINING_STEPS_PER_CHECKING_STEP = 4
_FIRST_HEAT = 8  # episodes, at most
_CHEAP_STEP, _CHEAP_RACE = 1e-3, 320_000  # seconds, and the steps that a race may then take


class Selector:
    def __init__(self, judge: Judge, seed: int) -> None:
        self._judge, self._stream = judge, SeedStream.of(seed, Purpose.SELECTION)
        self._episodes_used = 0
        self.next_check = 0  # in training steps
        self.candidates: dict[int, Policy] = {}  # by step

    def _fresh(self, count: int) -> np.ndarray:
        self._episodes_used += count
        return self._stream.at(self._episodes_used - count + np.arange(count))

    def confirms(self, policy: Policy, sampling: bool, target: float, steps: int) -> bool:
        """Glance at the policy, and if it looks good enough, make sure on many episodes."""
        result = self._judge.play(policy, self._fresh(_GLANCE), sampling)
        self.next_check = steps + _TRAINING_STEPS_PER_CHECKING_STEP * int(result.lengths.sum())
        if result.mean < target:
            return False
        result = self._judge.play(policy, self._fresh(EPISODES), sampling)
        return result.mean - margin(result.returns, confidence=0.8) >= target

    def nominate(self, policy: Policy, steps: int, budget: int, wanted: int) -> None:
        """Keep evenly spaced policies from the last two thirds of the run."""
        if len(self.candidates) < min(1.5 * steps / budget - 0.5, 1) * wanted:
            self.candidates[steps] = policy

    def best(self, sampling: bool, episode_length: float, step_seconds: float) -> int:
        """Race the candidates by successive halving, and return the winner's step.

        The later wins a tie, and the last wins outright if no race can be afforded.
        """
        totals, last = dict.fromkeys(self.candidates, 0.0), max(self.candidates)
        steps = max(
            last / _TRAINING_STEPS_PER_CHECKING_STEP, _CHEAP_RACE * (step_seconds < _CHEAP_STEP)
        )
        heats = max(math.floor(math.log2(len(totals))), 1)
        count = min(int(steps / (heats * len(totals) * episode_length)), _FIRST_HEAT)
        while len(totals) > 1 and count:
            seeds = self._fresh(count)
            for step in totals:
                totals[step] += self._judge.play(
                    self.candidates[step], seeds, sampling
                ).returns.sum()
            ranked = sorted(totals, key=lambda step: (totals[step], step))
            totals, count = (
                {step: totals[step] for step in ranked[-(len(ranked) // 2) :]},
                2 * count,
            )
        return max(totals)

    def sampling_is_better(self, policy: Policy, count: int) -> bool:
        seeds = self._fresh(count)
        return self._judge.play(policy, seeds, True).beats(self._judge.play(policy, seeds, False))
