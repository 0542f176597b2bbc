"""The functions that Python programs and the command line call."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

from upside.agent import Agent, load
from upside.core.errors import UpsideWarning, UsageError
from upside.core.machine import explaining_memory_errors
from upside.core.options import (
    EnvOptions,
    EvaluationOptions,
    Options,
    PlayOptions,
    ResumeOptions,
    WatchOptions,
)
from upside.core.protocols import Perception
from upside.core.reports import Evaluation, Finished, Report, Sweep, cut_remark
from upside.datasets.minari_files import check_writable
from upside.envs.loading import load_object
from upside.envs.source import resolve
from upside.evaluation import recording, saved, watching
from upside.evaluation.playing import Commanded, Rule
from upside.report.text import verdict_text
from upside.report.views import View, best_view
from upside.storage.files import output_file, write_bytes
from upside.storage.folder import is_study
from upside.task.task import Task
from upside.training.interrupts import orderly_termination
from upside.training.launch import training
from upside.training.presets import Named
from upside.training.resuming import resuming

Place = str | os.PathLike[str]


def follow(reports: Generator[Report], view: View) -> Finished:
    """Show a run to its end."""
    with (
        explaining_memory_errors(),
        orderly_termination(),
        contextlib.closing(view),
        contextlib.closing(reports),
    ):
        for report in reports:
            try:
                view.show(report)
            except BaseException as failure:  # such as Ctrl-C, or a closed pipe
                reports.throw(failure)
    assert isinstance(report, Finished)
    return report


def with_objects(options: Mapping[str, Any]) -> dict[str, Any]:
    """Load the options that name code as "file.py:name"."""
    named = {
        k: v
        for k, v in options.items()
        if k in ("baseline", "encoder", "algorithm") and isinstance(v, str)
    }
    return {**options, **{name: load_object(reference) for name, reference in named.items()}}


def _trained(reports: Generator[Report], progress: bool) -> Agent:
    view = best_view() if progress else View()
    finished = follow(reports, view)
    try:
        view.say(verdict_text(finished.verdict))
    except BaseException as failure:
        failure.agent = finished.agent  # type: ignore[attr-defined]
        raise
    return finished.agent


def _agent(agent: Agent | Place) -> Agent:
    return agent if isinstance(agent, Agent) else load(agent)


def _noting_cuts(result: Evaluation) -> Evaluation:
    for remark in cut_remark(result):
        warnings.warn(remark, UpsideWarning, stacklevel=3)
    return result


def train(
    env: Any = None,
    algorithm: Named | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    progress: bool = True,
    **options: Any,
) -> Agent:
    """Train an agent, and return it with its `verdict`.

    Args:
        env: A Gymnasium id, "module:id", "file.py:Name", a function or class that makes an
            environment, an instance, a vector environment, or a compiled `Env`. It may be left
            out to learn from `data` alone.
        algorithm: A name, which takes the environment's preset if there is one, or an instance
            such as `PPO(gamma=0.97)`, which is used as given. Your own may also be given as a
            class or as "file.py:Class". By default "auto", which chooses one and its settings.
        settings: Changes to the algorithm's settings, like `--set`.
        progress: Whether to show progress and the verdict.
        **options: The fields of `upside.Options`: `steps`, `seed`, `out`, `until`, `data`,
            `delay_rewards`, `max_episode_steps`, `env_kwargs`, `compiled`, `baseline`,
            `start_from` and others.

    An exception that ends a run early has the agent so far as its `agent`.
    """
    if "seeds" in options:
        raise UsageError("for several seeds, call upside.compare(env, [algorithm], seeds=...)")
    return _trained(
        training(env, algorithm, settings or {}, Options(**with_objects(options))), progress
    )


def resume(run: Place, env: Any = None, *, progress: bool = True, **options: Any) -> Agent:
    """Go on with a run in its own folder, to the end that it would have had.

    Args:
        run: The folder.
        env: Named in any way that `train` takes. By default, the one that the run recorded.
        progress: Whether to show progress and the verdict.
        **options: `steps` for a new total, `workers`, `baseline`; `encoder` and `algorithm` if they
            are your own; and `env_kwargs` for the secrets and objects that the run does not store.
    """
    if is_study(run):
        raise UsageError(
            f"{run} is a study. Go on with it by upside.resume_study, or repeat the call."
        )
    return _trained(resuming(run, env, ResumeOptions(**with_objects(options))), progress)


def evaluate(agent: Agent | Place, env: Any = None, **options: Any) -> Evaluation:
    """Play fresh episodes in the real environment, and return their undiscounted returns.

    Args:
        agent: An agent, or the folder of its run.
        env: Named in any way that `train` takes. By default, the one that the run recorded.
        **options: The fields of `upside.EvaluationOptions`: `episodes`, `seed`, `desired_return`,
            `desired`, `horizon`, `deterministic`, `env_kwargs` and others.
    """
    chosen = EvaluationOptions(**options)
    return _noting_cuts(saved.evaluations(_agent(agent), env, chosen, [chosen])[0])


def sweep(
    agent: Agent | Place,
    env: Any = None,
    *,
    of: str = "return",
    asked: Sequence[float] | None = None,
    **options: Any,
) -> Sweep:
    """Ask a UDRL agent for a series of returns, or of values `of` an info metric, and score each.

    By default the values that are `asked` run across the range that it has seen.
    """
    swept = saved.sweep(_agent(agent), env, EvaluationOptions(**options), of, asked)
    _noting_cuts(sum(swept.evaluations[1:], swept.evaluations[0]))
    return swept


def record(
    env: Any,
    policy: Agent | Place | Callable[..., Any],
    out: Place,
    *,
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> Evaluation:
    """Store episodes as a Minari dataset in the new folder `out`, and return their scores.

    Args:
        env: Named in any way that `train` takes. None means the one that the policy's run recorded.
        policy: An agent, the folder of its run, a rule(observation, info), or "file.py:name".
        out: A folder that does not exist, or is empty.
        settings: For a rule, `drop_keys`.
        **options: `episodes`, `seed`, `env_kwargs`, and the commands that `evaluate` takes.
    """
    chosen, folder = PlayOptions(**options), check_writable(out)
    if isinstance(policy, str) and ":" in policy and not os.path.exists(policy):
        policy = load_object(policy)
    if not callable(policy):
        agent = _agent(policy)
        with saved.task_for(agent, env, chosen) as task:
            player, name = Commanded(agent, chosen), agent.algorithm.name
            return _noting_cuts(recording.record(task, player, name, folder, chosen))
    if env is None or not chosen.is_empty:
        raise UsageError("a function needs an environment to play in, and takes no commands")
    with Task(resolve(env, chosen), Perception(**settings or {}), chosen) as task:
        name = getattr(policy, "__name__", "rule")
        return _noting_cuts(recording.record(task, Rule(policy), name, folder, chosen))


def watch(agent: Agent | Place, env: Any = None, **options: Any) -> Evaluation:
    """Show an agent in a window, or with `video="a.mp4"` or a GIF, write it to a file.

    The other options are `episodes`, `seed`, `env_kwargs`, and the commands that `evaluate` takes.
    """
    return _noting_cuts(Evaluation.of(watching.watch(_agent(agent), env, WatchOptions(**options))))


def export(agent: Agent | Place, onnx: Place, env: Any = None, **options: Any) -> int:
    """Write an agent as one ONNX file, and return the real steps on which it was checked.

    No file is written if it acts otherwise than the agent. `env` is as in `evaluate`.
    """
    from upside.exporting.model import build_model
    from upside.exporting.runner import check_model

    agent, path = _agent(agent), output_file(onnx, ".onnx")
    with saved.task_for(agent, env, EnvOptions(**options)) as task:
        data = build_model(agent).SerializeToString()
        steps = check_model(data, agent, task)
    write_bytes(path, data)
    return steps
