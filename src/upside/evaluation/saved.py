"""Scoring a trained agent."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from upside.agent import Agent
from upside.core.commands import Command, find_metric
from upside.core.errors import UpsideWarning, UsageError
from upside.core.options import EnvOptions, EvaluationOptions
from upside.core.reports import Evaluation, Sweep
from upside.envs.source import resolve
from upside.evaluation.evaluator import LANES, Evaluator, evaluation_seeds
from upside.storage.folder import RUN, RunFolder
from upside.task.placement import MOST_PROCESSES, Placement, worth_starting
from upside.task.probe import FEWEST_STEPS, steps_for
from upside.task.record import Changes, Record, record_in, reopening
from upside.task.task import Task

_USUAL_LENGTH = 20  # steps an episode, for sizing the probe


def _record(folder: Path | None) -> Record | None:
    if folder is None or not (folder / RUN).exists():
        return None
    return record_in(RunFolder(folder).description())


def recorded_environment[Opening: EnvOptions](
    folder: Path | None, options: Opening
) -> tuple[str, Opening]:
    """Return the environment of a run, and the options with its arguments filled in."""
    if not (folder and (record := _record(folder))):
        raise UsageError("name the environment: this agent has no run that records one")
    return reopening(record, folder, options)


def changes_since(agent: Agent, task: Task) -> str | None:
    """Say how a probed task differs from the one that the agent's run recorded."""
    record = _record(agent.folder)
    return Changes.of(task, record).in_words(task.source.name) if record else None


@contextmanager
def task_for(agent: Agent, env: Any, options: EnvOptions, probing: int = 0) -> Iterator[Task]:
    """Open an environment as the agent perceives it: by default the one that it was trained on.

    It is probed for this many steps, or for a few if the run has a record to compare it with.
    """
    if env is None:
        env, options = recorded_environment(agent.folder, options)
    with Task(resolve(env, options), agent.codec.perception, options) as task:
        task.adopt(agent.codec)
        if (probing or _record(agent.folder)) and not task.spare_the_probe():
            task.probe(probing or FEWEST_STEPS)
            if changed := changes_since(agent, task):
                warnings.warn(f"{changed}.", UpsideWarning, stacklevel=5)
        yield task


def evaluations(
    agent: Agent, env: Any, options: EvaluationOptions, commands: Sequence[Command]
) -> list[Evaluation]:
    """Score an agent under each command, on the same episodes."""
    policies = list(map(agent.commanded, commands))
    deterministic = agent.deterministic if options.deterministic is None else options.deterministic
    episodes, seeds = (
        options.episodes * len(commands),
        evaluation_seeds(options.episodes, options.seed),
    )
    with task_for(agent, env, options, steps_for(episodes * _USUAL_LENGTH)) as task:
        lanes, steps = min(LANES, options.episodes), int(episodes * task.cost.length)
        if task.traits.shared and not options.workers:
            lanes = min(lanes, MOST_PROCESSES, worth_starting(task, lanes, steps))
        evaluator = Evaluator(task, lambda: Placement(task, lanes, steps).open())

        def play() -> list[Evaluation]:
            return [evaluator.play(policy, seeds, not deterministic) for policy in policies]

        results = play()
        return results if evaluator.audit() else play()


def sweep(
    agent: Agent, env: Any, options: EvaluationOptions, name: str, asked: Sequence[float] | None
) -> Sweep:
    """Ask for a series of returns, or of an info metric's values: by default, across its range."""
    agent.commanded(Command(horizon=1))  # refuses an agent that takes no commands
    metric = name if name == "return" else find_metric(name, agent.codec.info_metrics)
    values = list(asked) if asked else _round_values(*agent.ranges[metric])
    commands = [
        options.replace(desired_return=value)
        if metric == "return"
        else options.replace(desired=(options.desired or {}) | {metric: value})
        for value in values
    ]
    return Sweep(metric, list(map(float, values)), evaluations(agent, env, options, commands))


def _round_values(low: float, high: float) -> list[float]:
    """Return about eight round numbers within a range."""
    if high <= low:
        return [low]
    unit = 10.0 ** math.floor(math.log10((high - low) / 8))
    step = next(unit * size for size in (1, 2, 2.5, 5, 10) if (high - low) / (unit * size) <= 11)
    return [
        float(f"{step * i:.12g}") for i in range(math.ceil(low / step), math.floor(high / step) + 1)
    ]
