"""Searching an algorithm's settings with Optuna, in trials that may be pruned."""

from __future__ import annotations

import json
import math
import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import Any

from upside.core.errors import UpsideError, import_extra
from upside.report.text import number
from upside.storage import files
from upside.storage.ownership import JOURNAL, STUDY
from upside.study.conditions import Conditions
from upside.study.entrants import Kind
from upside.study.executors import Executor, Say
from upside.study.jobs import Job, JobResult
from upside.study.spaces import SPACES

_RUNGS = (0.2, 0.5, math.inf)  # shares of the budget at which a trial may be pruned
_FIRST_TRIAL_SEED = 1_000_000  # far from the seeds that confirm the winner
_RANDOM_TRIALS = 6


class _Journal:
    """Optuna's journal file, mended if it is torn. The study's lock keeps other writers out."""

    def __init__(self, path: Path) -> None:
        self._path, self._logs = path, files.read_lines(path) if path.exists() else []
        files.write_lines(path, self._logs)

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        return self._logs[log_number_from:]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        files.append_lines(self._path, logs)
        self._logs += json.loads(files.to_json(logs))


def _plain(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, tuple) else value


class Search:
    """The trials of a study's folder. Each runs in `scratch`, and leaves only its score."""

    def __init__(
        self,
        conditions: Conditions,
        algorithm: Kind,
        changes: dict[str, Any],
        root: Path,
        scratch: Path,
    ) -> None:
        self._optuna = optuna = import_extra("optuna", "tune", "Tuning")
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._conditions, self._algorithm, self._changes = conditions, algorithm, changes
        self._root, self._scratch, self._states = root, scratch, optuna.trial.TrialState
        start = conditions.choice(algorithm, changes).algorithm.values()
        self.defaults = {
            name: _plain(start[name]) for name in SPACES[algorithm.name] if name not in changes
        }
        self._space = {
            name: self._distribution(SPACES[algorithm.name][name], own)
            for name, own in self.defaults.items()
        }
        journal = _Journal(root / JOURNAL)
        with files.reading(root / JOURNAL):
            self._study = study = optuna.create_study(
                storage=optuna.storages.journal.JournalStorage(journal),
                study_name="tune",
                direction="maximize",
                pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
                load_if_exists=True,
            )
        seed = (conditions.options.seed + len(study.trials)) % 2**32
        study.sampler = optuna.samplers.TPESampler(
            seed=seed, n_startup_trials=_RANDOM_TRIALS, constant_liar=True
        )
        if not study.trials:
            study.enqueue_trial(self.defaults)
        for trial in study.trials:  # the defaults that widened them may have changed since
            self._space |= {k: v for k, v in trial.distributions.items() if k in self._space}
        for interrupted in study.get_trials(states=[self._states.RUNNING]):
            study.enqueue_trial(
                interrupted.system_attrs.get("fixed_params") or self._settings(interrupted)
            )
            study.tell(interrupted.number, state=self._states.FAIL)

    def run(self, pool: Executor, plan: dict[str, Any], say: Say) -> None:
        """Keep every slot busy until the trials or the minutes are used up."""
        running: dict[Future[JobResult], tuple[Any, int]] = {}
        start = time.perf_counter() - plan.get("seconds", 0.0)

        def in_time() -> bool:
            return time.perf_counter() - start < 60 * (plan["minutes"] or math.inf)

        give_up_at = len(self._failures()) + _RANDOM_TRIALS
        while self._completed() or len(self._failures()) < give_up_at:
            while (
                len(running) < pool.slots
                and (in_time() or not self._count())
                and self._count() < (plan["trials"] or math.inf)
            ):
                trial = self._study.ask(self._space)
                running[pool.submit(self._job(trial, 0))] = trial, 0
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                (trial, rung), result = running.pop(future), future.result()
                if self._goes_on(trial, rung, result, in_time()):
                    running[pool.submit(self._job(trial, rung + 1))] = trial, rung + 1
                else:
                    say(self._end(trial, result))
            files.write_json(self._root / STUDY, plan | {"seconds": time.perf_counter() - start})

    def best(self) -> tuple[int, dict[str, Any]]:
        """Return the number and the settings of the trial with the highest score."""
        if not self._completed():
            raise UpsideError(f"no trial finished. The first failed with: {self._failures()[0]}")
        trial = max(self._completed(), key=lambda trial: trial.value)
        return trial.number, self._settings(trial)

    def trials(self) -> list[dict[str, Any]]:
        return [
            {
                "number": trial.number,
                "state": trial.state.name.lower(),
                "score": trial.value if trial.state == self._states.COMPLETE else None,
                "settings": self._settings(trial),
            }
            for trial in self._study.trials
        ]

    def _distribution(self, allowed: Any, default: Any) -> Any:
        """Widen a part of the space so that it holds the default."""
        kinds = self._optuna.distributions
        if isinstance(allowed, list):
            return kinds.CategoricalDistribution(list(dict.fromkeys([*allowed, default])))
        return kinds.FloatDistribution(
            min(allowed[0], default), max(allowed[1], default), log=default > 0
        )

    def _settings(self, trial: Any) -> dict[str, Any]:
        """Take only what is searched: a journal from someone else may name code to import."""
        return {name: value for name, value in trial.params.items() if name in self._space}

    def _job(self, trial: Any, rung: int) -> Job:
        seed = (_FIRST_TRIAL_SEED + self._conditions.options.seed + trial.number) % 2**32
        changes, folder = self._changes | self._settings(trial), self._scratch / str(trial.number)
        job = self._conditions.job(self._algorithm, changes, seed, folder, episodes=2)
        return job._replace(pause_at=_RUNGS[rung], trial=True)

    def _goes_on(self, trial: Any, rung: int, result: JobResult, in_time: bool) -> bool:
        if result.failure or result.finished:
            return False
        if result.score is not None:
            trial.report(result.score, rung)
        return not trial.should_prune() and bool(in_time or rung or not self._completed())

    def _end(self, trial: Any, result: JobResult) -> str:
        """Record how a trial ended, and return a line that says so."""
        if result.failure:
            trial.set_user_attr("failure", result.failure)
            state, text = self._states.FAIL, f"failed: {result.failure}"
        elif result.finished:
            state, text = self._states.COMPLETE, f"mean return {number(result.score or 0)}"
        else:
            state, text = self._states.PRUNED, f"pruned at {result.share:.0%} of its budget"
        self._study.tell(trial, result.score if result.finished else None, state)
        files.remove(self._scratch / str(trial.number))
        settings = (
            f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}"
            for name, value in self._settings(trial).items()
        )
        return f"trial {trial.number}: {text} ({' '.join(settings)})"

    def _completed(self) -> list[Any]:
        return self._study.get_trials(deepcopy=False, states=[self._states.COMPLETE])

    def _failures(self) -> list[str]:
        trials = self._study.get_trials(deepcopy=False)
        return [trial.user_attrs["failure"] for trial in trials if "failure" in trial.user_attrs]

    def _count(self) -> int:
        """Return how many trials were begun, leaving out those that an interruption cut short."""
        counted = (self._states.RUNNING, self._states.COMPLETE, self._states.PRUNED)
        return len(self._study.get_trials(deepcopy=False, states=counted)) + len(self._failures())
