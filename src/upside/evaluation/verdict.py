"""Saying whether a run learned, and if not, why that is likely to be."""

from __future__ import annotations

from typing import Any

import numpy as np

from upside.core.codec import DEFAULT_LIMIT, Codec
from upside.core.protocols import Algorithm
from upside.core.reports import Evaluation, Verdict

_FEW_EPISODES = 200
_VAST_RANGE = 1e5


def pass_verdict(
    result: Evaluation,
    yardsticks: dict[str, Evaluation],
    history: list[dict[str, float]],
    algorithm: Algorithm[Any],
    codec: Codec,
) -> Verdict:
    random, start = yardsticks["random"], yardsticks["untrained"]
    curve = np.array([row["return"] for row in history if "return" in row])
    episodes = int(sum(row["episodes"] for row in history))
    rose = episodes >= _FEW_EPISODES and bool(curve[-4:].mean() > curve[0] + random.std / 2)
    learned = result.beats(random) and (result.beats(start) or (rose and not start.beats(result)))
    if not learned:
        other = "the untrained policy" if result.beats(random) else "random play"
        remarks = [
            f"The agent did not learn: it is not clearly better than {other}.",
            _likely_reason(result, random, curve, episodes, not history, algorithm, codec),
        ]
    elif result.beats(start):
        remarks = ["The agent learned: it beats random play and the untrained policy."]
    else:
        remarks = ["The agent learned, though the untrained policy happened to act about as well."]
    if rule := yardsticks.get("baseline"):
        how = (
            "beats"
            if result.beats(rule)
            else "is behind"
            if rule.beats(result)
            else "is level with"
        )
        remarks.append(f"It {how} your baseline.")
    return Verdict(result, yardsticks, learned, (*remarks, *cut_remark(result)))


def cut_remark(result: Evaluation) -> list[str]:
    text = (
        f"{result.cut} of {len(result.returns)} episodes were cut at {DEFAULT_LIMIT:,} steps. "
        "max_episode_steps sets another limit."
    )
    return [text] if result.cut else []


def _likely_reason(
    result: Evaluation,
    random: Evaluation,
    curve: np.ndarray,
    episodes: int,
    logs_alone: bool,
    algorithm: Algorithm[Any],
    codec: Codec,
) -> str:
    if np.ptp(np.concatenate([result.returns, random.returns, curve])) == 0:
        return (
            f"Every episode returned {result.mean:g}, so there was nothing to learn from. Reward "
            "progress towards the goal, or start some episodes nearer to it."
        )
    if logs_alone:
        return "It has only seen the logs. Give it more or better ones, or train for some steps."
    if episodes < _FEW_EPISODES:
        return f"Too few episodes ended in training ({episodes}). Train for more steps."
    if codec.actions.widest_range > _VAST_RANGE:
        return (
            f"Actions are explored over their whole range, of {codec.actions.widest_range:g}. "
            "If good ones lie in a small part of it, narrow the bounds."
        )
    first, *middle, last = (quarter.mean() for quarter in np.split(curve.repeat(4), 4))
    noise = 4 * random.std / (episodes / 4) ** 0.5
    if max(middle) > max(first, last) + noise:
        return "Its training return rose and then fell. Try a lower learning_rate."
    if last > first + noise:
        return "Its training return was still rising. Train for more steps."
    hint = "memory=true" if hasattr(algorithm, "memory") else "frame_stack=4"
    return (
        "Its training return stayed flat. If the observation does not show all that matters, try "
        f"{hint}; if rewards are rare or late, train for more steps or reward progress."
    )
