"""Suiting an algorithm's settings to a probed task, and `auto`, which picks the algorithm too."""

from __future__ import annotations

import dataclasses
import math
import shlex
from typing import Any, NamedTuple

from upside import algorithms
from upside.algorithms.ppo import PPO
from upside.buffers.off_policy import FEWEST_UPDATES_PER_STEP, OffPolicy
from upside.core.facts import Facts
from upside.core.machine import cores
from upside.core.options import Options
from upside.core.protocols import Algorithm, Perception
from upside.core.settings import shown
from upside.task.record import arguments_of
from upside.task.survey import Survey
from upside.task.task import Task
from upside.training.configuration import copy_of
from upside.training.presets import Choice, built_in

_LONGEST_SIDE = 64  # pixels
_SMALLEST_PICTURE = 32  # pixels a side, below which an image is more likely a map of cells
_MANY_STEPS = 300_000  # enough for PPO
_CHEAP_STEP, _PATIENCE = 2e-4, 600  # seconds
# The probe is the same for every budget from here up, so the explicit command repeats the run.
_FEWEST_STEPS = 20_000
_BUDGETS = {"ppo": 500_000, "dqn": 100_000, "sac": 100_000}  # where none is given, at most
_HURRIED_UPDATES = 0.5  # the share of the usual updates, where time counts and steps are cheap
_SHORT_TIME = 30  # seconds, in which a replay learner makes too few updates
# Seconds on one core of today: a multiplication, a step of PPO, and each pixel of that step.
_PRODUCT, _PPO_STEP, _PPO_PIXEL = 4.5e-11, 3e-5, 8e-8
_REPEATED = (
    "seed",
    "until",
    "max_episode_steps",
    "data",
    "eval_episodes",
    "delay_rewards",
    "compiled",
    "device",
    "workers",
)


class Road(NamedTuple):
    algorithm: str
    reason: str


