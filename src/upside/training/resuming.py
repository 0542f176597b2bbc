"""Going on with a run in its own folder, if its task is still the same."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shlex
from typing import Any

from upside.backend import prepare_jax
from upside.core.errors import UsageError
from upside.core.options import ResumeOptions
from upside.datasets.opening import open_logs
from upside.envs.source import resolve
from upside.storage import trust
from upside.storage.files import reading
from upside.storage.folder import POLICY, RESULT, RUN, RunFolder, versions
from upside.task.probe import steps_for
from upside.task.record import (
    Changes,
    Record,
    record_in,
    record_of,
    reopening,
    with_recorded_arguments,
)
from upside.task.task import Task
from upside.training.checkpoint import has_checkpoint
from upside.training.configuration import Configuration, compiled_env, copy_of, place
from upside.training.footprint import check_memory
from upside.training.launch import Reports, logs_of
from upside.training.trainer import Trainer
from upside.training.warm_start import WarmStart


def resuming(run: str | os.PathLike[str], env: Any, given: ResumeOptions) -> Reports:
    """Yield reports as `training` does."""
    folder = RunFolder(run)
    folder.description()
    with contextlib.ExitStack() as stack:
        stack.enter_context(folder.writing())
        description, from_checkpoint = folder.description(), has_checkpoint(folder)
        if not from_checkpoint and any((folder.path / name).exists() for name in (POLICY, RESULT)):
            raise UsageError(f"{folder.shown} has no checkpoint. {_new_run(folder)}")
        with reading(folder.path / RUN):
            recorded, record = Configuration.from_json(description, given), record_in(description)
        if env is None:
            env, given = reopening(record, folder.path, given)
        else:
            given = with_recorded_arguments(record, env, given)
        algorithm = recorded.algorithm
        options = recorded.options.replace(**given.for_runs(), out=folder.shown)

        prepare_jax()
        source = resolve(env, options)
        task = stack.enter_context(Task(source, algorithm, options, options.delay_rewards))
        task.check_spaces(recorded.codec)
        compiled = compiled_env(task, algorithm, options)
        check_memory(algorithm, recorded.codec.spec, compiled=options.compiled)
        task.probe(steps_for(recorded.budget), plain=bool(copy_of(task)))
        # Older records do not say whether their limit was declared.
        declared = task.codec.limited and task.codec.limit == recorded.codec.limit
        task.codec = dataclasses.replace(recorded.codec, limited=recorded.codec.limited or declared)
        _check_same_task(task, record, folder)
        lanes = algorithm.plan(task.codec.spec).lanes
        placement = place(task, lanes, recorded.budget, options, compiled is not None)
        if bool(compiled) != options.compiled:
            raise UsageError(f"give {source.name} in the form that this run was trained on")
        if not compiled and placement.lanes != lanes:
            raise UsageError(
                f"this run has {lanes} lanes, and {source.name} can now have {placement.lanes}. "
                + " ".join([*task.notes, _new_run(folder)])
            )
        task.notes += _doubts(task, description["versions"])
        if record["logs"]:  # from now on it has a task to keep to
            trust.remember(record := record_of(task, folder.path))
            folder.describe(description | {"environment": record})

        configuration = dataclasses.replace(
            recorded, codec=task.codec, options=options, compiled=compiled
        )
        trainer = Trainer(task, configuration, placement, folder)
        if from_checkpoint:
            yield from trainer.go_on()
            return
        task.notes.append("The run stopped before its first checkpoint, and starts again.")
        start = WarmStart.open(options.start_from, algorithm, {}) if options.start_from else None
        logs = logs_of(open_logs(options.data, task.codec) if options.data else None, task)
        trainer.record_budget()
        yield from trainer.begin(start, logs)


def _new_run(folder: RunFolder) -> str:
    return f"Start a new run from its policy: upside train ENV --from {shlex.quote(folder.shown)}"


def _check_same_task(task: Task, record: Record, folder: RunFolder) -> None:
    changes = Changes.of(task, record)
    if text := changes.in_words(task.source.name):
        if changes.make_another_task:
            raise UsageError(f"{text}. A run keeps to one task. {_new_run(folder)}")
        task.notes.append(f"Note that {text}.")


def _doubts(task: Task, recorded: dict[str, str]) -> list[str]:
    """Say why the run may not go on as it would have."""
    reasons, name, traits = [], task.source.name, task.traits
    if changed := [library for library, now in versions().items() if recorded.get(library) != now]:
        reasons.append(f"the version of {' and '.join(changed)} has changed")
    if not (traits.seeded and traits.repeatable):
        reasons.append(f"a seed does not fix the episodes of {name}")
    notes = [f"The continuation is not exact, since {reason}." for reason in reasons]
    if traits.memory and traits.seeded and traits.repeatable:
        notes.append(
            f"{name} keeps {traits.memory[0]} from one episode to the next, and that is not "
            "restored. If it bears on the episodes, the continuation is not exact."
        )
    return notes
