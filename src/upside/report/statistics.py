"""What a few seeds can and cannot say. Each score is one seed's mean return."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from upside.core.reports import margin, student_quantile


class Estimate(NamedTuple):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float


def mean(scores: np.ndarray) -> Estimate:
    """Student's interval. With few seeds, a bootstrap's is far too narrow."""
    centre, half = float(scores.mean()), margin(scores)
    return Estimate(centre, centre - half, centre + half)


def interquartile_mean(scores: np.ndarray) -> Estimate:
    """The mean without the top and bottom quarter, with Tukey and McLaughlin's interval.

    Where fewer than six are left that is too narrow, and the mean's is used if it is wider.
    """
    ordered, cut = np.sort(scores), len(scores) // 4
    kept = ordered[cut : len(scores) - cut]
    half = margin(scores)
    if cut:
        squares = ordered.clip(kept[0], kept[-1]).var() * len(scores)
        trimmed = student_quantile(len(kept) - 1) * (squares / (len(kept) * (len(kept) - 1))) ** 0.5
        half = max(half * (len(kept) < 6), float(trimmed))
    return Estimate(float(kept.mean()), float(kept.mean()) - half, float(kept.mean()) + half)


def probability_of_improvement(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The share of pairs of seeds in which ours scores above theirs. A tie counts half."""
    return float((np.sign(ours[:, None] - theirs).mean() + 1) / 2)


def clearly_above(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """Whether Welch's 95% interval for the difference of the means lies above zero."""
    if min(len(ours), len(theirs)) < 2:
        return False
    errors = np.array([each.var(ddof=1) / len(each) for each in (ours, theirs)])
    gap = ours.mean() - theirs.mean()
    if not errors.any():
        return bool(gap > 0)
    shares = errors / errors.sum()
    freedom = 1 / (shares**2 / [len(ours) - 1, len(theirs) - 1]).sum()
    return bool(gap > student_quantile(freedom) * errors.sum() ** 0.5)


def conclusion(scores: Mapping[str, np.ndarray]) -> tuple[str | None, str]:
    """Return the winner, if the seeds show one, and a sentence that says so."""
    ranked = sorted(scores, key=lambda name: -scores[name].mean())
    if len(ranked) < 2:
        return None, "There is nothing to compare it with." if ranked else "No run has finished."
    best, *others = ranked
    close = [name for name in others if not clearly_above(scores[best], scores[name])]
    if not close:
        rest = others[0] if len(others) == 1 else "each of the others"
        return best, f"{best} wins: its mean return is above that of {rest}, with 95% confidence."
    sentence = (
        f"These seeds cannot tell {best}, which has the highest mean, from {' or '.join(close)}."
    )
    if behind := [name for name in others if name not in close]:
        sentence += f" It is clearly above {' and '.join(behind)}."
    return None, sentence
