"""Everything that decides a run's result, settled once before the trainer starts."""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass
from typing import Any, NamedTuple

from upside.agent import algorithm_from_json, algorithm_to_json
from upside.collect.acting import RandomPolicy
from upside.core.codec import Codec
from upside.core.experience import Episodes
from upside.core.options import Options, ResumeOptions
from upside.core.protocols import Algorithm, Env
from upside.envs.compiled.classic import stand_in
from upside.evaluation.evaluator import EPISODES, LANES, Evaluator, evaluation_seeds
from upside.task.placement import Placement
from upside.task.task import Task

_RECORDED = (
    "seed",
    "seconds",
    "until",
    "delay_rewards",
    "compiled",
    "eval_episodes",
    "tensorboard",
    "device",
)
_PATHS = ("data", "start_from")


class Explanation(NamedTuple):
    """Why `auto` chose as it did, and the command that needs no choice."""

    reasons: str
    command: str


@dataclass(frozen=True)
class Configuration:
    algorithm: Algorithm[Any]
    budget: int  # in steps; a first guess where the options give it in seconds
    preset: str | None
    codec: Codec
    options: Options
    compiled: Env | None  # what training runs on, if not on lanes
    live: bool = True  # false where logs stand in for the environment, and nothing is scored
    auto: Explanation | None = None

    def to_json(self) -> dict[str, Any]:
        values = self.options.values()
        paths = {n: os.path.abspath(p) for n in _PATHS if (p := values[n]) and os.path.exists(p)}
        options = {name: values[name] for name in (*_PATHS, *_RECORDED)} | paths
        return algorithm_to_json(self.algorithm) | {
            "preset": self.preset,
            "auto": self.auto and self.auto._asdict(),
            "options": {"steps": self.budget} | options,
            "collector": "compiled" if self.compiled else "host",
            "codec": self.codec.to_json(),
        }

    @classmethod
    def from_json(cls, data: dict[str, Any], given: ResumeOptions) -> Configuration:
        """Read a run's record. `compiled` is left for the task to fill in."""
        algorithm = algorithm_from_json(data, given.encoder, given.algorithm)
        options = Options(**data["options"] | {"compiled": data["collector"] == "compiled"})
        if given.steps is not None:
            options = options.replace(steps=given.steps, seconds=None)
        codec = Codec.from_json(data["codec"])
        return cls(algorithm, options.steps or 0, data["preset"], codec, options, None)


def compiled_env(task: Task, algorithm: Algorithm[Any], options: Options) -> Env | None:
    """Return the compiled environment to train on: the user's own, or our copy of theirs."""
    if not options.compiled or options.ray or algorithm.spans_steps:
        return None
    return task.compiled or copy_of(task)


def copy_of(task: Task) -> Env | None:
    return None if task.source.customised else stand_in(task.source.id)


def place(task: Task, lanes: int, budget: int, options: Options, compiled: bool) -> Placement:
    """Start the processes of a run. Beside a compiled loop, they play only the final score."""
    scoring = int(EPISODES * task.cost.length)
    if compiled:
        return Placement(task, LANES, scoring)
    return Placement(task, lanes, budget + scoring, options.ray)


def with_room_for_episodes(task: Task, algorithm: Algorithm[Any]) -> Codec:
    """Size a compiled loop's arrays for whole episodes, where no time limit does."""
    codec = task.codec
    if codec.limited or not isinstance(algorithm.plan(codec.spec), Episodes):
        return codec
    with task.accounts.spending("probing"):
        played = Evaluator(task, task.single).play(
            RandomPolicy(codec.spec), evaluation_seeds(LANES, seed=1), sampling=True
        )
    longest = int(played.lengths.max(where=played.lengths < codec.cut_at, initial=0))
    return dataclasses.replace(codec, limit=max(codec.limit, 2 * longest))
