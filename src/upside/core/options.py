"""The options of a training run, shared by the Python API and the command line."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from upside.core.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class EnvOptions(Settings):
    """How to open an environment."""

    env_kwargs: dict[str, Any] | None = setting(None, "Arguments for the environment.")
    max_episode_steps: int | None = setting(
        None, "Cut episodes here. Default: the environment's limit, or else 10,000.", least=1
    )
    workers: int | None = setting(
        None, "Extra processes that step environments. Default: as many as pay.", least=0
    )


@dataclass(frozen=True, kw_only=True)
class Options(EnvOptions):
    """Everything about a run but the environment and the algorithm."""

    steps: int | None = setting(
        None, "Environment steps to train for. Default: the preset's or the algorithm's.", least=1
    )
    seed: int = setting(0, "The same seed gives the same run.", least=0, most=2**32 - 1)
    out: str | None = setting(None, "A new folder for the run.")
    until: float | None = setting(None, "Stop once evaluation confirms this mean return.")
    delay_rewards: bool = setting(False, "Pay each episode's whole return on its last step.")
    compiled: bool = setting(True, "Train on a compiled copy of the environment if there is one.")
    baseline: Callable[..., Any] | None = setting(
        None, "Your own rule(observation, info), to score beside the agent: file.py:name."
    )
    eval_episodes: int | None = setting(
        None, "Episodes for the final score. Default: 100, fewer if they are slow.", least=2
    )
    tensorboard: bool = setting(False, "Also write the metrics for TensorBoard.")


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions(EnvOptions):
    """How to score an agent."""

    episodes: int = setting(100, "Episodes to play.", least=1, most=10_000_000)
    seed: int = setting(0, "Chooses the episodes. None is ever used in training.", least=0)
    desired_return: float | None = setting(None, "The return that a UDRL agent is asked for.")
    horizon: int | None = setting(None, "The steps that a UDRL agent is given for it.", least=1)
    deterministic: bool | None = setting(
        None, "Take the likeliest action, or sample. Default: as the agent does."
    )
