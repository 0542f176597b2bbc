"""What an upside-down agent can be asked for."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from upside.core.errors import unknown
from upside.core.experience import Tensor
from upside.core.protocols import Policy
from upside.core.settings import Settings, setting


def figure_name(name: str) -> str:
    """Spell out a figure from `info`. A bare name means its last value in the episode."""
    return name if name.endswith(("/sum", "/mean", "/last")) else f"{name}/last"


def find_figure(name: str, figures: tuple[str, ...]) -> str:
    """Return the one of an agent's figures that a name stands for."""
    fitting = [figure for figure in figures if name in (figure, figure.rpartition("/")[0])]
    if len(fitting) == 1:
        return fitting[0]
    advice = "" if figures else f"Train udrl-advantage with the setting commands={name}."
    raise unknown("command", name, [figure.removesuffix("/last") for figure in figures], advice)


@dataclass(frozen=True, kw_only=True)
class Command(Settings):
    """An order for one episode. With nothing in it, the agent does its best."""

    desired_return: float | None = setting(None, "The return that a UDRL agent is asked for.")
    desired: dict[str, float] | None = setting(None, "Figures from info that it is asked for.")
    horizon: int | None = setting(None, "The steps that it is given for its order.", least=1)

    @property
    def is_empty(self) -> bool:
        return self.desired_return is None and self.horizon is None and not self.desired

    def numbers(self, figures: tuple[str, ...]) -> list[float]:
        """Return the desired return, each of these figures, and the horizon: NaN if not given."""
        asked = {find_figure(name, figures): value for name, value in (self.desired or {}).items()}
        given = self.desired_return, *map(asked.get, figures), self.horizon
        return [math.nan if value is None else float(value) for value in given]


@runtime_checkable
class Obedient(Protocol):
    """A policy that takes commands."""

    def commanded(self, command: Tensor) -> Policy:
        """Return the policy that starts each episode with these `Command.numbers`."""

    def ranges(self) -> Tensor:
        """Return the lowest and highest that it has seen of the return, then of each figure."""
