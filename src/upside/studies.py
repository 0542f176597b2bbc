"""The functions that make many runs, as Python programs and the command line call them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from upside.agent import Agent, load
from upside.api import Place, with_objects
from upside.core.errors import UsageError
from upside.core.options import EnvOptions, ResumeOptions, StudyOptions, TuneOptions
from upside.core.protocols import Algorithm
from upside.envs.source import resolve
from upside.evaluation.saved import recorded_environment
from upside.report.results import Study
from upside.report.text import printable
from upside.report.views import Lines
from upside.storage.folder import RunFolder, unused_folder
from upside.study import comparison, reporting, tuning
from upside.study.conditions import Conditions
from upside.study.entrants import Entrant, Entrants, Kind, OwnCode
from upside.study.executors import Say
from upside.study.plan import read_study
from upside.study.tuning import Tuning
from upside.training.interrupts import orderly_termination
from upside.training.presets import class_of

_TRIALS = 30


def _teller(progress: bool) -> Say:
    return (lambda line: Lines().say(printable(line))) if progress else (lambda line: None)


def _with_report(study: Study, conditions: Conditions, listed: list[Entrant], say: Say) -> Study:
    def agent_of(label: str, run: Path) -> Agent:
        for each in listed:
            if each.label == label:
                return load(run, algorithm=each.algorithm, encoder=each.changes.get("encoder"))
        return load(run)  # an entry of an earlier call

    options = conditions.options
    opening = EnvOptions(env_kwargs=options.env_kwargs, max_episode_steps=options.max_episode_steps)
    try:
        page = reporting.write_report(study, study.folder, conditions.env, opening, agent_of)
        say(f"The report is {os.path.relpath(page)}")
    except UsageError as error:  # no reason to lose the results
        say(f"No report was written: {error}")
    return study


def compare(
    env: Any,
    algorithms: Entrants | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    report: bool = True,
    progress: bool = True,
    **options: Any,
) -> Study:
    """Train each algorithm on each seed, on all the cores. The same call goes on where it stopped.

    Args:
        env: Named in any way that `train` takes.
        algorithms: Names, names with changes such as "ppo:gamma=0.9", instances, or your own as
            classes or "file.py:Class"; or a mapping from your own labels to those. By default, one
            that fits from each family, or with `start_from` that run's.
        settings: Changes for every algorithm.
        report: Whether to write the report into the study's folder.
        progress: Whether to say what has finished.
        **options: `seeds`, and the options of `train`. `out` is by default a new folder in runs/.
    """
    chosen, say = StudyOptions(**with_objects(options)), _teller(progress)
    if env is None and chosen.start_from:
        start = RunFolder(chosen.start_from).path
        env, chosen = recorded_environment(start.parent if start.is_file() else start, chosen)
    chosen = chosen.replace(out=chosen.out or unused_folder(resolve(env, chosen).name, "study"))
    seeds = list(range(chosen.seed, chosen.seed + chosen.seeds))
    with orderly_termination():
        conditions, listed = comparison.new_study(env, algorithms, settings or {}, chosen, say)
        study = comparison.run_study(conditions, listed, seeds, say)
        return _with_report(study, conditions, listed, say) if report else study


def tune(
    env: Any,
    algorithm: str | Kind = "ppo",
    *,
    settings: Mapping[str, Any] | None = None,
    progress: bool = True,
    **options: Any,
) -> Tuning:
    """Search for better settings, confirm them on fresh seeds, and write them as a preset file.

    Args:
        env: Named in any way that `train` takes.
        algorithm: Its name, or a subclass of one of Upside's, as a class or "file.py:Class".
        settings: Fixed settings, which are not searched.
        progress: Whether to say what has finished.
        **options: `trials`, `minutes`, `seeds`, and the options of `train` for each trial.
    """
    if isinstance(algorithm, Algorithm):
        raise UsageError("tune takes an algorithm's name or class. Fix its values with settings.")
    entrant = Entrant("defaults", class_of(algorithm), {}).over(settings or {})
    chosen = TuneOptions(**with_objects(options))
    chosen = chosen.replace(out=chosen.out or unused_folder(resolve(env, chosen).name, "tune"))
    budget = {
        "trials": chosen.trials or (None if chosen.minutes else _TRIALS),
        "minutes": chosen.minutes,
        "seeds": list(range(chosen.seed, chosen.seed + chosen.seeds)),
    }
    say = _teller(progress)
    tuning.check_search(entrant, chosen)
    with orderly_termination():
        conditions = Conditions.of(env, entrant, chosen, surveyed=True)
        searched = tuning.to_search(entrant, conditions.decided(entrant, say))
        return tuning.tune(conditions.budgeted(entrant), searched, budget, say)


def resume_study(
    folder: Place,
    env: Any = None,
    *,
    algorithm: Any = None,
    encoder: Any = None,
    progress: bool = True,
    **options: Any,
) -> Study | Tuning:
    """Go on with a comparison or a search from its folder, with the options of `resume`.

    `algorithm` may be a list, where the study has several of your own.
    """
    given, say = ResumeOptions(**with_objects(options)), _teller(progress)
    own = OwnCode.of(algorithm, encoder)
    with orderly_termination():
        conditions, listed, plan = comparison.recorded_study(os.fspath(folder), env, given, own)
        if plan["kind"] == "tune":
            tuning.check_search(listed[0], conditions.options)
            budget = {name: plan[name] for name in ("trials", "minutes", "seeds")}
            return tuning.tune(conditions, listed[0], budget, say)
        study = comparison.run_study(conditions, listed, plan["seeds"], say)
        return _with_report(study, conditions, listed, say)


def write_report(
    folder: Place,
    env: Any = None,
    *,
    out: Place | None = None,
    algorithm: Any = None,
    encoder: Any = None,
    **options: Any,
) -> Path:
    """Write the report of a run or a study into its folder, or into `out`, and return the page.

    The clips and sweeps take `env`, `env_kwargs`, `algorithm` and `encoder` as `resume_study` does.
    """
    study, own = read_study(os.fspath(folder)), OwnCode.of(algorithm, encoder)

    def agent_of(label: str, run: Path) -> Agent:
        kind = own.algorithm_for(RunFolder(run).description())
        return load(run, algorithm=kind, encoder=own.encoder)

    target = Path(out or folder).expanduser()
    return reporting.write_report(study, target, env, EnvOptions(**options), agent_of)
