"""One run of a study, carried as far as asked. Since runs resume exactly, it can pause."""

from __future__ import annotations

import contextlib
import math
import pickle
import time
import traceback
from pathlib import Path
from typing import Any, NamedTuple

from upside.core.errors import UpsideError
from upside.core.options import EvaluationOptions, Options, ResumeOptions
from upside.core.reports import Finished, Progress
from upside.envs.loading import load_object
from upside.evaluation.saved import evaluations
from upside.storage.folder import RUN
from upside.training.launch import training
from upside.training.resuming import resuming
from upside.workers.main import connect

# One thread a run: results then do not depend on the cores of the machine that makes them.
ONE_THREAD = {"PJRT_NPROC": "1", "NPROC": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
_TRIAL_EPISODES = EvaluationOptions(episodes=48, seed=1)  # not those of any final score


class Job(NamedTuple):
    env: Any
    algorithm: str
    changes: dict[str, Any]
    options: Options  # with the seed, and the run's folder as `out`
    pause_at: float = math.inf  # a share of the budget
    trial: bool = False  # whether to score it on episodes of its own

    @property
    def folder(self) -> Path:
        return Path(self.options.out or "")


class Outcome(NamedTuple):
    finished: bool = False
    share: float = 0.0  # of the budget that is done
    score: float | None = None  # the training return, until it has finished
    failure: str | None = None


def perform(job: Job, seconds: float = math.inf) -> Outcome:
    """Start a run or go on with it, and pause once `job.pause_at` or this much time is reached."""
    options, deadline = job.options, time.perf_counter() + seconds
    opening = {name: getattr(options, name) for name in ("env_kwargs", "workers")}
    try:
        if (job.folder / RUN).exists():
            encoder: Any = job.changes.get("encoder")
            encoder = (
                load_object(encoder) if isinstance(encoder, str) and ":" in encoder else encoder
            )
            reports = resuming(
                job.folder,
                job.env,
                ResumeOptions(**opening, encoder=encoder, baseline=options.baseline),
            )
        else:
            reports = training(job.env, job.algorithm, job.changes, options)
        with contextlib.closing(reports):
            for report in reports:
                if not isinstance(report, Progress) or report.steps >= report.budget:
                    continue
                share = report.steps / report.budget
                if share >= job.pause_at or time.perf_counter() > deadline:
                    return Outcome(False, share, report.mean_return)
        assert isinstance(report, Finished) and report.verdict
        if not job.trial:
            return Outcome(True, 1.0, report.verdict.agent.mean)
        scoring = _TRIAL_EPISODES.replace(**opening, max_episode_steps=options.max_episode_steps)
        return Outcome(True, 1.0, evaluations(report.agent, job.env, scoring, [scoring])[0].mean)
    except (UpsideError, OSError) as error:
        return Outcome(failure=str(error))
    except Exception as error:
        return Outcome(failure="".join(traceback.format_exception(error)))


def main() -> None:
    """Be a worker that performs the jobs that it is sent."""
    channel = connect()
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            channel.send(perform(pickle.loads(channel.receive())))