def with_perception(choice: Choice, task: Task) -> Choice:
    """Let `auto` shrink large pictures, and stack two so that motion shows. It needs no probe."""
    if not choice.is_automatic or choice.given is None:
        return choice
    unchanged = dataclasses.replace(task.codec, perception=Perception(), origin=(), unit=())
    shapes = [part.shape for part in unchanged.spec.parts if part.kind == "image"]
    if len(shapes) != 1:
        return choice
    (height, width, channels), seen = shapes[0], dict[str, Any]()
    if (factor := -(-max(height, width) // _LONGEST_SIDE)) > 1:
        seen["resize"] = max(height // factor, 1), max(width // factor, 1)
    if min(height, width) >= _SMALLEST_PICTURE and channels in (1, 3) and not task.compiled:
        seen["frame_stack"] = 2
    given = seen | dict(choice.given)
    return choice._replace(algorithm=choice.algorithm.replace(**given), given=given)


def needs_survey(choice: Choice) -> bool:
    suits = type(choice.algorithm).suited is not Algorithm.suited
    return suits and choice.given is not None and choice.steps > 0


def settled(choice: Choice, task: Task, options: Options, survey: Survey | None) -> Choice:
    """Fill in what neither the user nor a preset has fixed."""
    if survey and choice.given is not None:
        if choice.is_automatic:
            return _automatic(choice, task, options, survey)
        return _suited(choice, survey.facts(choice.steps))
    if not choice.is_automatic:
        return choice
    why = "it learns from logs" if options.data else "it has settings for this family of games"
    algorithm = PPO(**choice.algorithm.values())
    return choice._replace(algorithm=algorithm, reasons=(f"auto chose ppo: {why}.",))


def _suited(choice: Choice, facts: Facts) -> Choice:
    algorithm, given = choice.algorithm, dict(choice.given or {})
    values = algorithm.suited(facts)
    if "n_envs" in given and "n_envs" in values:
        values = algorithm.replace(**values).with_lanes(given["n_envs"]).values()
    return choice._replace(algorithm=algorithm.replace(**values | given))


def _automatic(choice: Choice, task: Task, options: Options, survey: Survey) -> Choice:
    given, reasons = dict(choice.given or {}), []
    seconds = None if choice.budgeted else step_seconds(task, options)
    facts = survey.facts(choice.steps)
    road = _road(facts, options, seconds)
    if "memory" not in given and (hidden := survey.past_predicts):
        given["memory"] = True
        reasons.append(f"Earlier steps predict {hidden}, so memory is on.")
    algorithm = algorithms.named(road.algorithm)(**given)
    if seconds is not None:
        facts = survey.facts(_budget(algorithm, facts, options, seconds))
    hurried = options.until is not None if seconds is None else seconds < _CHEAP_STEP * 5
    if hurried and isinstance(algorithm, OffPolicy) and facts.budget >= _BUDGETS[road.algorithm]:
        given["updates_per_step"] = algorithm.updates_per_step * _HURRIED_UPDATES
    choice = _suited(Choice(algorithm, facts.budget, choice.preset, given), facts)
    reasons += _why_the_discount(facts)
    if seconds is not None and not options.seconds:
        total = facts.budget * (seconds + _learning_seconds(choice.algorithm, facts))
        reasons.append(
            f"Training should take {'at most ' * (options.until is not None)}{_roughly(total)}."
        )
    return choice._replace(reasons=(f"auto chose {road.algorithm}: {road.reason}.", *reasons))


def _why_the_discount(facts: Facts) -> list[str]:
    if facts.late or facts.sparse:
        return [f"Rewards are {'late' if facts.late else 'sparse'}, so it looks far ahead."]
    if facts.clocked:
        return ["The observation has a clock, so it looks far ahead."]
    return ["Steps are noisy, so it looks only a little ahead."] * facts.noisy


def step_seconds(task: Task, options: Options) -> float:
    """Return what a step costs once lanes run side by side."""
    if options.compiled and (task.compiled or copy_of(task)):
        return 0.0
    processes = 4 if task.cost.mostly_waits else min(cores(), 4)
    return task.cost.wall / (task.fixed_lanes or processes)


def _road(facts: Facts, options: Options, seconds: float | None) -> Road:
    """`seconds` is the cost of a step, which counts only where no budget is given in steps."""
    spec = facts.spec
    if options.data:
        return Road("ppo", "it learns from logs")
    if spec.images:
        return Road("ppo", "replaying images would take too long")
    if spec.discrete_sizes and spec.continuous_dims:
        return Road("ppo", "the actions are both discrete and continuous")
    name, actions = ("sac", "continuous") if spec.continuous_dims else ("dqn", "discrete")
    if seconds is None:
        ratio = algorithms.named(name)().suited(facts)["updates_per_step"]
        if ratio <= FEWEST_UPDATES_PER_STEP:
            return Road("ppo", "there are too many steps to replay in a reasonable time")
        plentiful = options.until is not None and facts.budget >= _MANY_STEPS
    else:
        plentiful = seconds < _CHEAP_STEP
    if facts.sparse and not facts.ends_early:
        return Road(name, f"the actions are {actions}, and it explores with held noise")
    if plentiful and (name == "dqn" or (options.seconds or math.inf) < _SHORT_TIME):
        return Road("ppo", "steps are plentiful, so it is the quickest")
    return Road(name, f"the actions are {actions}, and replay makes the most of each step")


def _budget(algorithm: Algorithm[Any], facts: Facts, options: Options, seconds: float) -> int:
    """Return a round number of steps that fit in the time. With `--seconds` it is a first guess."""
    if options.seconds:
        return max(int(options.seconds / (seconds + _learning_seconds(algorithm, facts))), 1)
    most = _BUDGETS["ppo" if options.until is not None else algorithm.name]
    pace = seconds + (_learning_seconds(algorithm, facts) if facts.spec.images else 0)
    rounded = (first * 10**power for power in (4, 5) for first in (2, 5, 10))
    return max((n for n in rounded if n <= most and n * pace <= _PATIENCE), default=_FEWEST_STEPS)


def _learning_seconds(algorithm: Algorithm[Any], facts: Facts) -> float:
    """Estimate the time of learning from one step."""
    if isinstance(algorithm, OffPolicy):
        return algorithm.updates_per_step * algorithm.products(facts.spec) * _PRODUCT
    return _PPO_STEP + _PPO_PIXEL * sum(map(math.prod, facts.spec.images))


def _roughly(seconds: float) -> str:
    if seconds < 45:
        return "under a minute"
    if seconds < 90:
        return "about a minute"
    return (
        f"about {seconds / 60:.0f} minutes"
        if seconds < 5400
        else f"about {seconds / 3600:.0f} hours"
    )


def changed_settings(algorithm: Algorithm[Any], task: Task, options: Options) -> dict[str, Any]:
    """Return the settings that give this algorithm by name, whatever its preset or the probe."""
    defaults, spec = type(algorithm)(), task.codec.spec
    names = {
        *built_in(algorithm.name, task.source, options)[0],
        *defaults.suited(Facts(spec, 1, 1)),
    }
    return {
        name: value
        for name, value in algorithm.values().items()
        if name in names or value != getattr(defaults, name)
    }


def explicit_command(choice: Choice, task: Task, options: Options) -> str:
    """Return the command that makes the same run without `auto`."""
    source, usual = task.source, Options()
    env = [] if source.given is None else [source.reference or "ENV"]  # logs may stand in for it
    words = ["upside", "train", *env, "--algo", choice.algorithm.name]
    words += (
        ["--seconds", f"{options.seconds:g}"] if options.seconds else ["--steps", str(choice.steps)]
    )
    for name in _REPEATED:
        if (value := getattr(options, name)) != getattr(usual, name):
            flag = name.replace("_", "-")
            words += (
                [f"--{'no-' * (not value)}{flag}"]
                if isinstance(value, bool)
                else [f"--{flag}", str(value)]
            )
    plain, objects = arguments_of(source)
    if arguments := [*(f"{k}={v!r}" for k, v in plain.items()), *(f"{k}=..." for k in objects)]:
        words += ["--env-kwargs", *arguments]
    settings = changed_settings(choice.algorithm, task, options)
    words += [
        "--set",
        *(f"{k}={'FILE:NAME' if callable(v) else shown(v)}" for k, v in settings.items()),
    ]
    return shlex.join(words)
