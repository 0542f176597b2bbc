"""One run of a study, carried as far as asked. Since runs resume exactly, it can pause."""

from __future__ import annotations

import contextlib
import math
import os
import time
import traceback
from pathlib import Path
from typing import Any, NamedTuple

from upside.core.errors import EnvironmentFault, UpsideError
from upside.core.machine import explaining_memory_errors
from upside.core.options import EvaluationOptions, Options, ResumeOptions
from upside.core.protocols import Algorithm
from upside.core.reports import Finished, Progress
from upside.evaluation.saved import evaluations
from upside.storage.files import remove
from upside.storage.folder import RUN, RunFolder
from upside.task.identity import Identity
from upside.task.probe import steps_for
from upside.task.record import Record
from upside.task.task import Task
from upside.training.configuration import copy_of
from upside.training.launch import Reports, training
from upside.training.resuming import resuming

_TRIAL_EPISODES = EvaluationOptions(episodes=48, seed=1)  # not those of any final score


class Job(NamedTuple):
    algorithm: type[Algorithm[Any]]
    changes: dict[str, Any]
    options: Options  # with the seed, and the run's folder as `out`, but without `env_kwargs`
    record: Record  # of the study's task, as seen from that folder
    pause_at: float = math.inf  # a share of the budget
    trial: bool = False  # whether to score it on episodes of its own

    @property
    def folder(self) -> Path:
        return Path(self.options.out or "")

    def with_options(self, **changes: Any) -> Job:
        return self._replace(options=self.options.replace(**changes))


class JobResult(NamedTuple):
    finished: bool = False
    share: float = 0.0  # of the budget that is done
    score: float | None = None  # the training return, until it has finished
    cut: int = 0  # episodes of the score that did not end
    failure: str | None = None


def probe(task: Task, budget: int | None) -> None:
    """Probe a task as a run with this budget does."""
    task.probe(steps_for(budget or Algorithm.default_steps), plain=bool(copy_of(task)))


def perform(
    job: Job, env: Any, env_kwargs: dict[str, Any] | None, seconds: float = math.inf
) -> JobResult:
    """Start a run or go on with it, and pause once `job.pause_at` or this much time is reached."""
    try:
        with explaining_memory_errors(), contextlib.chdir(os.getcwd()):
            job = job.with_options(env_kwargs=env_kwargs)
            return _advance(job, env, time.perf_counter() + seconds)
    except (UpsideError, OSError) as error:
        return JobResult(failure=str(error))
    except Exception as error:
        return JobResult(failure="".join(traceback.format_exception(error)))


def _advance(job: Job, env: Any, deadline: float) -> JobResult:
    options = job.options
    opening = {name: getattr(options, name) for name in ("env_kwargs", "workers")}
    if (job.folder / RUN).exists():
        encoder, baseline = job.changes.get("encoder"), options.baseline
        given = ResumeOptions(
            algorithm=job.algorithm, encoder=encoder, baseline=baseline, **opening
        )
        reports = resuming(job.folder, env, given)
    else:
        reports = _starting(job, env)
    with contextlib.closing(reports):
        for report in reports:
            if isinstance(report, Progress) and report.steps < report.budget:
                share = report.steps / report.budget
                if share >= job.pause_at or time.perf_counter() > deadline:
                    return JobResult(False, share, report.mean_return)
    assert isinstance(report, Finished) and report.verdict
    scored = report.verdict.agent
    if job.trial:
        report.agent.folder = None  # its record has been compared already
        scoring = _TRIAL_EPISODES.replace(**opening, max_episode_steps=options.max_episode_steps)
        (scored,) = evaluations(report.agent, env, scoring, [scoring])
    return JobResult(True, 1.0, scored.mean, scored.cut)


def _starting(job: Job, env: Any) -> Reports:
    """Train, if the run has met the study's task. It then names that as the study does.

    Its own record would name a copy: an unpickled object, or a file on another machine.
    """
    with contextlib.closing(training(env, job.algorithm, job.changes, job.options)) as reports:
        started, folder = next(reports), RunFolder(job.folder)
        description = folder.description()
        expected = Identity(**job.record["identity"])
        found = Identity(**description["environment"]["identity"])
        if not expected.behaves_like(found):
            remove(folder.path / RUN)
            raise EnvironmentFault(
                f"{job.record['name']} behaves otherwise than it did when the study began"
            )
        identity = expected._replace(behaviour=found.behaviour)  # as this entry perceives it
        folder.describe(
            description | {"environment": job.record | {"identity": identity._asdict()}}
        )
        yield started
        yield from reports
