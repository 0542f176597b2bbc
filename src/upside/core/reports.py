"""What a run tells whoever is watching it."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

_TALLY_KEYS = ("episodes", "returns", "lengths", "cut", "figures")


class Episode(NamedTuple):
    """One finished episode, in the environment's own units."""

    lane: int
    total: float
    length: int
    cut: bool  # by our limit, not by the environment
    info_metrics: dict[str, float]  # "name/sum", "/mean" and "/last" of each number in `info`


@dataclass
class Tally:
    """Sums over finished episodes."""

    episodes: int = 0
    returns: float = 0.0
    lengths: float = 0.0
    cut: int = 0
    info_metrics: dict[str, list[float]] = field(default_factory=dict)  # a sum and a count each

    def add(self, episodes: Iterable[Episode]) -> Tally:
        for episode in episodes:
            self.episodes += 1
            self.returns += episode.total
            self.lengths += episode.length
            self.cut += episode.cut
            for name, value in episode.info_metrics.items():
                entry = self.info_metrics.setdefault(name, [0.0, 0])
                entry[0] += value
                entry[1] += 1
        return self

    def info_means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.info_metrics.items()}

    def to_json(self) -> dict[str, Any]:
        return dict(zip(_TALLY_KEYS, vars(self).values(), strict=True))

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Tally:
        return cls(*(data[key] for key in _TALLY_KEYS))


@functools.lru_cache(maxsize=64)
def student_quantile(freedom: float, confidence: float = 0.95) -> float:
    """Return t such that P(|T| ≤ t) = confidence. Importing SciPy's would add 0.4 s to every run.

    With T = √ν tan θ, the density of θ is in proportion to cos^(ν − 1) θ.
    """
    edges = np.linspace(0, min(np.pi / 2, 10 / freedom**0.5), 20_001)
    mass = np.append(0, (np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)).cumsum())
    return float(freedom**0.5 * np.tan(np.interp(confidence, mass / mass[-1], edges)))


def margin(values: np.ndarray, confidence: float = 0.95) -> float:
    """Return half the width of Student's interval for the mean."""
    if len(values) < 2:
        return float("inf")
    error = values.std(ddof=1) / len(values) ** 0.5
    return float(student_quantile(len(values) - 1, confidence) * error)


@dataclass(frozen=True)
class Evaluation:
    """Undiscounted returns of fresh episodes, in the environment's own units."""

    returns: np.ndarray
    lengths: np.ndarray
    by_episode: dict[str, np.ndarray] = field(default_factory=dict)  # info metrics, or NaN
    cut: int = 0  # episodes that did not end, where no time limit is declared
    last_actions: np.ndarray | None = field(default=None, repr=False)  # of one episode, encoded

    @classmethod
    def of(cls, episodes: list[Episode]) -> Evaluation:
        returns = np.array([episode.total for episode in episodes])
        lengths = np.array([episode.length for episode in episodes])
        names = dict.fromkeys(name for episode in episodes for name in episode.info_metrics)
        metrics = {
            name: np.array([e.info_metrics.get(name, np.nan) for e in episodes]) for name in names
        }
        return cls(returns, lengths, metrics, sum(episode.cut for episode in episodes))

    def __add__(self, other: Evaluation) -> Evaluation:
        """Put two lots of episodes together."""
        metrics = {
            name: np.concatenate(
                [e.by_episode.get(name, e.returns * np.nan) for e in (self, other)]
            )
            for name in self.by_episode | other.by_episode
        }
        returns = np.append(self.returns, other.returns)
        lengths = np.append(self.lengths, other.lengths)
        return Evaluation(returns, lengths, metrics, self.cut + other.cut, other.last_actions)

    @property
    def figures(self) -> dict[str, float]:
        """The mean of each info metric, over the episodes that had it."""
        present = {name: values[~np.isnan(values)] for name, values in self.by_episode.items()}
        return {
            name: float(values.mean()) if values.size else np.nan
            for name, values in present.items()
        }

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

    def beats(self, other: Evaluation, confidence: float = 0.95) -> bool:
        """Whether this mean is clearly the higher, on the episodes that both played."""
        shared = min(len(self.returns), len(other.returns))
        gains = self.returns[:shared] - other.returns[:shared]
        return float(gains.mean()) > margin(gains, confidence)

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


def cut_remark(result: Evaluation, whose: str = "") -> list[str]:
    """Say so if a score leaves out the rest of some episodes."""
    episodes = f"{result.cut} of {len(result.returns)} episodes{f' of {whose}' * bool(whose)}"
    text = f"{episodes} did not end, and were cut at {result.lengths.max():,} steps."
    return [f"{text} max_episode_steps sets another limit."] if result.cut else []


@dataclass(frozen=True)
class Sweep:
    """What an agent obtained for each of a series of commands."""

    name: str  # "return", or an info metric
    asked: list[float]
    evaluations: list[Evaluation]

    @property
    def obtained(self) -> np.ndarray:
        """A row for each command, and a column for each episode."""
        return np.array(
            [
                e.returns if self.name == "return" else e.by_episode[self.name]
                for e in self.evaluations
            ]
        )

    def to_json(self) -> dict[str, Any]:
        obtained, asked = self.obtained, np.array(self.asked)
        return {
            "name": self.name,
            "asked": self.asked,
            "means": obtained.mean(1).tolist(),
            "median_misses": np.median(abs(obtained - asked[:, None]), axis=1).tolist(),
            "mean_miss": float(abs(obtained.mean(1) - asked).mean()),
            "mean_returns": [each.mean for each in self.evaluations],
            "obtained": obtained.tolist(),
        }


@dataclass(frozen=True)
class Verdict:
    """The agent beside its yardsticks, all on the same episodes."""

    agent: Evaluation
    yardsticks: dict[str, Evaluation]  # "random", "untrained" and perhaps "baseline"
    learned: bool
    remarks: tuple[str, ...]
    simulator_steps: dict[str, int]  # every call of `step` in the run, by its purpose

    def to_json(self) -> dict[str, Any]:
        others = {name: result.to_json() for name, result in self.yardsticks.items()}
        rest = {name: getattr(self, name) for name in ("learned", "remarks", "simulator_steps")}
        return self.agent.to_json() | others | rest


@dataclass(frozen=True)
class Started:
    env: str
    algorithm: str
    preset: str | None
    budget: int
    collector: str  # in words
    out: str | None
    seconds: float | None = None  # where the budget is given in time


@dataclass(frozen=True)
class Note:
    text: str


@dataclass(frozen=True)
class Progress:
    steps: int
    seconds: float
    mean_return: float | None  # of recent training episodes
    phases: dict[str, float]  # seconds spent on each kind of work
    budget: int  # in steps; an estimate where it is given in time


@dataclass(frozen=True)
class Finished:
    agent: Any
    verdict: Verdict | None  # None without an environment
    steps: int
    seconds: float
    reached: bool  # whether `until` ended it


Report = Started | Note | Progress | Finished
