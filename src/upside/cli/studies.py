"""The commands that deal with many runs."""

from __future__ import annotations

import os
import shlex
from argparse import Namespace

from upside import studies
from upside.cli.flags import Result, given, pairs
from upside.core.errors import UsageError
from upside.core.options import EnvOptions, ResumeOptions, StudyOptions, TuneOptions
from upside.report.results import Study
from upside.study.tuning import Tuning
from upside.training.presets import algorithm_meant


def _told(result: Study | Tuning) -> Result:
    if isinstance(result, Study):
        return result.to_json(), f"\n{result}\n\nSaved in {os.path.relpath(result.folder)}."
    file = os.path.relpath(result.preset)
    holds = (
        "the tuned settings"
        if result.improved
        else "the defaults, since nothing better was confirmed"
    )
    return (
        result.to_json(),
        f"\n{result.confirmation}\n\n--preset {shlex.quote(file)} gives {holds}.",
    )


def train(arguments: Namespace) -> Result:
    options, settings = given(arguments, StudyOptions), pairs(arguments.set, "--set")
    if arguments.env is None and "start_from" not in options:
        raise UsageError("--seeds needs an environment, to score each seed in")
    as_before = "start_from" in options and not arguments.algo
    entries = (
        None if as_before else [algorithm_meant(arguments.algo, options.get("preset"), settings)]
    )
    return _told(
        studies.compare(arguments.env, entries, settings=settings, report=False, **options)
    )


def compare(arguments: Namespace) -> Result:
    options, settings = given(arguments, StudyOptions), pairs(arguments.set, "--set")
    return _told(studies.compare(arguments.env, arguments.algos, settings=settings, **options))


def tune(arguments: Namespace) -> Result:
    options, settings = given(arguments, TuneOptions), pairs(arguments.set, "--set")
    return _told(studies.tune(arguments.env, arguments.algo, settings=settings, **options))


def resume(arguments: Namespace) -> Result:
    return _told(
        studies.resume_study(arguments.run, arguments.env, **given(arguments, ResumeOptions))
    )


def report(arguments: Namespace) -> Result:
    options = given(arguments, EnvOptions) | {
        "algorithm": arguments.algo,
        "encoder": arguments.encoder,
    }
    page = studies.write_report(arguments.run, arguments.env, out=arguments.out, **options)
    return {"report": str(page)}, f"The report is {page}, with its plots and results.csv beside it."
