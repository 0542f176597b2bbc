"""The functions that make many runs, as Python programs and the command line call them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from upside import algorithms
from upside.api import Place, orderly_termination, with_objects
from upside.core.errors import UsageError
from upside.core.options import EnvOptions, ResumeOptions, StudyOptions, TuneOptions
from upside.envs.source import resolve
from upside.report.results import Study
from upside.report.text import printable
from upside.report.views import Lines
from upside.storage.folder import unused_folder
from upside.study import comparison, reporting, tuning
from upside.study.comparison import Say, Setting
from upside.study.plan import Entrant, Entrants, read_study
from upside.study.tuning import Tuning

_TRIALS = 30


def _teller(progress: bool) -> Say:
    return (lambda line: Lines().say(printable(line))) if progress else (lambda line: None)


def _with_report(study: Study, env: Any, options: EnvOptions, say: Say) -> Study:
    opening = EnvOptions(env_kwargs=options.env_kwargs, max_episode_steps=options.max_episode_steps)
    try:
        page = reporting.write_report(study, study.folder, env, opening)
        say(f"The report is {os.path.relpath(page)}")
    except UsageError as error:  # no reason to lose the results
        say(f"No report was written: {error}")
    return study


def compare(
    env: Any,
    algorithms: Entrants = None,
    *,
    settings: Mapping[str, Any] | None = None,
    report: bool = True,
    progress: bool = True,
    **options: Any,
) -> Study:
    """Train each algorithm on each seed, on all the cores. The same call goes on where it stopped.

    Args:
        env: Named in any way that `train` takes.
        algorithms: Names, names with changes such as "ppo:gamma=0.9", or instances; or a mapping
            from your own labels to those. By default, one that fits from each family.
        settings: Changes for every algorithm.
        report: Whether to write the report into the study's folder.
        progress: Whether to say what has finished.
        **options: `seeds`, and the options of `train`. `out` is by default a new folder in runs/.
    """
    chosen, say = StudyOptions(**with_objects(options)), _teller(progress)
    chosen = chosen.replace(out=chosen.out or unused_folder(resolve(env, chosen).name, "study"))
    with orderly_termination():
        study = comparison.compare(env, algorithms, settings or {}, chosen, say)
    return _with_report(study, env, chosen, say) if report else study


def tune(
    env: Any,
    algorithm: str = "ppo",
    *,
    settings: Mapping[str, Any] | None = None,
    progress: bool = True,
    **options: Any,
) -> Tuning:
    """Search for better settings, confirm them on fresh seeds, and write them as a preset file.

    Args:
        env: Named in any way that `train` takes.
        algorithm: Its name.
        settings: Fixed settings, which are not searched.
        progress: Whether to say what has finished.
        **options: `trials`, `minutes`, `seeds`, and the options of `train` for each trial.
    """
    chosen, changes = TuneOptions(**with_objects(options)), dict(settings or {})
    chosen = chosen.replace(out=chosen.out or unused_folder(resolve(env, chosen).name, "tune"))
    budget = {
        "trials": chosen.trials or (None if chosen.minutes else _TRIALS),
        "minutes": chosen.minutes,
        "seeds": list(range(chosen.seed, chosen.seed + chosen.seeds)),
    }
    with orderly_termination():
        setting = Setting.of(env, changes, chosen)
        return tuning.tune(
            setting, algorithms.named(algorithm).name, changes, budget, _teller(progress)
        )


def resume_study(
    folder: Place, env: Any = None, *, progress: bool = True, **options: Any
) -> Study | Tuning:
    """Go on with a comparison or a search from its folder, with the options of `resume`."""
    given, say = ResumeOptions(**with_objects(options)), _teller(progress)
    setting, plan = comparison.recorded_setting(os.fspath(folder), env, given)
    with orderly_termination():
        if plan["kind"] == "tune":
            budget = {name: plan[name] for name in ("trials", "minutes", "seeds")}
            return tuning.tune(setting, plan["algorithm"], plan["changes"], budget, say)
        listed = [Entrant(label, **entry) for label, entry in plan["entries"].items()]
        study = comparison.run_study(setting, listed, plan["seeds"], say)
    return _with_report(study, setting.env, setting.options, say)


def write_report(
    folder: Place, env: Any = None, *, out: Place | None = None, **options: Any
) -> Path:
    """Write the report of a run or a study into its folder, or into `out`, and return the page.

    `env` and `env_kwargs` are as in `evaluate`, for the clips and sweeps.
    """
    study = read_study(os.fspath(folder))
    return reporting.write_report(
        study, Path(out or folder).expanduser(), env, EnvOptions(**options)
    )
