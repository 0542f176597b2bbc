"""Scoring a trained agent."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from upside.core.errors import UsageError
from upside.core.options import EnvOptions, EvaluationOptions
from upside.core.reports import Evaluation
from upside.envs.source import resolve
from upside.envs.task import Task
from upside.run.agent import Agent
from upside.run.judge import Judge, evaluation_seeds
from upside.store.folder import RUN, RunFolder
from upside.store.trust import is_trusted

_LANES = 16


def recorded_environment(folder: RunFolder, env: Any, options: EnvOptions) -> tuple[Any, Any]:
    """Fill in the environment that a run used, and its arguments, where none is named."""
    recorded = folder.description()["environment"]
    if env is None:
        if recorded["reference"] is None:
            raise UsageError(
                f"the run was given {recorded['name']} as a Python object. Give it again."
            )
        if not is_trusted(recorded):
            arguments = f" with the arguments {recorded['env_kwargs']}" * bool(
                recorded["env_kwargs"]
            )
            raise UsageError(
                f"this run comes from elsewhere, and opening its environment would run "
                f"{recorded['reference']}{arguments}. If you trust that, name it yourself: "
                "--env on the command line, or the argument env."
            )
    elif not (isinstance(env, str) and resolve(env, EnvOptions()).name == recorded["name"]):
        return env, options
    kept = {name: recorded[name] for name in ("env_kwargs", "max_episode_steps")}
    options = options.replace(**{k: v for k, v in kept.items() if getattr(options, k) is None})
    return recorded["reference"] if env is None else env, options


@contextmanager
def task_for(agent: Agent, env: Any, options: EnvOptions) -> Iterator[Task]:
    """Open an environment as the agent perceives it: by default the one that it was trained on."""
    if agent.folder is not None and (agent.folder / RUN).exists():
        env, options = recorded_environment(RunFolder(agent.folder), env, options)
    elif env is None:
        raise UsageError("name the environment: this agent has no run that records one")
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
