"""The choices that depend on scores, made on episodes that the final score never uses."""

from __future__ import annotations

import math

import numpy as np

from upside.core.protocols import Policy
from upside.core.reports import margin
from upside.core.seeds import Purpose, SeedStream
from upside.evaluation.evaluator import EPISODES, Evaluator
from upside.training.checkpoint import TrainerState
from upside.training.history import recent

_GLANCE = 16  # episodes
_RARELY = 16  # rows of the metrics
_NEAR = 0.8  # share of the way from the first training return to the target
_TRAINING_STEPS_PER_CHECKING_STEP = 4
_FIRST_HEAT = 96  # episodes of all the candidates together, at most
_CHEAP_STEP, _CHEAP_RACE = 1e-3, 320_000  # seconds, and the steps that a race may then take
_AFTER_TRAINING = 2**28  # the number of the first episode that is played then


def nominate(
    trainer_state: TrainerState, policy: Policy, wanted: int, earliest: float = 0.0
) -> None:
    """Keep the latest row's policy if it is the peak, or one of `wanted` spaced late ones."""
    rows, steps = trainer_state.rows, int(trainer_state.rows[-1]["steps"])
    now, share, first = recent(rows, "return"), steps / trainer_state.budget, max(earliest, 1 / 3)
    peak = (
        -math.inf if trainer_state.peak is None else recent(rows, "return", trainer_state.peak) or 0
    )
    if now is not None and now >= peak and share >= earliest:
        trainer_state.peak = steps
    if len(trainer_state.candidates) < min((share - first) / (1 - first), 1) * wanted:
        trainer_state.candidates.append(steps)
    kept = {"untrained", *map(str, (trainer_state.peak, *trainer_state.candidates))}
    everyone = trainer_state.policies | {str(steps): policy}
    trainer_state.policies = {name: each for name, each in everyone.items() if name in kept}


def fell_from_peak(trainer_state: TrainerState) -> bool:
    """Whether the training return is now below its peak by more than it usually wavers."""
    curve = np.array([row["return"] for row in trainer_state.rows if "return" in row])
    if trainer_state.peak is None or len(curve) < 8:
        return False
    peak, now = (
        recent(trainer_state.rows, "return", step) or 0 for step in (trainer_state.peak, math.inf)
    )
    return bool(
        peak - now > 0.03 * np.ptp(curve) + 2 * np.median(abs(np.diff(curve[len(curve) // 2 :])))
    )


class Selector:
    def __init__(self, evaluator: Evaluator, seed: int) -> None:
        self._evaluator, self._stream = evaluator, SeedStream.of(seed, Purpose.SELECTION)
        self._used = _AFTER_TRAINING

    def _fresh(self, count: int) -> np.ndarray:
        self._used += count
        return self._stream.at(self._used - count + np.arange(count))

    def check_is_due(self, trainer_state: TrainerState, steps: int, target: float) -> bool:
        """Whether to test `until`. While the training return is far off, that is done rarely."""
        if self._evaluator.is_compiled or steps >= trainer_state.budget:
            return True
        rows, now = trainer_state.rows, recent(trainer_state.rows, "return")
        first = min(next((row["return"] for row in rows if "return" in row), target), target)
        near = now is None or first == target or now >= first + _NEAR * (target - first)
        anyway = (len(rows) + 1).bit_count() == 1 or (len(rows) + 1) % _RARELY == 0
        return steps >= trainer_state.next_check and (near or anyway)

    def confirms(
        self, policy: Policy, sampling: bool, target: float, number: int
    ) -> tuple[bool, int]:
        """Glance at the policy, and if it looks good enough, make sure on many episodes.

        Return the answer, and the training steps to let pass before the next check.
        """
        seeds = self._stream.at(number * (_GLANCE + EPISODES) + np.arange(_GLANCE + EPISODES))
        result = self._evaluator.play(policy, seeds[:_GLANCE], sampling)
        pause = _TRAINING_STEPS_PER_CHECKING_STEP * int(result.lengths.sum())
        if result.mean < target:
            return False, pause
        result = self._evaluator.play(policy, seeds[_GLANCE:], sampling)
        return result.mean - margin(result.returns, confidence=0.8) >= target, pause

    def best(
        self,
        candidates: dict[int, Policy],
        sampling: bool,
        episode_length: float,
        step_seconds: float,
    ) -> int:
        """Race policies by successive halving, and return the winner's step.

        The later wins a tie, and the last wins outright if no race can be afforded.
        """
        totals, last = dict.fromkeys(candidates, 0.0), max(candidates)
        steps = max(
            last / _TRAINING_STEPS_PER_CHECKING_STEP, _CHEAP_RACE * (step_seconds < _CHEAP_STEP)
        )
        heats = max(math.floor(math.log2(len(totals))), 1)
        count = min(
            int(steps / (heats * len(totals) * episode_length)), max(_FIRST_HEAT // len(totals), 8)
        )
        while len(totals) > 1 and count:
            seeds = self._fresh(count)
            for step in totals:
                totals[step] += self._evaluator.play(
                    candidates[step], seeds, sampling
                ).returns.sum()
            ranked = sorted(totals, key=lambda step: (totals[step], step))
            totals = {step: totals[step] for step in ranked[-(len(ranked) // 2) :]}
            count *= 2
        return max(totals)

    def sampling_is_better(self, policy: Policy, count: int) -> bool:
        seeds = self._fresh(count)
        return self._evaluator.play(policy, seeds, True).beats(
            self._evaluator.play(policy, seeds, False)
        )
