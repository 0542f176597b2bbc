"""Playing single episodes step by step, with an agent or with the user's own rule."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, Protocol

import numpy as np

from upside.agent import Agent
from upside.core.codec import MASK_KEY
from upside.core.commands import Command
from upside.core.errors import UsageError
from upside.core.reports import Episode, Evaluation
from upside.core.sensor import find_mask
from upside.envs.lane import EnvLane
from upside.task.task import Task


class Player(Protocol):
    def reset(self, seed: int) -> None: ...

    def act(self, observation: Any, reward: float, info: dict[str, Any]) -> Any: ...


class Commanded:
    """An agent that gets the same command in every episode."""

    def __init__(self, agent: Agent, command: Command) -> None:
        self._agent, self._policy, self.act = agent, agent.commanded(command), agent.act

    def reset(self, seed: int) -> None:
        self._agent.begin(self._policy, seed)


class Rule:
    """The user's function of (observation, info), (observation, mask) or (observation)."""

    def __init__(self, rule: Any) -> None:
        self._rule: Any = rule
        if isinstance(rule, type):
            self._rule = rule()
        self._wants = "info"
        with contextlib.suppress(ValueError):
            _, second, *_ = *inspect.signature(self._rule).parameters.values(), None, None
            if second and second.name in ("mask", MASK_KEY):
                self._wants = "mask"
            elif not second or (second.name != "info" and second.default is not second.empty):
                self._wants = "nothing"

    def reset(self, seed: int) -> None:
        if hasattr(self._rule, "reset"):
            self._rule.reset(seed)

    def act(self, observation: Any, reward: float, info: dict[str, Any]) -> Any:
        more: dict[str, list[Any]] = {"info": [info], "mask": [info.get(MASK_KEY)], "nothing": []}
        try:
            return self._rule(observation, *more[self._wants])
        except Exception as error:
            raise UsageError(
                f"your function, called as rule(observation, info), raised {error!r}"
            ) from error


class Moment(NamedTuple):
    """The environment after a reset or a step. Its arrays may change with the next."""

    lane: EnvLane
    info: dict[str, Any]  # with the mask, wherever that came from
    action: Any  # that led here; None after a reset
    finished: Episode | None


def moments(task: Task, player: Player, seeds: np.ndarray) -> Generator[Moment]:
    """Play an episode for each seed. The player sees raw observations, and acts at every step."""
    codec = dataclasses.replace(
        task.codec, perception=task.codec.perception.replace(action_repeat=1)
    )
    with contextlib.closing(task.single(codec)) as pool:
        (lane,) = pool.local
        for seed in seeds.tolist():
            lane.reset(seed)
            player.reset(seed)
            action = finished = None
            while True:
                mask, _ = find_mask(
                    lane.observation, lane.info, None if finished else lane.mask_method
                )
                info = dict(lane.info) if mask is None else {**lane.info, MASK_KEY: mask}
                yield Moment(lane, info, action, finished)
                if finished:
                    break
                action = player.act(lane.observation, lane.reward if lane.steps else 0.0, info)
                finished = lane.step(action)


def play_rule(task: Task, rule: Callable[..., Any], seeds: np.ndarray) -> Evaluation:
    return Evaluation.of([m.finished for m in moments(task, Rule(rule), seeds) if m.finished])
