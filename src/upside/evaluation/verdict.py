"""Saying whether a run learned, and if not, why that is likely to be."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from upside.core.protocols import Algorithm
from upside.core.reports import Evaluation, Verdict, cut_remark
from upside.task.probe import UNSEEN
from upside.task.task import Task

_FEW_EPISODES = 200
_VAST_RANGE = 1e5
_WHOSE = {
    "agent": "",
    "random": "random play",
    "untrained": "the untrained policy",
    "baseline": "the baseline",
}
Rows = list[dict[str, float]]


def pass_verdict(
    result: Evaluation,
    yardsticks: dict[str, Evaluation],
    rows: Rows,
    algorithm: Algorithm[Any],
    task: Task,
) -> Verdict:
    random, start = yardsticks["random"], yardsticks["untrained"]
    # Where episodes carry on from each other, a training curve may only show their order.
    improved = not task.traits.memory and _improved(rows, random)
    beats_random, beats_start = _is_better(result, random), _is_better(result, start)
    learned = beats_random and (beats_start or (improved and not _is_better(start, result)))
    if not learned:
        other = "the untrained policy" if beats_random else "random play"
        remarks = [f"The agent did not learn: it is not clearly better than {other}."]
    elif beats_start:
        remarks = ["The agent learned: it beats random play and the untrained policy."]
    else:
        remarks = ["The agent learned, though the untrained policy happened to act about as well."]
    if beats_random and not result.beats(random):
        how = "sooner" if result.mean > 0 else "later"
        remarks.append(
            f"It gets the same return as random play, but {how}: in "
            f"{result.lengths.mean():,.3g} steps against {random.lengths.mean():,.3g}."
        )
    elif beats_random and not (learned or start.beats(result)):
        remarks.append("The untrained policy already acts about as well.")
    elif not learned:
        remarks += _likely_reason(result, yardsticks, rows, algorithm, task)
    if rule := yardsticks.get("baseline"):
        behind = "is behind" if rule.beats(result) else "is level with"
        remarks.append(f"It {'beats' if result.beats(rule) else behind} your baseline.")
    if UNSEEN in task.traits.memory and not task.fixed_lanes:
        remarks.append(
            "An episode played beside other copies went differently when replayed alone, so these "
            "scores come from one instance. If copies share state, train again with n_envs=1."
        )
    if task.traits.memory and task.has_one_instance:
        remarks.append(
            f"No new instance can be had, and reset does not restore {task.traits.memory[0]}, so "
            "the policies may have met different episodes."
        )
    for name, each in {"agent": result, **yardsticks}.items():
        remarks += cut_remark(each, _WHOSE[name])
    return Verdict(result, yardsticks, learned, tuple(remarks), task.accounts.totals())


def _is_better(first: Evaluation, second: Evaluation) -> bool:
    """Compare returns. Where they are level, a gain is better sooner and a loss later."""
    if first.beats(second) or second.beats(first):
        return first.beats(second)
    low, high = first.interval
    haste = (low > 0) - (high < 0)
    ours, theirs = (Evaluation(-haste * each.lengths, each.lengths) for each in (first, second))
    return math.isclose(first.mean, second.mean, rel_tol=0.02) and ours.beats(theirs, 0.99)


def _curve(rows: Rows, name: str) -> np.ndarray:
    return np.array([row[name] for row in rows if name in row])


def _episodes(rows: Rows) -> int:
    return int(sum(row["episodes"] for row in rows))


def _improved(rows: Rows, random: Evaluation) -> bool:
    """Whether training episodes came to return more, or else the same at a better time."""
    if _episodes(rows) < _FEW_EPISODES:
        return False
    returns, lengths = _curve(rows, "return"), _curve(rows, "length")
    if np.ptp(returns):
        return bool(returns[-4:].mean() > returns[0] + random.std / 2)
    gain = np.sign(returns[0]) * (random.lengths.mean() - lengths[-4:].mean())
    return bool(gain > random.lengths.std() / 2)


def _likely_reason(
    result: Evaluation,
    yardsticks: dict[str, Evaluation],
    rows: Rows,
    algorithm: Algorithm[Any],
    task: Task,
) -> list[str]:
    random, curve, episodes = yardsticks["random"], _curve(rows, "return"), _episodes(rows)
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
    if episodes < _FEW_EPISODES:
        return [f"Too few episodes ended in training ({episodes}). Train for more steps."]
    if (widest := task.codec.actions.widest_range) > _VAST_RANGE:
        return [
            f"Actions are explored over their whole range, of {widest:g}. "
            "If good ones lie in a small part of it, narrow the bounds."
        ]
    first, *middle, last = (quarter.mean() for quarter in np.split(curve.repeat(4), 4))
    noise = 4 * random.std / (episodes / 4) ** 0.5
    fell, rising = max(middle) > max(first, last) + noise, last > first + noise
    if task.traits.memory and (fell or rising):
        return []
    if fell:
        return ["Its training return rose and then fell. Try a lower learning_rate."]
    if rising:
        return ["Its training return was still rising. Train for more steps."]
    hint = "memory=true" if hasattr(algorithm, "memory") else "frame_stack=4"
    return [
        "Its training return did not rise. If the observation does not show all that matters, try "
        f"{hint}; if rewards are rare or late, train for more steps or reward progress."
    ]
