"""Searching an algorithm's settings with Optuna, and confirming the winner on fresh seeds."""

from __future__ import annotations

import dataclasses
import json
import math
import shutil
import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import Any, NamedTuple

from upside.core.errors import UpsideError, UsageError, import_extra
from upside.report.results import Study
from upside.report.text import number
from upside.storage import trust
from upside.storage.files import write_bytes, write_json
from upside.storage.folder import STUDY, RunFolder
from upside.study.comparison import Say, Setting, run_study
from upside.study.executors import Executor, executor
from upside.study.jobs import Job, Outcome
from upside.study.plan import Entrant, holding
from upside.study.spaces import SPACES

PRESET = "preset.toml"
_PAUSES = (0.2, 0.5, math.inf)  # shares of the budget at which a trial may be pruned
_FIRST_TRIAL_SEED = 1_000_000  # far from the seeds that confirm the winner
_RANDOM_TRIALS = 6


class Tuning(NamedTuple):
    """What `tune` returns."""

    settings: dict[str, Any]  # as in the preset file
    preset: Path
    improved: bool  # whether the winner's mean was above the defaults' on fresh seeds
    confirmation: Study
    trials: list[dict[str, Any]]

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {
            "preset": str(self.preset),
            "confirmation": self.confirmation.to_json(),
        }


def _plain(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, tuple) else value


class _Search:
    def __init__(
        self, setting: Setting, algorithm: str, changes: dict[str, Any], root: Path, say: Say
    ) -> None:
        self._optuna = optuna = import_extra("optuna", "tune", "Tuning")
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._setting, self._algorithm, self._changes = setting, algorithm, changes
        self._root, self._say = root, say
        start = setting.choice(algorithm, changes).algorithm.values()
        self.defaults = {
            name: _plain(start[name]) for name in SPACES[algorithm] if name not in changes
        }
        self._space = {
            name: self._distribution(SPACES[algorithm][name], own)
            for name, own in self.defaults.items()
        }
        journal = optuna.storages.journal
        for stale in root.glob("trials.log.lock*"):  # of a process that was killed
            stale.unlink()
        storage = journal.JournalStorage(journal.JournalFileBackend(str(root / "trials.log")))
        pruner = optuna.pruners.MedianPruner(n_startup_trials=2)
        self.study = optuna.create_study(
            storage=storage,
            study_name="tune",
            direction="maximize",
            pruner=pruner,
            load_if_exists=True,
        )
        seed = (setting.options.seed + len(self.study.trials)) % 2**32
        self.study.sampler = optuna.samplers.TPESampler(
            seed=seed, n_startup_trials=_RANDOM_TRIALS, constant_liar=True
        )
        if not self.study.trials:
            self.study.enqueue_trial(self.defaults)
        self._states = optuna.trial.TrialState
        for trial in self.study.get_trials(states=[self._states.RUNNING]):  # that was interrupted
            self.study.enqueue_trial(trial.params)
            self.study.tell(trial.number, state=self._states.FAIL)
        shutil.rmtree(root / "trials", ignore_errors=True)

    def _distribution(self, allowed: Any, default: Any) -> Any:
        """Widen a part of the space so that it holds the default."""
        kinds = self._optuna.distributions
        if isinstance(allowed, list):
            return kinds.CategoricalDistribution(list(dict.fromkeys([*allowed, default])))
        return kinds.FloatDistribution(
            min(allowed[0], default), max(allowed[1], default), log=default > 0
        )

    def _job(self, trial: Any, leg: int) -> Job:
        seed = (_FIRST_TRIAL_SEED + self._setting.options.seed + trial.number) % 2**32
        folder = self._root / "trials" / str(trial.number)
        job = self._setting.job(
            self._algorithm, self._changes | trial.params, seed, folder, episodes=2
        )
        return job._replace(pause_at=_PAUSES[leg], trial=True)

    def _count(self) -> int:
        """Return the trials that were begun, but for those that an interruption made us repeat."""
        trials = self.study.get_trials(deepcopy=False)
        void = (self._states.WAITING, self._states.FAIL)
        return sum(trial.state not in void or "failure" in trial.user_attrs for trial in trials)

    def _goes_on(self, trial: Any, leg: int, outcome: Outcome, in_time: bool) -> bool:
        if outcome.failure:
            trial.set_user_attr("failure", outcome.failure)
            state, said = self._states.FAIL, f"failed: {outcome.failure}"
        elif outcome.finished:
            state, said = self._states.COMPLETE, number(outcome.score or 0)
        else:
            if outcome.score is not None:
                trial.report(outcome.score, leg)
            if not trial.should_prune() and (in_time or leg or not self.completed()):
                return True
            state, said = self._states.PRUNED, f"stopped at {outcome.share:.0%}"
        self.study.tell(trial, outcome.score if outcome.finished else None, state)
        shown = (
            f"{k}={v:.3g}" if isinstance(v, float) else f"{k}={v}" for k, v in trial.params.items()
        )
        self._say(f"trial {trial.number}: {said} ({' '.join(shown)})")
        shutil.rmtree(self._job(trial, leg).folder, ignore_errors=True)
        return False

    def completed(self) -> list[Any]:
        return self.study.get_trials(deepcopy=False, states=[self._states.COMPLETE])

    def run(self, pool: Executor, plan: dict[str, Any]) -> None:
        """Keep every slot busy until the trials or the minutes are used up."""
        running: dict[Future[Outcome], tuple[Any, int]] = {}
        start = time.perf_counter() - plan.get("seconds", 0.0)

        def in_time() -> bool:
            return time.perf_counter() - start < 60 * (plan["minutes"] or math.inf)

        while True:
            while (
                len(running) < pool.slots
                and (in_time() or not self._count())
                and self._count() < (plan["trials"] or math.inf)
            ):
                trial = self.study.ask(self._space)
                running[pool.submit(self._job(trial, 0))] = trial, 0
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                trial, leg = running.pop(future)
                if self._goes_on(trial, leg, future.result(), in_time()):
                    running[pool.submit(self._job(trial, leg + 1))] = trial, leg + 1
            write_json(self._root / STUDY, plan | {"seconds": time.perf_counter() - start})
            if (
                self._count() > _RANDOM_TRIALS
                and all(t.state == self._states.FAIL for t in self.study.trials[:_RANDOM_TRIALS])
                and not self.completed()
            ):
                return


