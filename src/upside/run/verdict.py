"""Judging a run: when it has reached its goal, and in the end whether it learned."""

from __future__ import annotations

from typing import Any

import numpy as np

from upside.collect.acting import RandomPolicy
from upside.core.codec import DEFAULT_LIMIT
from upside.core.protocols import Algorithm, Policy
from upside.core.reports import Evaluation, Verdict, margin
from upside.core.seeds import Purpose, SeedStream
from upside.envs.task import Task
from upside.run.judge import Judge, evaluation_seeds, play_rule

EPISODES, _FEWEST_EPISODES, _GLANCE = 100, 5, 16
_TRAINING_STEPS_PER_CHECKING_STEP = 4
_FEW_EPISODES = 200


class Selector:
    """Makes the choices that depend on scores, on episodes that the final score never uses."""

    def __init__(self, judge: Judge, seed: int) -> None:
        self._judge, self._stream = judge, SeedStream.of(seed, Purpose.SELECTION)
        self.episodes_used = 0
        self.next_check = 0  # in training steps

    def _fresh(self, count: int) -> np.ndarray:
        self.episodes_used += count
        return self._stream.at(self.episodes_used - count + np.arange(count))

    def confirms(self, policy: Policy, sampling: bool, target: float, steps: int) -> bool:
        """Glance at the policy, and if it looks good enough, make sure on a full set of episodes."""
        result = self._judge.play(policy, self._fresh(_GLANCE), sampling)
        self.next_check = steps + _TRAINING_STEPS_PER_CHECKING_STEP * int(result.lengths.sum())
        if result.mean < target:
            return False
        result = self._judge.play(policy, self._fresh(EPISODES), sampling)
        return result.mean - margin(result.returns, confidence=0.8) >= target

    def sampling_is_better(self, policy: Policy, count: int) -> bool:
        seeds = self._fresh(count)
        return self._judge.play(policy, seeds, True).beats(self._judge.play(policy, seeds, False))


def affordable_episodes(seconds_each: float, training_seconds: float) -> int:
    """Return 100, or fewer where the agent and its two yardsticks would take long to score."""
    allowance = max(30.0, training_seconds / 4)
    return int(np.clip(allowance / max(3 * seconds_each, 1e-9), _FEWEST_EPISODES, EPISODES))


def pass_verdict(
    task: Task,
    judge: Judge,
    result: Evaluation,
    untrained: Policy,
    sampling: bool,
    baseline: Any,
    algorithm: Algorithm[Any],
    history: list[dict[str, float]],
) -> Verdict:
    seeds = evaluation_seeds(len(result.returns))
    yardsticks = {
        "random": judge.play(RandomPolicy(task.codec.spec), seeds, True),
        "untrained": judge.play(untrained, seeds, sampling),
    }
    unbeaten = [name for name, other in yardsticks.items() if not result.beats(other)]
    if unbeaten:
        names = {"random": "random play", "untrained": "the untrained policy"}
        remarks = [
            "The agent did not learn: it is not clearly better than "
            f"{' or '.join(names[name] for name in unbeaten)}.",
            _likely_reason(result, yardsticks, algorithm, history),
        ]
    else:
        remarks = ["The agent learned: it beats random play and the untrained policy."]
    if baseline is not None:
        rule = yardsticks["baseline"] = play_rule(task, baseline, seeds)
        how = (
            "beats"
            if result.beats(rule)
            else "is behind"
            if rule.beats(result)
            else "is level with"
        )
        remarks.append(f"It {how} your baseline.")
    return Verdict(result, yardsticks, not unbeaten, (*remarks, *cut_remark(result)))


def cut_remark(result: Evaluation) -> list[str]:
    text = (
        f"{result.cut} of {len(result.returns)} episodes were cut at {DEFAULT_LIMIT:,} steps. "
        "max_episode_steps sets another limit."
    )
    return [text] if result.cut else []


def _likely_reason(
    result: Evaluation,
    yardsticks: dict[str, Evaluation],
    algorithm: Algorithm[Any],
    history: list[dict[str, float]],
) -> str:
    random, untrained = yardsticks["random"], yardsticks["untrained"]
    curve = np.array([row["return"] for row in history if "return" in row])
    episodes = int(sum(row["episodes"] for row in history))
    if np.ptp(np.concatenate([result.returns, random.returns, curve])) == 0:
        return (
            f"Every episode returned {result.mean:g}, so there was nothing to learn from. Reward "
            "progress towards the goal, or start some episodes nearer to it."
        )
    if result.beats(random) and not untrained.beats(result):
        return "The untrained policy already beats random play, so one fixed action may be enough here."
    if episodes < _FEW_EPISODES:
        return f"Training saw only {episodes} whole episodes. Train for more steps."
    first, *middle, last = (quarter.mean() for quarter in np.split(curve.repeat(4), 4))
    noise = 2 * random.std / (episodes / 4) ** 0.5
    if max(middle) > max(first, last) + 2 * noise:
        return "Its training return rose and then fell. Try a lower learning_rate."
    if last > first + noise:
        return "Its training return was still rising. Train for more steps."
    hint = "memory=true" if hasattr(algorithm, "memory") else "frame_stack=4"
    return (
        "Its training return stayed flat. If the observation does not show all that matters, try "
        f"{hint}; if rewards are rare or late, train for more steps or reward progress."
    )
