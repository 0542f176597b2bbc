"""What the trainer knows about a run: the rows of its metrics, and the policies that it holds."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from upside.core.errors import Diverged
from upside.core.protocols import Metrics, Policy
from upside.core.reports import Tally

Row = dict[str, float]
_RECENT_EPISODES = 32
_RARELY = 16  # rows
_NEAR = 0.8  # share of the way from the first training return to the target


def new_row(steps: int, seconds: float, tally: Tally, metrics: Metrics) -> Row:
    """Describe the episodes since the last row, and the latest update."""
    learned = {name: float(value) for name, value in sorted(metrics.items())}
    if not all(map(math.isfinite, learned.values())):
        raise Diverged
    row = {"steps": steps, "seconds": seconds, "episodes": tally.episodes}
    if tally.episodes:
        row["return"] = tally.returns / tally.episodes
        row["length"] = tally.lengths / tally.episodes
    return row | learned | {f"info/{name}": value for name, value in tally.info_means().items()}


@dataclass
class TrainerState:
    """A checkpoint stores these fields under their names."""

    budget: int
    seconds: float = 0.0
    rows: list[Row] = field(default_factory=list)
    next_check: int = 0  # the step after which `until` is next tested
    reached: bool = False  # whether that ended the run
    peak: int | None = None  # the step at which the training return was highest
    candidates: list[int] = field(default_factory=list)  # the steps of others that may be the best
    policies: dict[str, Policy] = field(default_factory=dict)  # of those steps, and "untrained"

    @property
    def logged_steps(self) -> int:
        return int(self.rows[-1]["steps"]) if self.rows else 0

    def recent(self, name: str, until: float = math.inf) -> float | None:
        """Return the mean of a metric over the latest training episodes up to a step."""
        total = episodes = 0.0
        for row in (row for row in reversed(self.rows) if row["steps"] <= until):
            total, episodes = total + row.get(name, 0) * row["episodes"], episodes + row["episodes"]
            if episodes >= _RECENT_EPISODES:
                break
        return total / episodes if episodes else None

    def keep(self, steps: int, policy: Policy) -> None:
        """Let a policy compete with the final one."""
        self.candidates.append(steps)
        self.policies[str(steps)] = policy

    def nominate(self, policy: Policy, wanted: int, earliest: float = 0.0) -> None:
        """Keep the latest row's policy if it is the peak, or one of `wanted` spaced late ones."""
        steps, now = self.logged_steps, self.recent("return")
        share, first = steps / self.budget, max(earliest, 1 / 3)
        peak = -math.inf if self.peak is None else self.recent("return", self.peak) or 0
        if now is not None and now >= peak and share >= earliest:
            self.peak = steps
        if len(self.candidates) < min((share - first) / (1 - first), 1) * wanted:
            self.candidates.append(steps)
        kept = {"untrained", *map(str, (self.peak, *self.candidates))}
        everyone = self.policies | {str(steps): policy}
        self.policies = {name: each for name, each in everyone.items() if name in kept}

    @property
    def lost_peak(self) -> int | None:
        """The peak's step, if the training return is now below it by more than it wavers."""
        curve = np.array([row["return"] for row in self.rows if "return" in row])
        if self.peak is None or len(curve) < 8:
            return None
        peak, now = (self.recent("return", step) or 0 for step in (self.peak, math.inf))
        wavering = 0.03 * np.ptp(curve) + 2 * np.median(abs(np.diff(curve[len(curve) // 2 :])))
        return self.peak if peak - now > wavering else None

    def rivals(self) -> dict[int, Policy]:
        """Return the policies that may be better than the last, the most promising first."""
        promise = {step: self.recent("return", step) for step in self.candidates}
        # One from before any training has no return to go by, and must not be lost.
        ranked = sorted(promise, key=lambda s: (promise[s] is None, promise[s] or 0, s))[::-1]
        steps = [] if self.reached else [self.lost_peak, *ranked]
        return {step: self.policies[str(step)] for step in steps if step is not None}

    def check_is_due(self, steps: int, target: float) -> bool:
        """Whether to test `until`. While the training return is far off, that is done rarely."""
        if steps >= self.budget:
            return True
        rows, now = self.rows, self.recent("return")
        first = min(next((row["return"] for row in rows if "return" in row), target), target)
        near = now is None or first == target or now >= first + _NEAR * (target - first)
        anyway = (len(rows) + 1).bit_count() == 1 or (len(rows) + 1) % _RARELY == 0
        return steps >= self.next_check and (near or anyway)
