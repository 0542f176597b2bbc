"""`train` and `evaluate`, as Python programs and the command line call them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Generator, Mapping
from typing import Any

from upside.core.options import EvaluationOptions, Options
from upside.core.protocols import Algorithm
from upside.core.reports import Evaluation, Finished, Report
from upside.envs.source import load_object
from upside.report.text import verdict_text
from upside.report.views import View, best_view
from upside.run import evaluation
from upside.run.agent import Agent, load
from upside.run.trainer import training


def follow(reports: Generator[Report, None, None], view: View) -> Finished:
    """Show a run to its end."""
    with contextlib.closing(view), contextlib.closing(reports):
        for report in reports:
            try:
                view.show(report)
            except KeyboardInterrupt as interrupt:
                reports.throw(interrupt)
    assert isinstance(report, Finished)
    return report


def training_options(**options: Any) -> Options:
    if isinstance(options.get("baseline"), str):
        options["baseline"] = load_object(options["baseline"])
    return Options(**options)


def train(
    env: Any,
    algorithm: str | Algorithm[Any] = "ppo",
    *,
    settings: Mapping[str, Any] | None = None,
    progress: bool = True,
    **options: Any,
) -> Agent:
    """Train an agent, and return it with its `verdict`.

    Args:
        env: A Gymnasium id, "module:id", "file.py:Name", a function or class that makes an
            environment, an instance, a vector environment, or a compiled `Env`.
        algorithm: A name, which takes the environment's preset if there is one, or an instance
            such as `PPO(gamma=0.97)`, which is used as given.
        settings: Changes to the algorithm's settings, like `--set`.
        progress: Whether to show progress and the verdict.
        **options: The fields of `upside.Options`: `steps`, `seed`, `out`, `until`,
            `delay_rewards`, `max_episode_steps`, `env_kwargs`, `compiled`, `baseline` and others.
    """
    view = best_view() if progress else View()
    finished = follow(training(env, algorithm, settings or {}, training_options(**options)), view)
    view.say(verdict_text(finished.verdict))
    return finished.agent


def evaluate(agent: Agent | str | os.PathLike[str], env: Any = None, **options: Any) -> Evaluation:
    """Play fresh episodes in the real environment, and return their undiscounted returns.

    Args:
        agent: An agent, or the folder of its run.
        env: Named in any way that `train` takes. By default, the one that the run recorded.
        **options: The fields of `upside.EvaluationOptions`: `episodes`, `seed`, `desired_return`,
            `horizon`, `deterministic`, `env_kwargs` and others.
    """
    chosen = EvaluationOptions(**options)
    return evaluation.evaluate(agent if isinstance(agent, Agent) else load(agent), env, chosen)
