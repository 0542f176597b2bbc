"""The interfaces between environments, policies and algorithms."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self

from upside.core.errors import UsageError
from upside.core.experience import Clock, Episodes, Plan, Tensor, TimeStep, Trajectory
from upside.core.facts import Facts
from upside.core.settings import Settings, setting
from upside.core.spec import Spec

Metrics = dict[str, Tensor]
Activation = Literal["tanh", "relu", "norm_relu", "rms_relu"]
CANDIDATES = "Policies from late in the run that compete with the final one."


class Outcome(NamedTuple):
    """What one step of a compiled environment gives."""

    observation: Any
    reward: Tensor
    terminated: Tensor
    truncated: Tensor = False


class Env(Protocol):
    """One copy of an environment, as pure JAX functions. It never resets itself.

    It may also have `max_episode_steps`, and `action_masks(state)`.
    """

    observation_space: Any
    action_space: Any

    def reset(self, key: Tensor) -> tuple[Any, Any]:
        """Return the first state and its observation."""

    def step(self, state: Any, action: Any, key: Tensor) -> tuple[Any, Outcome]:
        """Return the next state and what came of the action."""


class Policy(Protocol):
    """A pytree of arrays that acts in one lane.

    The carry is a float32 vector: recurrent memory, a command, or nothing. Chance enters only
    through `noise`, `Spec.noise_size` uniform numbers; all at ½ they give the likeliest action.
    """

    def initial_carry(self, noise: Tensor) -> Tensor:
        """Return the carry at the start of an episode, given one uniform number."""

    def __call__(self, carry: Tensor, time_step: TimeStep, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return the next carry and the encoded action."""


@dataclass(frozen=True, kw_only=True)
class Perception(Settings):
    """What happens between the environment and the network. It is saved with the policy."""

    grayscale: bool = setting(False, "Turn colour images grey.")
    resize: tuple[int, ...] = setting((), "Scale images to height,width, or to a square.", least=1)
    frame_stack: int = setting(1, "Show the network this many latest observations.", least=1)
    action_repeat: int = setting(1, "Hold each action this long; that counts as one step.", least=1)
    pool_frames: bool = setting(False, "Show the brighter of an Atari game's last two frames.")
    drop_keys: tuple[str, ...] = setting((), "Observation keys to ignore, such as a line of text.")

    @property
    def perception(self) -> Perception:
        """These settings alone, without those of an algorithm."""
        return Perception(**{name: getattr(self, name) for name in Perception().values()})

    @property
    def spans_steps(self) -> bool:
        """Whether this joins steps together, which only the host collector does."""
        return self.frame_stack > 1 or self.action_repeat > 1 or bool(self.info_metrics)

    @property
    def info_metrics(self) -> tuple[str, ...]:
        """The info metrics that the policy follows through an episode."""
        return ()


@dataclass(frozen=True, kw_only=True)
class Algorithm[State](Perception, ABC):
    """A way to learn. Its fields are its settings, and it never calls an environment."""

    name: ClassVar[str]
    default_steps: ClassVar[int] = 500_000
    earliest_best: ClassVar[float] = 0.0  # the share of a run before which no policy is kept

    n_envs: int = setting(16, "Copies of the environment that run side by side.", least=1)
    deterministic: bool | None = setting(
        None, "Whether the agent takes its likeliest action; none: unless sampling scores higher."
    )
    candidates: int = setting(0, CANDIDATES, least=0, most=100)

    def __new__(cls, **values: Any) -> Self:
        if "memory" in values and not hasattr(cls, "memory"):
            raise UsageError(f"{cls.name} has no memory. Use ppo, dqn or sac, or set frame_stack.")
        return super().__new__(cls, **values)

    def suited(self, facts: Facts) -> dict[str, Any]:
        """Return values for the settings whose best one depends on the task and the budget."""
        return {}

    def with_lanes(self, lanes: int) -> Self:
        """Adapt to an environment that comes with a fixed number of copies."""
        return self.replace(n_envs=lanes)

    def within(self, steps: int) -> Self:
        """Return settings that learn the same in this many steps, and may need less memory."""
        return self

    def enlarged(self, state: State, spec: Spec) -> State:
        """Return a state that was made `within` fewer steps, with the room of these settings."""
        return state

    def warm_start(self, state: State, policy: Any, trained: State | None) -> State:
        """Return a fresh state changed so that it acts as another run's policy does.

        `trained` is that run's last state, if it is known. Its critic, target networks and value
        statistics are taken over; its replay and its optimisers are not.
        """
        raise UsageError(f"{self.name} cannot start from another run")

    def shift_rewards(self, state: State, amount: Tensor) -> State:
        """Add `amount` to every `Trajectory.reward` that the state will learn from again.

        Learned values are left to catch up. Zero changes nothing.
        """
        return state

    def draw(self, policy: Any, name_of: Callable[[int], str]) -> str | None:
        """Return an SVG picture of a policy, if it has one. `name_of` names a vector's entries."""
        return None

    @abstractmethod
    def plan(self, spec: Spec) -> Plan:
        """Say what experience an iteration needs, or refuse a task that does not fit."""

    @abstractmethod
    def init(self, spec: Spec, key: Tensor) -> State:
        """Return the untrained state, a pytree of arrays."""

    @abstractmethod
    def policy(self, state: State) -> Policy:
        """Return the policy to evaluate and save."""

    def behaviour(self, state: State, clock: Clock) -> Policy:
        """Return the policy that gathers the next experience."""
        return self.policy(state)

    @abstractmethod
    def learn(
        self, state: State, experience: Any, clock: Clock, key: Tensor
    ) -> tuple[State, Metrics]:
        """Improve on the state. The clock stands where it did before this experience."""


@dataclass(frozen=True, kw_only=True)
class NeuralAlgorithm[State](Algorithm[State]):
    """An algorithm whose policy is an encoder followed by dense layers."""

    net_arch: tuple[int, ...] = setting((64, 64), "Widths of the hidden layers.", least=1)
    activation: Activation = setting("tanh", "Activation of the hidden layers.")
    normalize: bool = setting(True, "Standardise observations by their running statistics.")
    encoder: Callable[..., Any] | None = setting(None, "Your own Equinox encoder: file.py:Name.")


@dataclass(frozen=True, kw_only=True)
class Imitator[State](NeuralAlgorithm[State]):
    """An algorithm that can start from logged episodes."""

    log_epochs: int = setting(30, "Passes over the logs, if data is given.", least=1)

    def log_updates(self, steps: int, batch_size: int) -> int:
        """Return the gradient steps for logs of this size. Even a few rows need hundreds."""
        return self.log_epochs * max(steps // batch_size, 16)

    @abstractmethod
    def imitate(self, state: State, logs: Trajectory, key: Tensor) -> tuple[State, Metrics]:
        """Learn from whole episodes, which lie one after another in a single lane."""


@dataclass(frozen=True, kw_only=True)
class Episodic[State](Algorithm[State]):
    """An algorithm that learns from whole episodes."""

    n_episodes: int = setting(16, "Episodes played in each iteration.", least=1)

    def with_lanes(self, lanes: int) -> Self:
        return self.replace(n_envs=lanes, n_episodes=-(-self.n_episodes // lanes) * lanes)

    def plan(self, spec: Spec) -> Episodes:
        return Episodes(min(self.n_envs, self.n_episodes), self.n_episodes)
