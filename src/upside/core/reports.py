"""What a run tells whoever is watching it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np


class Episode(NamedTuple):
    """One finished episode, in the environment's own units."""

    lane: int
    total: float
    length: int
    cut: bool  # by our limit, not by the environment
    figures: dict[str, float]  # "name/sum", "name/mean" and "name/last" of each number in `info`


@dataclass
class Tally:
    """Sums over finished episodes."""

    episodes: int = 0
    returns: float = 0.0
    lengths: float = 0.0
    cut: int = 0
    figures: dict[str, list[float]] = field(default_factory=dict)  # a sum and a count each

    def add(self, episodes: Iterable[Episode]) -> Tally:
        for episode in episodes:
            self.episodes += 1
            self.returns += episode.total
            self.lengths += episode.length
            self.cut += episode.cut
            for name, value in episode.figures.items():
                entry = self.figures.setdefault(name, [0.0, 0])
                entry[0] += value
                entry[1] += 1
        return self

    def figure_means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.figures.items()}


def margin(values: np.ndarray, confidence: float = 0.95) -> float:
    """Return half the width of Student's interval for the mean."""
    from scipy.special import stdtrit  # slow to import, and needed only at the end of a run

    if len(values) < 2:
        return float("inf")
    error = values.std(ddof=1) / len(values) ** 0.5
    return float(stdtrit(len(values) - 1, (1 + confidence) / 2) * error)


@dataclass(frozen=True)
class Evaluation:
    """Undiscounted returns of fresh episodes, in the environment's own units."""

    returns: np.ndarray
    lengths: np.ndarray
    figures: dict[str, float] = field(default_factory=dict)  # each a mean over the episodes
    cut: int = 0  # episodes that met the default time limit

    @classmethod
    def of(cls, episodes: list[Episode]) -> Evaluation:
        tally = Tally().add(episodes)
        returns = np.array([episode.total for episode in episodes])
        lengths = np.array([episode.length for episode in episodes])
        return cls(returns, lengths, tally.figure_means(), tally.cut)

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def std(self) -> float:
        return float(self.returns.std())

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval for the mean."""
        half = margin(self.returns)
        return self.mean - half, self.mean + half

    def beats(self, other: Evaluation) -> bool:
        """Whether this mean is the higher with 95% confidence, on the episodes that both played."""
        shared = min(len(self.returns), len(other.returns))
        gains = self.returns[:shared] - other.returns[:shared]
        return float(gains.mean()) > margin(gains)

    def to_json(self) -> dict[str, Any]:
        return {
            "mean": self.mean,
            "interval": self.interval,
            "std": self.std,
            "episodes": len(self.returns),
            "returns": self.returns.tolist(),
            "lengths": self.lengths.tolist(),
            "figures": self.figures,
            "cut": self.cut,
        }


@dataclass(frozen=True)
class Verdict:
    """The agent beside its yardsticks, all on the same episodes."""

    agent: Evaluation
    yardsticks: dict[str, Evaluation]  # "random", "untrained" and perhaps "baseline"
    learned: bool
    remarks: tuple[str, ...]

    def to_json(self) -> dict[str, Any]:
        others = {name: result.to_json() for name, result in self.yardsticks.items()}
        return self.agent.to_json() | others | {"learned": self.learned, "remarks": self.remarks}


@dataclass(frozen=True)
class Started:
    env: str
    algorithm: str
    preset: str | None
    budget: int
    collector: str  # in words
    out: str | None


@dataclass(frozen=True)
class Note:
    text: str


@dataclass(frozen=True)
class Progress:
    steps: int
    seconds: float
    mean_return: float | None  # of recent training episodes
    phases: dict[str, float]  # seconds spent on each kind of work


@dataclass(frozen=True)
class Finished:
    agent: Any
    verdict: Verdict
    steps: int
    seconds: float


Report = Started | Note | Progress | Finished
