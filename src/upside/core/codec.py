"""Everything that stands between one environment and a policy, as data that can be saved."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from gymnasium import Space

from upside.core import spaces
from upside.core.actions import ActionCodec
from upside.core.experience import Tensor
from upside.core.observations import ObservationCodec
from upside.core.protocols import Perception
from upside.core.spec import Spec

USUAL_LIMIT = 10_000  # sizes arrays and scales time where nothing declares a time limit
ENDLESS = 100_000  # steps after which such an episode is cut, or ten times the longest that ended
MASK_KEY = "action_mask"


@dataclass(frozen=True)
class RewardScale:
    """Takes an offset and an extreme unit out of the rewards that values are learned from.

    An offset changes which policy is best unless all episodes end alike, so training puts it back
    as soon as two do not.
    """

    offset: float = 0.0
    unit: float = 1.0

    def __call__(self, reward: Tensor) -> Tensor:
        return (reward - self.offset) / self.unit


def delayed(total: Tensor, terminated: Tensor, truncated: Tensor) -> tuple[Tensor, Tensor]:
    """Pay the whole return on the last step. Nothing can follow that, so it is a true ending."""
    over = terminated | truncated
    return total * over, over


@dataclass(frozen=True)
class Codec:
    """The spaces, how they are perceived, and what a probe of the environment measured."""

    observation_space: Space[Any]  # without the dropped keys
    action_space: Space[Any]
    perception: Perception = field(default_factory=Perception)
    limit: int = USUAL_LIMIT  # in the environment's own steps
    delay_rewards: bool = False
    info_metrics: tuple[str, ...] = ()
    mask_source: str | None = None
    origin: tuple[float, ...] = ()
    unit: tuple[float, ...] = ()
    rewards: RewardScale = field(default_factory=RewardScale)
    limited: bool = True  # whether `limit` was declared or given; if not, episodes may pass it

    @property
    def cut_at(self) -> int:
        """The step of the environment at which an episode is cut."""
        return self.limit if self.limited else ENDLESS

    @cached_property
    def observations(self) -> ObservationCodec:
        return ObservationCodec(self.observation_space, self.perception, self.origin, self.unit)

    @cached_property
    def actions(self) -> ActionCodec:
        return ActionCodec(self.action_space)

    @cached_property
    def spec(self) -> Spec:
        return Spec(
            self.observations.parts,
            self.perception.frame_stack,
            self.actions.discrete_sizes,
            self.actions.bounded,
            limit=-(-self.limit // self.perception.action_repeat),
            info_metrics=self.info_metrics,
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "observation_space": spaces.to_json(self.observation_space),
            "action_space": spaces.to_json(self.action_space),
            "perception": self.perception.values(),
            "limit": self.limit,
            "limited": self.limited,
            "delay_rewards": self.delay_rewards,
            "figures": self.info_metrics,
            "mask_source": self.mask_source,
            "origin": self.origin,
            "unit": self.unit,
            "rewards": dataclasses.asdict(self.rewards),
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Codec:
        return cls(
            observation_space=spaces.from_json(data["observation_space"]),
            action_space=spaces.from_json(data["action_space"]),
            perception=Perception(**data["perception"]),
            limit=data["limit"],
            delay_rewards=data["delay_rewards"],
            info_metrics=tuple(data["figures"]),
            mask_source=data["mask_source"],
            origin=tuple(data["origin"]),
            unit=tuple(data["unit"]),
            rewards=RewardScale(data["rewards"]["offset"], data["rewards"]["unit"]),
            limited=data.get("limited", data["limit"] != USUAL_LIMIT),
        )
