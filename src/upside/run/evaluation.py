"""Scoring a trained agent."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from upside.core.errors import UsageError
from upside.core.options import EnvOptions, EvaluationOptions
from upside.core.reports import Evaluation
from upside.envs.source import Source, resolve
from upside.envs.task import Task
from upside.run.agent import Agent
from upside.run.judge import Judge, evaluation_seeds
from upside.store.folder import RUN, RunFolder
from upside.store.trust import is_trusted

_LANES = 16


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


def recorded_environment(agent: Agent, options: EnvOptions) -> tuple[str, EnvOptions]:
    """Return the environment of an agent's run, and the options with its arguments filled in."""
    if agent.folder is None or not (agent.folder / RUN).exists():
        raise UsageError("name the environment: this agent has no run that records one")
    recorded = RunFolder(agent.folder).description()["environment"]
    if recorded["reference"] is None:
        raise UsageError(f"{recorded['name']} was made from Python objects, so give it again")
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
        env, options = recorded_environment(agent, options)
    with Task(resolve(env, options), agent.codec.perception, options) as task:
        task.adopt(agent.codec)
        yield task


def evaluate(agent: Agent, env: Any, options: EvaluationOptions) -> Evaluation:
    policy = agent.commanded(options.desired_return, options.horizon)
    deterministic = agent.deterministic if options.deterministic is None else options.deterministic
    with task_for(agent, env, options) as task:
        lanes = min(_LANES, options.episodes)
        if options.episodes > _LANES or options.workers:
            task.measure()
            task.hire(lanes, int(options.episodes * task.cost.length))
        seeds = evaluation_seeds(options.episodes, options.seed)
        return Judge(task, lanes).play(policy, seeds, not deterministic)
