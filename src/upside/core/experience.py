"""What an algorithm can ask for, and what it gets back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from upside.core.stored import stored

type Tensor = Any  # a NumPy array on the host, a JAX array under jit


@stored("vector", "images", "mask", "reward", "elapsed", info_metrics="figures")
class TimeStep(NamedTuple):
    """What a policy sees before it acts."""

    vector: Tensor
    images: tuple[Tensor, ...]
    mask: Tensor  # true for each legal value of each discrete component
    reward: Tensor  # of the previous step, in the environment's own units
    elapsed: Tensor  # steps so far in this episode
    info_metrics: Tensor = ()  # each of `Spec.info_metrics`, over the episode so far


class Trajectory(NamedTuple):
    """Transitions with the leading axes [time, lane]. Those that are not `valid` count nowhere."""

    time_step: TimeStep
    carry: Tensor  # the policy's, before it acted
    action: Tensor
    reward: Tensor  # for learning values; `next_time_step.reward` is the environment's own
    terminated: Tensor
    truncated: Tensor  # false where terminated
    valid: Tensor
    next_time_step: TimeStep  # from before any reset
    log_prob: Tensor = None  # of the action under the policy that took it, where that is needed

    @property
    def ends(self) -> Tensor:
        """Flag the steps after which nothing of the same episode follows."""
        return self.terminated | self.truncated | ~self.valid


class Sequences(NamedTuple):
    """Runs of consecutive replayed steps, with the leading axes [time, run]."""

    time_step: TimeStep
    action: Tensor
    carry: Tensor  # of each run, as it was stored at its first step
    later: Tensor  # for each step of the minibatch, where its target's step lies in [time × run]


class Results(NamedTuple):
    """The outcome of whole episodes, with the leading axes [member, episode]."""

    returns: Tensor  # perhaps less a constant that all share
    lengths: Tensor
    sums: Tensor  # of the observation vector over the episode
    squares: Tensor


@dataclass(frozen=True)
class Steps:
    """A `Trajectory` of fixed length. Episodes run on from one to the next."""

    lanes: int
    length: int


@dataclass(frozen=True)
class Episodes:
    """A `Trajectory` with one whole episode in each of its `count` columns."""

    lanes: int
    count: int


@dataclass(frozen=True)
class Scores:
    """The `Results` of each member of a population, all on the same episodes.

    Every array of the policy has a leading axis of `members`.
    """

    lanes: int
    members: int
    episodes: int


type Plan = Steps | Episodes | Scores

_CARRY_AT = 2**20


class Clock(NamedTuple):
    """How far a run has come. Steps take two 32-bit counters, since runs can pass 2^31."""

    budget: Tensor
    iteration: Tensor = 0
    high: Tensor = 0
    low: Tensor = 0

    @classmethod
    def at(cls, steps: int, budget: int, iteration: int = 0) -> Clock:
        return cls(float(budget), iteration, *divmod(steps, _CARRY_AT))

    @property
    def steps(self) -> Tensor:
        """Environment steps so far, as a float."""
        return self.high * float(_CARRY_AT) + self.low

    @property
    def remaining(self) -> Tensor:
        """The share of the budget that is left."""
        return 1.0 - self.steps / self.budget

    def tick(self, steps: Tensor) -> Clock:
        """Return the clock after one more iteration of `steps` steps."""
        carried, low = divmod(self.low + steps, _CARRY_AT)
        return Clock(self.budget, self.iteration + 1, self.high + carried, low)

    def before(self, other: Clock) -> Tensor:
        return (self.high < other.high) | ((self.high == other.high) & (self.low < other.low))