def _toml(algorithm: str, settings: dict[str, Any], remark: str) -> str:
    lines = [
        f"{name} = {json.dumps(value)}"
        for name, value in {"algorithm": algorithm, **settings}.items()
    ]
    return "\n".join([f"# {remark}", *lines, ""])


def tune(
    setting: Setting, algorithm: str, changes: dict[str, Any], budget: dict[str, Any], say: Say
) -> Tuning:
    """`budget` holds the `trials` and `minutes` of the search, and the `seeds` that confirm it."""
    import_extra("optuna", "tune", "Tuning")
    setting, out = setting.budgeted(algorithm), setting.options.out or ""
    setting.choice(algorithm, changes)
    if SPACES[algorithm].keys() <= changes.keys():
        raise UsageError("every setting that would be tuned is fixed")
    stored = {name: getattr(value, "__name__", value) for name, value in changes.items()}
    fixed = {"kind": "tune", "algorithm": algorithm, "changes": stored} | setting.fixed
    root, options = RunFolder(out).path, setting.options
    with holding(out, fixed, budget) as plan:
        trust.remember(setting.environment)
        search = _Search(setting, algorithm, changes, root, say)
        with executor(
            options.ray, setting.env, setting.environment, plan["trials"] or 2**16
        ) as pool:
            say(f"Tuning {algorithm} on {setting.source.name}, {pool.slots} trials at a time")
            search.run(pool, plan)
        if not search.completed():
            failures = [
                t.user_attrs["failure"] for t in search.study.trials if "failure" in t.user_attrs
            ]
            raise UpsideError(f"no trial finished. The first failed with: {failures[0]}")
        best = max(search.completed(), key=lambda trial: trial.value)
        won = {k: float(f"{v:.3g}") if isinstance(v, float) else v for k, v in best.params.items()}
        tuned = f"trial {best.number}"
        listed = [
            Entrant("defaults", algorithm, changes),
            *[Entrant(tuned, algorithm, changes | won)] * (won != search.defaults),
        ]
        confirming = dataclasses.replace(
            setting, options=options.replace(out=str(Path(out, "confirmation")))
        )
        say(f"The best is {tuned}. Confirming it on fresh seeds…")
        study = run_study(confirming, listed, plan["seeds"], say)
        study = dataclasses.replace(
            study, entries=[e for e in study.entries if e.label in (tuned, "defaults")]
        )
        improved = next(iter(study.scores), None) == tuned
        settings = {k: v for k, v in stored.items() if k != "encoder" and v is not None} | (
            won if improved else search.defaults
        )
        settings |= {"steps": options.steps} if options.steps else {}
        remark = (
            "Found by upside tune."
            if improved
            else "The defaults: upside tune found nothing better."
        )
        write_bytes(root / PRESET, _toml(algorithm, settings, remark).encode())
    trials = [
        {
            "number": t.number,
            "state": t.state.name.lower(),
            "score": t.value if t.state.name == "COMPLETE" else None,
            "settings": t.params,
        }
        for t in search.study.trials
    ]
    return Tuning(settings, root / PRESET, improved, study, trials)
