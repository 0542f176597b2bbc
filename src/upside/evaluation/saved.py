"""Scoring a trained agent."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from upside.agent import Agent
from upside.core.commands import Command, find_metric
from upside.core.errors import UsageError
from upside.core.options import EnvOptions, EvaluationOptions
from upside.core.reports import Evaluation, Sweep
from upside.envs.source import Source, resolve
from upside.evaluation.evaluator import Evaluator, evaluation_seeds
from upside.storage.folder import RUN, RunFolder
from upside.storage.trust import is_trusted
from upside.task.task import Task

_LANES = 32
Opening = TypeVar("Opening", bound=EnvOptions)


def describe_environment(source: Source, options: EnvOptions) -> dict[str, Any]:
    """Say how to open the environment again, where plain data can."""
    # As a Python literal, since JSON would turn tuples into lists and numeric keys into text.
    reference, kwargs = source.reference, repr(options.env_kwargs) if options.env_kwargs else None
    try:
        ast.literal_eval(kwargs or "None")
    except (ValueError, SyntaxError):
        reference = kwargs = None
    limit = options.max_episode_steps
    return {
        "name": source.name,
        "reference": reference,
        "env_kwargs": kwargs,
        "max_episode_steps": limit,
    }


def recorded_environment(folder: Path | None, options: Opening) -> tuple[str, Opening]:
    """Return the environment of a run, and the options with its arguments filled in."""
    if folder is None or not (folder / RUN).exists():
        raise UsageError("name the environment: this agent has no run that records one")
    return reopening(RunFolder(folder).description()["environment"], options)


def reopening(recorded: dict[str, Any], options: Opening) -> tuple[str, Opening]:
    """Invert `describe_environment`, if the user has named that environment before."""
    if recorded["reference"] is None:
        raise UsageError(
            f"the run cannot open {recorded['name']} by itself, so give the environment"
        )
    if not is_trusted(recorded):
        arguments = f" with the arguments {recorded['env_kwargs']}" * bool(recorded["env_kwargs"])
        raise UsageError(
            "this run comes from elsewhere, and opening its environment would run "
            f"{recorded['reference']}{arguments}. If you trust that, give it yourself, with "
            "--env and --env-kwargs or the arguments of those names."
        )
    kwargs = ast.literal_eval(recorded["env_kwargs"] or "{}") | (options.env_kwargs or {})
    limit = options.max_episode_steps or recorded["max_episode_steps"]
    return recorded["reference"], options.replace(env_kwargs=kwargs, max_episode_steps=limit)


@contextmanager
def task_for(agent: Agent, env: Any, options: EnvOptions) -> Iterator[Task]:
    """Open an environment as the agent perceives it: by default the one that it was trained on."""
    if env is None:
        env, options = recorded_environment(agent.folder, options)
    with Task(resolve(env, options), agent.codec.perception, options) as task:
        task.adopt(agent.codec)
        yield task


def evaluations(
    agent: Agent, env: Any, options: EvaluationOptions, commands: Sequence[Command]
) -> list[Evaluation]:
    """Score an agent under each command, on the same episodes."""
    policies = list(map(agent.commanded, commands))
    deterministic = agent.deterministic if options.deterministic is None else options.deterministic
    with task_for(agent, env, options) as task:
        lanes, episodes = min(_LANES, options.episodes), options.episodes * len(commands)
        if not task.fixed_lanes and (episodes > 1 or options.workers):
            task.measure()
            task.hire(lanes, int(episodes * task.cost.length))
        evaluator, seeds = Evaluator(task, lanes), evaluation_seeds(options.episodes, options.seed)
        return [evaluator.play(policy, seeds, not deterministic) for policy in policies]


def sweep(
    agent: Agent, env: Any, options: EvaluationOptions, name: str, asked: Sequence[float] | None
) -> Sweep:
    """Ask for a series of returns, or of a figure's values: by default, across its range."""
    agent.commanded(Command(horizon=1))  # refuses an agent that takes no commands
    figure = name if name == "return" else find_metric(name, agent.codec.info_metrics)
    values = list(asked) if asked else _round_values(*agent.ranges[figure])
    commands = [
        options.replace(desired_return=value)
        if figure == "return"
        else options.replace(desired=(options.desired or {}) | {figure: value})
        for value in values
    ]
    return Sweep(figure, list(map(float, values)), evaluations(agent, env, options, commands))


def _round_values(low: float, high: float) -> list[float]:
    """Return about eight round numbers within a range."""
    if high <= low:
        return [low]
    unit = 10.0 ** math.floor(math.log10((high - low) / 8))
    step = next(unit * size for size in (1, 2, 2.5, 5, 10) if (high - low) / (unit * size) <= 11)
    return [
        float(f"{step * i:.12g}") for i in range(math.ceil(low / step), math.floor(high / step) + 1)
    ]
