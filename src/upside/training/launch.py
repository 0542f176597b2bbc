"""Setting a run up: name the environment, probe it, settle the configuration, start the trainer."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Generator, Mapping
from typing import Any

from upside.backend import prepare_jax
from upside.core.errors import UsageError
from upside.core.experience import Trajectory
from upside.core.options import Options
from upside.core.reports import Report
from upside.core.spaces import lies_within
from upside.datasets.dataset import Dataset, Playback
from upside.datasets.experience import experience_of
from upside.datasets.opening import open_logs
from upside.envs.source import Source, resolve
from upside.evaluation.evaluator import evaluation_seeds
from upside.evaluation.playing import Rule, moments
from upside.evaluation.saved import changes_since, recorded_environment
from upside.storage import trust
from upside.storage.folder import RunFolder, summary_writer
from upside.task.placement import MOST_PROCESSES, Placement
from upside.task.probe import steps_for
from upside.task.record import record_of
from upside.task.survey import Survey
from upside.task.task import Task
from upside.training import auto
from upside.training.configuration import (
    Configuration,
    Explanation,
    compiled_env,
    copy_of,
    place,
    with_room_for_episodes,
)
from upside.training.footprint import check_memory
from upside.training.presets import Choice, Named, choose
from upside.training.trainer import Trainer
from upside.training.warm_start import WarmStart

Reports = Generator[Report]
_BASELINE_TRIAL = 20  # steps


def training(
    env: Any, algorithm: Named | None, changes: Mapping[str, Any], options: Options
) -> Reports:
    """Train, yielding reports. The last is `Finished`. Closing the generator ends the run."""
    folder = RunFolder(options.out) if options.out is not None else None
    start = WarmStart.open(options.start_from, algorithm, changes) if options.start_from else None
    if start:
        algorithm = start.settings(algorithm)
        if env is None and _needs_environment(options):
            env, options = recorded_environment(start.agent.folder, options)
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
        choice = auto.with_perception(choice, task)
        task.codec = dataclasses.replace(task.codec, perception=choice.algorithm.perception)
        _check_fit(task, choice, options, start)
        dataset = dataset or (open_logs(options.data, task.codec) if options.data else None)
        if env is None and dataset:
            # The probe would meet a bad row of the first episode without naming its line.
            experience_of(dataset._replace(episodes=dataset.episodes[:1]), task.codec)
        configuration, placement = _configure(task, choice, options, start, live=env is not None)
        trainer, logs = Trainer(task, configuration, placement, folder), logs_of(dataset, task)
        if folder:
            stack.enter_context(folder.writing())
            folder.check_free()
            trust.remember(record := record_of(task, folder.path))
            folder.describe({"environment": record} | configuration.to_json())
        yield from trainer.begin(start, logs)


def _needs_environment(options: Options) -> bool:
    return bool(not options.data or options.steps or options.seconds or options.baseline)


def _check(env: Any, options: Options, folder: RunFolder | None) -> None:
    if env is None and _needs_environment(options):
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


def _check_fit(task: Task, choice: Choice, options: Options, start: WarmStart | None) -> None:
    """Refuse what cannot run, before the environment takes a step."""
    algorithm, spec = choice.algorithm, task.codec.spec
    if start:
        task.check_spaces(start.agent.codec)
    check_memory(
        algorithm.with_lanes(task.fixed_lanes) if task.fixed_lanes else algorithm,
        spec,
        compiled=compiled_env(task, algorithm, options) is not None,
        workers=options.workers or 0,
    )
    if start:
        start.check(algorithm, spec)


def _configure(
    task: Task, choice: Choice, options: Options, start: WarmStart | None, live: bool
) -> tuple[Configuration, Placement]:
    budget = choice.steps
    probed = task.probe(steps_for(budget if live else 2**31), plain=not live or bool(copy_of(task)))
    task.codec = start.codec(probed) if start else probed
    survey = Survey(task, budget) if auto.needs_survey(choice) else None
    choice = auto.settled(choice, task, options, survey)
    if survey:
        _check_fit(task, choice, options, start)
    algorithm, budget, preset, *_ = choice
    explanation = None
    if choice.reasons:
        explanation = Explanation(
            " ".join(choice.reasons), auto.explicit_command(choice, task, options)
        )
        task.notes[:0] = [explanation.reasons, f"The same without auto: {explanation.command}"]
    compiled = compiled_env(task, algorithm, options)
    if compiled:
        task.codec = with_room_for_episodes(task, algorithm)
    if start and (changed := changes_since(start.agent, task)):
        task.notes.append(f"Starting from {start.shown}. Note that {changed}.")
    if start and not lies_within(probed.action_space, task.codec.action_space):
        task.notes.append(f"Actions stay within {task.codec.action_space}, as in {start.shown}.")
    if options.baseline:
        _try_baseline(task, options.baseline)

    wanted = lanes = algorithm.plan(task.codec.spec).lanes
    if task.traits.shared and not options.workers:
        lanes = min(lanes, MOST_PROCESSES)
    placement = place(task, lanes, budget, options, compiled is not None)
    if not compiled and placement.lanes != wanted:
        algorithm = algorithm.with_lanes(placement.lanes)
        task.notes.append(f"n_envs is {placement.lanes}, as the environment requires.")
    return Configuration(
        algorithm, budget, preset, task.codec, options, compiled, live, explanation
    ), placement


def _try_baseline(task: Task, rule: Any) -> None:
    """Let a rule that is going to fail do so before training, not after."""
    playing = moments(task, Rule(rule), evaluation_seeds(1))
    with task.accounts.spending("probing"), contextlib.closing(playing):
        list(itertools.islice(playing, _BASELINE_TRIAL))


def _playback(dataset: Dataset, options: Options) -> tuple[Source, Options]:
    """Let logs stand in for the environment that is not there."""
    limit = options.max_episode_steps or max(len(each.rewards) for each in dataset.episodes)
    source = Source(dataset.name, functools.partial(Playback, dataset))
    return source, options.replace(max_episode_steps=limit, workers=0)


def logs_of(dataset: Dataset | None, task: Task) -> Trajectory | None:
    if dataset is None:
        return None
    logs, tally = experience_of(dataset, task.codec)
    task.notes.append(
        f"Learning from {tally.episodes:,} logged episodes: {int(tally.lengths):,} steps, with a "
        f"mean return of {tally.returns / tally.episodes:,.6g}."
    )
    return logs
