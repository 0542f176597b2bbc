"""What each command does. It returns its result twice: as data for --json, and as text."""

from __future__ import annotations

import sys
from argparse import Namespace
from typing import Any

import upside
from upside import api
from upside.cli.flags import given, pairs
from upside.core.options import EnvOptions, EvaluationOptions, Options
from upside.core.protocols import Perception
from upside.envs.source import load_object
from upside.report.text import duration, printable, scores, verdict_text
from upside.report.views import best_view
from upside.run.check import inspect_environment
from upside.run.trainer import training
from upside.run.verdict import cut_remark
from upside.store.folder import unused_folder

Result = tuple[dict[str, Any], str]


def train(arguments: Namespace) -> Result:
    out = unused_folder(arguments.env, arguments.algo)
    options = api.training_options(**{"out": out} | given(arguments, Options))
    reports = training(arguments.env, arguments.algo, pairs(arguments.set, "--set"), options)
    run = api.follow(reports, best_view())
    data = {"run": options.out, "steps": run.steps, "seconds": run.seconds} | run.verdict.to_json()
    saved = f"Saved in {options.out}, after {run.steps:,} steps and {duration(run.seconds)}."
    return data, f"\n{verdict_text(run.verdict)}\n{saved}"


def evaluate(arguments: Namespace) -> Result:
    agent = upside.load(arguments.run, encoder=arguments.encoder and load_object(arguments.encoder))
    result = api.evaluate(agent, arguments.env, **given(arguments, EvaluationOptions))
    return result.to_json(), "\n".join([scores({"agent": result}), *cut_remark(result)])


def check(arguments: Namespace) -> Result:
    perception, options = (
        Perception(**pairs(arguments.set, "--set")),
        EnvOptions(**given(arguments, EnvOptions)),
    )
    data = {}
    for name, data[name], text in inspect_environment(arguments.env, perception, options):
        label = name.replace("_seconds", " cost").replace("_", " ")
        print(
            f"{label:<19}{printable(text)}",
            file=sys.stderr if arguments.json else sys.stdout,
            flush=True,
        )
    return data, ""
