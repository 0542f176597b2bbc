"""Setting a run up, anew or from its folder."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Generator, Mapping
from typing import Any

from upside.agent import algorithm_from_json, settings_to_json
from upside.backend import prepare_jax
from upside.core.codec import Codec
from upside.core.errors import UsageError
from upside.core.experience import Trajectory
from upside.core.options import Options, ResumeOptions
from upside.core.protocols import Algorithm
from upside.core.reports import Report
from upside.datasets.dataset import Dataset, Playback
from upside.datasets.experience import experience_of
from upside.datasets.opening import open_logs
from upside.envs.compiled.classic import stand_in
from upside.envs.probe import fingerprint
from upside.envs.source import Source, resolve
from upside.evaluation.evaluator import evaluation_seeds
from upside.evaluation.playing import play_rule
from upside.evaluation.saved import describe_environment, recorded_environment
from upside.storage import trust
from upside.storage.files import reading
from upside.storage.folder import RUN, RunFolder, summary_writer, versions
from upside.task.task import Task
from upside.training.footprint import check_memory
from upside.training.presets import Choice, choose
from upside.training.trainer import Trainer

Reports = Generator[Report, None, None]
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


def training(
    env: Any, algorithm: str | Algorithm[Any] | None, changes: Mapping[str, Any], options: Options
) -> Reports:
    """Train, yielding reports. The last is `Finished`. Closing the generator ends the run."""
    folder = RunFolder(options.out) if options.out is not None else None
    _check(env, options, folder)
    source = Source(str(options.data), None) if env is None else resolve(env, options)
    choice = choose(algorithm, changes, source, options)
    dataset = None
    if env is None:
        dataset, choice = open_logs(source.name, None), choice._replace(steps=0)
        source, options = _playback(dataset, options)
    prepare_jax()
    with contextlib.ExitStack() as stack:
        task = stack.enter_context(Task(source, choice.algorithm, options, options.delay_rewards))
        compiled = task.compiled is not None or stand_in(source.id) is not None
        check_memory(
            choice.algorithm.with_lanes(task.fixed_lanes) if task.fixed_lanes else choice.algorithm,
            task.codec.spec,
            compiled=compiled and options.compiled and not choice.algorithm.spans_steps,
            workers=options.workers or 0,
        )
        dataset = dataset or (open_logs(options.data, task.codec) if options.data else None)
        if env is None and dataset:
            # The probe would meet a bad row of the first episode without naming its line.
            experience_of(dataset._replace(episodes=dataset.episodes[:1]), task.codec)
        with task.calibrating():
            trainer = Trainer(task, choice, options, folder, live=env is not None)
        logs = _logs(dataset, task)
        if options.baseline:
            play_rule(task, options.baseline, evaluation_seeds(1))  # better to fail now than after
        if folder:
            stack.enter_context(folder.writing())
            folder.check_free()
            folder.describe(_description(trainer))
        yield from trainer.run(lambda: logs)


def _check(env: Any, options: Options, folder: RunFolder | None) -> None:
    if env is None and (not options.data or options.steps or options.seconds or options.baseline):
        raise UsageError(
            "name an environment. Only learning from data alone, with 0 steps, needs none."
        )
    if options.steps == 0 and not options.data:
        raise UsageError("steps must be at least 1, unless data is given to learn from")
    if options.steps is not None and options.seconds:
        raise UsageError("give the budget in steps or in seconds, not both")
    if folder:
        folder.check_free()
    if options.tensorboard:
        if folder is None:
            raise UsageError("tensorboard needs a folder to write to: give out as well")
        summary_writer()


def _playback(dataset: Dataset, options: Options) -> tuple[Source, Options]:
    """Let logs stand in for the environment that is not there."""
    limit = options.max_episode_steps or max(len(each.rewards) for each in dataset.episodes)
    source = Source(dataset.name, functools.partial(Playback, dataset))
    return source, options.replace(max_episode_steps=limit, workers=0)


def _logs(dataset: Dataset | None, task: Task) -> Trajectory | None:
    if dataset is None:
        return None
    logs, tally = experience_of(dataset, task.codec)
    task.notes.append(
        f"Learning from {tally.episodes:,} logged episodes: {int(tally.lengths):,} steps, with a "
        f"mean return of {tally.returns / tally.episodes:,.6g}."
    )
    return logs


def _description(trainer: Trainer) -> dict[str, Any]:
    options = trainer.options
    environment = describe_environment(trainer.task.source, options)
    trust.remember(environment)
    data = options.data and (
        os.path.abspath(options.data) if os.path.exists(options.data) else options.data
    )
    return {
        "environment": environment,
        "algorithm": trainer.algorithm.name,
        "preset": trainer.preset,
        "settings": settings_to_json(trainer.algorithm),
        "options": {"steps": trainer.budget, "data": data}
        | {n: getattr(options, n) for n in _RECORDED},
        "collector": "compiled" if trainer.compiled else "host",
        "codec": trainer.task.codec.to_json(),
    }


def resuming(run: str | os.PathLike[str], env: Any, given: ResumeOptions) -> Reports:
    """Go on with a run in its own folder, yielding reports as `training` does."""
    folder = RunFolder(run)
    folder.description()
    with contextlib.ExitStack() as stack:
        stack.enter_context(folder.writing())
        description = folder.description()
        with reading(folder.path / RUN):
            algorithm = algorithm_from_json(
                description["algorithm"], description["settings"], given.encoder
            )
            codec, recorded = Codec.from_json(description["codec"]), description["options"]
            compiled = description["collector"] == "compiled"
            options = Options(**recorded | {"compiled": compiled, "out": folder.shown})
        budget = options.steps or 0
        if given.steps is not None:
            budget, options = given.steps, options.replace(seconds=None)
        opening = given.replace(max_episode_steps=description["environment"]["max_episode_steps"])
        if env is None:
            env, opening = recorded_environment(folder.path, opening)
        options = options.replace(**opening.for_runs())
        prepare_jax()
        task = stack.enter_context(
            Task(resolve(env, options), algorithm, options, options.delay_rewards)
        )
        task.measure()
        task.adopt(codec)
        task.codec = codec
        trainer = Trainer(task, Choice(algorithm, budget, description["preset"]), options, folder)
        if trainer.algorithm != algorithm or bool(trainer.compiled) != compiled:
            raise UsageError(f"give {task.source.name} in the form that this run was trained on")
        check_memory(algorithm, codec.spec, compiled=compiled)
        task.notes += _doubts(trainer, description)

        def logs() -> Trajectory | None:
            """Needed only by a run that was stopped before its first checkpoint."""
            return _logs(open_logs(options.data, codec) if options.data else None, task)

        def record_budget() -> None:
            limits = {name: getattr(trainer.options, name) for name in ("seconds", "until")}
            folder.describe(description | {"options": recorded | limits | {"steps": budget}})

        yield from trainer.run(logs, record_budget)


def _doubts(trainer: Trainer, description: dict[str, Any]) -> list[str]:
    """Say why the run may not go on as it would have."""
    task, reasons = trainer.task, []
    if changed := [
        name for name, now in versions().items() if description["versions"].get(name) != now
    ]:
        reasons.append(f"the version of {' and '.join(changed)} has changed")
    if (
        not (trainer.compiled or task.is_vector)
        and len({fingerprint(task.make, task.codec) for _ in range(2)}) > 1
    ):
        reasons.append(f"a seed does not fix the episodes of {task.source.name}")
    return [f"The continuation is not exact, since {reason}." for reason in reasons]
