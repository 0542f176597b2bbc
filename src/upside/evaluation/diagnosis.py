"""Naming, from the evidence of a run, why it fell short and the one thing to try."""

from __future__ import annotations

from typing import Any

import numpy as np

from upside.core.protocols import Algorithm
from upside.core.reports import Evaluation
from upside.task.task import Task

FEW_EPISODES = 200
_VAST_RANGE = 1e5
_AT_THE_BOUND, _NEARLY_ALWAYS, _FEWEST_ACTIONS = 0.98, 0.95, 8
_LATE_GAIN = 0.15  # the share of all progress that the last quarter of a rising run makes
_STILL_RISING = "Its training return was still rising. Train for more steps."
_FELL = "Its training return rose and then fell. Try a lower learning_rate."
Rows = list[dict[str, float]]


def curve_of(rows: Rows, name: str) -> np.ndarray:
    return np.array([row[name] for row in rows if name in row])


def episodes_in(rows: Rows) -> int:
    return int(sum(row["episodes"] for row in rows))


def likely_cause(
    result: Evaluation,
    yardsticks: dict[str, Evaluation],
    rows: Rows,
    algorithm: Algorithm[Any],
    task: Task,
) -> list[str]:
    """Say why an agent did not learn."""
    random, curve, episodes = yardsticks["random"], curve_of(rows, "return"), episodes_in(rows)
    if np.ptp(np.concatenate([result.returns, random.returns, curve])) == 0:
        return [
            f"Every episode returned {result.mean:g}, so there was nothing to learn from. Reward "
            "progress towards the goal, or start some episodes nearer to it."
        ]
    pairs = (zip(result.returns, e.returns, strict=False) for e in yardsticks.values())
    if result.std and all(ours == theirs for pair in pairs for ours, theirs in pair):
        return ["Every policy got the same return in each episode, so actions had no effect on it."]
    if not rows:
        return ["It has only seen the logs. Give it more or better ones, or train for some steps."]
    if stuck := _at_a_bound(result, task):
        return stuck
    if episodes < FEW_EPISODES:
        return [f"Too few episodes ended in training ({episodes}). Train for more steps."]
    if (widest := task.codec.actions.widest_range) > _VAST_RANGE:
        return [
            f"Actions are explored over their whole range, of {widest:g}. "
            "If good ones lie in a small part of it, narrow the bounds."
        ]
    first, *middle, last = _quarters(curve)
    noise = 4 * random.std / (episodes / 4) ** 0.5
    fell, rising = max(middle) > max(first, last) + noise, last > first + noise
    if fell or rising:
        # Where episodes carry on from each other, a training curve may only show their order.
        return [] if task.traits.memory else [_FELL if fell else _STILL_RISING]
    if getattr(algorithm, "memory", False):
        return ["Its training return did not rise, though it has memory. Train for more steps."]
    hint = "memory=true" if hasattr(algorithm, "memory") else "frame_stack=4"
    return [f"Its training return did not rise. The observation may hide something: try {hint}."]


def what_holds_it_back(
    result: Evaluation, random: Evaluation, rows: Rows, task: Task, behind: bool
) -> list[str]:
    """Say why an agent that learned could do better. `behind` is whether a baseline does."""
    curve = curve_of(rows, "return")
    if len(curve) >= 8 and not task.traits.memory:
        *_, third, last = _quarters(curve)
        noise = 4 * result.std / (episodes_in(rows) / 4) ** 0.5
        if last - third > max(_LATE_GAIN * abs(result.mean - random.mean), noise):
            return [_STILL_RISING]
    return _at_a_bound(result, task) if behind else []


def _quarters(curve: np.ndarray) -> list[float]:
    return [quarter.mean() for quarter in np.split(curve.repeat(4), 4)]


def _at_a_bound(result: Evaluation, task: Task) -> list[str]:
    actions, spec = result.last_actions, task.codec.spec
    if actions is None or len(actions) < _FEWEST_ACTIONS:
        return []
    continuous = actions[:, len(spec.discrete_sizes) :] * spec.bounded
    for sign, side in ((1, "upper"), (-1, "lower")):
        for dimension in np.flatnonzero(
            (sign * continuous > _AT_THE_BOUND).mean(0) > _NEARLY_ALWAYS
        ):
            which = f"continuous dimension {dimension}" if continuous.shape[1] > 1 else "its action"
            return [
                f"The policy sits at the {side} bound of {which}, where a small change has no "
                "effect to learn from. Try a lower learning_rate."
            ]
    return []
