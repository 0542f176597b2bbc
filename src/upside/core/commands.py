"""What an upside-down agent can be asked for."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from upside.core.errors import unknown
from upside.core.experience import Tensor
from upside.core.protocols import Policy
from upside.core.settings import Settings, setting


def metric_name(name: str) -> str:
    """Spell out an info metric. A bare name means its last value in the episode."""
    return name if name.endswith(("/sum", "/mean", "/last")) else f"{name}/last"


def find_metric(name: str, info_metrics: tuple[str, ...]) -> str:
    """Return the one of an agent's info metrics that a name stands for."""
    fitting = [metric for metric in info_metrics if name in (metric, metric.rpartition("/")[0])]
    if len(fitting) == 1:
        return fitting[0]
    advice = "" if info_metrics else f"Train udrl-advantage with the setting commands={name}."
    known = [metric.removesuffix("/last") for metric in info_metrics]
    raise unknown("command", name, known, advice)


@dataclass(frozen=True, kw_only=True)
class Command(Settings):
    """What to achieve in one episode. With nothing in it, the agent does its best."""

    desired_return: float | None = setting(None, "The return that a UDRL agent is asked for.")
    desired: dict[str, float] | None = setting(None, "The info metrics that it is asked for.")
    horizon: int | None = setting(None, "The steps that it is given to meet the command.", least=1)

    @property
    def is_empty(self) -> bool:
        return self.desired_return is None and self.horizon is None and not self.desired

    def numbers(self, info_metrics: tuple[str, ...]) -> list[float]:
        """Return the desired return, each info metric, and the horizon: NaN if not given."""
        asked = {
            find_metric(name, info_metrics): value for name, value in (self.desired or {}).items()
        }
        given = self.desired_return, *map(asked.get, info_metrics), self.horizon
        return [math.nan if value is None else float(value) for value in given]


@runtime_checkable
class Commandable(Protocol):
    """A policy that takes commands."""

    def commanded(self, command: Tensor) -> Policy:
        """Return the policy that starts each episode with these `Command.numbers`."""

    def ranges(self) -> Tensor:
        """Return the lowest and highest seen: of the return, then of each info metric."""
