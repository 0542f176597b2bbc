"""Saying whether a run learned."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from upside.core.protocols import Algorithm
from upside.core.reports import Evaluation, Verdict, cut_remark
from upside.evaluation.diagnosis import (
    FEW_EPISODES,
    Rows,
    curve_of,
    episodes_in,
    likely_cause,
    what_holds_it_back,
)
from upside.task.probe import UNSEEN
from upside.task.task import Task

_WHOSE = {
    "agent": "",
    "random": "random play",
    "untrained": "the untrained policy",
    "baseline": "the baseline",
}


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
        remarks += likely_cause(result, yardsticks, rows, algorithm, task)
    if rule := yardsticks.get("baseline"):
        behind = "is behind" if rule.beats(result) else "is level with"
        remarks.append(f"It {'beats' if result.beats(rule) else behind} your baseline.")
    if learned and not (rule and result.beats(rule)):
        remarks += what_holds_it_back(result, random, rows, task, bool(rule and rule.beats(result)))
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


def _improved(rows: Rows, random: Evaluation) -> bool:
    """Whether training episodes came to return more, or else the same at a better time."""
    if episodes_in(rows) < FEW_EPISODES:
        return False
    returns, lengths = curve_of(rows, "return"), curve_of(rows, "length")
    if np.ptp(returns):
        return bool(returns[-4:].mean() > returns[0] + random.std / 2)
    gain = np.sign(returns[0]) * (random.lengths.mean() - lengths[-4:].mean())
    return bool(gain > random.lengths.std() / 2)
