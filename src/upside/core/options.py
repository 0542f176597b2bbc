"""The options of a training run, shared by the Python API and the command line."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from upside.core.commands import Command
from upside.core.settings import Settings, setting

_RAY = "The address of a Ray cluster to spread the work over."


@dataclass(frozen=True, kw_only=True)
class EnvOptions(Settings):
    """How to open an environment."""

    env_kwargs: dict[str, Any] | None = setting(None, "Arguments for the environment.")
    max_episode_steps: int | None = setting(
        None, "Cut episodes here. Default: the environment's limit, if it has one.", least=1
    )
    workers: int | None = setting(
        None, "Extra processes that step environments. Default: as many as pay.", least=0
    )


@dataclass(frozen=True, kw_only=True)
class Options(EnvOptions):
    """Everything about a run but the environment and the algorithm."""

    steps: int | None = setting(
        None, "Environment steps to train for. Default: the preset's or the algorithm's.", least=0
    )
    seconds: float | None = setting(None, "Train for this long, in place of steps.", above=0)
    seed: int = setting(0, "The same seed gives the same run.", least=0, most=2**32 - 1)
    out: str | None = setting(None, "A new folder for the run.")
    until: float | None = setting(None, "Stop once evaluation confirms this mean return.")
    data: str | None = setting(None, "Logs to learn from first: a Minari dataset or a CSV file.")
    start_from: str | None = setting(None, "A run whose policy and critic this one starts from.")
    preset: str | None = setting(None, "A file of settings, such as tune writes.")
    delay_rewards: bool = setting(False, "Pay each episode's whole return on its last step.")
    compiled: bool = setting(True, "Train on a compiled copy of the environment if there is one.")
    baseline: Callable[..., Any] | None = setting(
        None, "Your own rule(observation, info), to score beside the agent: file.py:name."
    )
    eval_episodes: int | None = setting(
        None,
        "Episodes for the final score. Default: 100, fewer if they are long.",
        least=2,
        most=10_000_000,
    )
    tensorboard: bool = setting(False, "Also write the metrics for TensorBoard.")
    device: Literal["auto", "cpu", "gpu"] = setting("auto", "Where to learn: auto, cpu or gpu.")
    ray: str | None = setting(None, _RAY)


@dataclass(frozen=True, kw_only=True)
class StudyOptions(Options):
    """The options that the runs of a comparison share. `seed` is the first of its seeds."""

    seeds: int = setting(5, "Runs of each algorithm, from --seed up.", least=1, most=10_000)


@dataclass(frozen=True, kw_only=True)
class TuneOptions(Options):
    """The budget of a search. `steps` or `seconds` is that of each trial."""

    trials: int | None = setting(
        None, "Trials in all. Default: 30, unless minutes is given.", least=1
    )
    minutes: float | None = setting(None, "Start no trial after this long.", above=0)
    seeds: int = setting(
        3, "Fresh seeds on which the winner meets the defaults.", least=2, most=10_000
    )


@dataclass(frozen=True, kw_only=True)
class ResumeOptions(EnvOptions):
    """What can be given when a run goes on."""

    steps: int | None = setting(None, "A new total of steps, to extend the run.", least=1)
    encoder: Callable[..., Any] | None = setting(None, "The policy's own encoder: file.py:Name.")
    algorithm: Callable[..., Any] | None = setting(None, "The run's own algorithm: file.py:Class.")
    baseline: Callable[..., Any] | None = setting(None, "Your own rule, to score beside the agent.")
    ray: str | None = setting(None, _RAY)

    def for_runs(self) -> dict[str, Any]:
        """Return the values that take the place of a run's recorded `Options`."""
        own = ("steps", "encoder", "algorithm")
        return {name: value for name, value in self.values().items() if name not in own}


@dataclass(frozen=True, kw_only=True)
class PlayOptions(Command, EnvOptions):
    """Which episodes an agent plays, and under what command."""

    episodes: int = setting(100, "Episodes to play.", least=1, most=10_000_000)
    seed: int = setting(0, "Chooses the episodes.", least=0)


@dataclass(frozen=True, kw_only=True)
class WatchOptions(PlayOptions):
    """How to show an agent."""

    episodes: int = setting(3, "Episodes to play.", least=1, most=10_000)
    video: str | None = setting(None, "Write this MP4 or GIF file, in place of opening a window.")


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions(PlayOptions):
    """How to score an agent. None of its episodes is ever used in training."""

    deterministic: bool | None = setting(
        None, "Take the likeliest action, or sample. Default: as the agent does."
    )
