"""What each command does. It returns its result twice: as data for --json, and as text."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from collections.abc import Generator
from pathlib import Path

from upside import api
from upside.agent import Agent, load
from upside.cli.flags import Result, given, pairs
from upside.core.errors import UsageError
from upside.core.options import (
    EnvOptions,
    EvaluationOptions,
    Options,
    PlayOptions,
    ResumeOptions,
    WatchOptions,
)
from upside.core.protocols import Perception
from upside.core.reports import Report, Sweep
from upside.envs.loading import load_object
from upside.report.plots import sweep_png
from upside.report.text import duration, printable, scores, sweep_text, verdict_text
from upside.report.views import best_view
from upside.storage.files import beside, output_file, write_bytes
from upside.storage.folder import is_study, unused_folder
from upside.task.check import inspect_environment
from upside.training.launch import training
from upside.training.presets import algorithm_meant
from upside.training.resuming import resuming


def _agent(run: str, arguments: Namespace) -> Agent:
    encoder, algorithm = (
        name and load_object(name) for name in (arguments.encoder, arguments.algo)
    )
    return load(run, encoder=encoder, algorithm=algorithm)


def _followed(reports: Generator[Report], out: str | None) -> Result:
    run = api.follow(reports, best_view())
    data = {"run": out, "steps": run.steps, "seconds": run.seconds, "reached": run.reached}
    saved = f"Saved in {out}, after {run.steps:,} steps and {duration(run.seconds)}."
    return data | (
        run.verdict.to_json() if run.verdict else {}
    ), f"\n{verdict_text(run.verdict)}\n{saved}"


def train(arguments: Namespace) -> Result:
    flags = api.with_objects(given(arguments, Options))
    if arguments.seeds:
        from upside.cli import studies  # slow to import

        return studies.train(arguments)
    settings = pairs(arguments.set, "--set")
    name = (
        arguments.env or flags.get("data") or os.path.normpath(flags.get("start_from", "")),
        "next"
        if "start_from" in flags and not arguments.algo
        else algorithm_meant(arguments.algo, flags.get("preset"), settings).rpartition(":")[2],
    )
    options = Options(**flags).replace(out=flags.get("out") or unused_folder(*name))
    return _followed(training(arguments.env, arguments.algo, settings, options), options.out)


def resume(arguments: Namespace) -> Result:
    if is_study(arguments.run):
        from upside.cli import studies

        return studies.resume(arguments)
    options = ResumeOptions(**api.with_objects(given(arguments, ResumeOptions)))
    return _followed(resuming(arguments.run, arguments.env, options), arguments.run)


def evaluate(arguments: Namespace) -> Result:
    agent, options = _agent(arguments.run, arguments), given(arguments, EvaluationOptions)
    if not (arguments.sweep or arguments.asked or arguments.plot):
        result = api.evaluate(agent, arguments.env, **options)
        return result.to_json(), scores({"agent": result})
    if arguments.plot:
        output_file(arguments.plot, ".png")
    swept = api.sweep(
        agent, arguments.env, of=arguments.sweep or "return", asked=arguments.asked, **options
    )
    plot = arguments.plot or str(beside(Path(agent.folder or ".", "sweep.png")))
    return swept.to_json(), f"{sweep_text(swept)}\n{_plotted(swept, plot)}"


def _plotted(swept: Sweep, file: str) -> str:
    try:
        write_bytes(output_file(file, ".png"), sweep_png(swept))
    except (UsageError, OSError) as error:  # no reason to lose the table
        return f"No picture was saved: {error}"
    return f"The plot is saved in {os.path.relpath(file)}."


def record(arguments: Namespace) -> Result:
    env, policy = (
        (arguments.source, arguments.policy)
        if arguments.policy
        else (arguments.env, arguments.source)
    )
    if os.path.exists(policy):
        policy = _agent(policy, arguments)
    elif not arguments.policy:
        raise UsageError(
            f"there is no run at {policy}. With an environment, give --policy as well."
        )
    settings, options = pairs(arguments.set, "--set"), given(arguments, PlayOptions)
    result = api.record(env, policy, arguments.out, settings=settings, **options)
    saved = f"Saved {int(result.lengths.sum()):,} steps in {arguments.out}."
    return {"out": arguments.out} | result.to_json(), f"{scores({'recorded': result})}\n{saved}"


def watch(arguments: Namespace) -> Result:
    options = given(arguments, WatchOptions)
    result = api.watch(_agent(arguments.run, arguments), arguments.env, **options)
    saved = f"\nSaved in {options['video']}." if "video" in options else ""
    return result.to_json(), scores({"agent": result}) + saved


def export(arguments: Namespace) -> Result:
    agent = _agent(arguments.run, arguments)
    steps = api.export(agent, arguments.onnx, arguments.env, **given(arguments, EnvOptions))
    text = f"Saved {arguments.onnx}. It acted as the agent does in {steps:,} real steps."
    return {"onnx": arguments.onnx, "checked_steps": steps}, text


def check(arguments: Namespace) -> Result:
    perception = Perception(**pairs(arguments.set, "--set"))
    options, data = EnvOptions(**given(arguments, EnvOptions)), {}
    for name, label, value, text in inspect_environment(arguments.env, perception, options):
        data[name] = value
        print(
            f"{label:<19}{printable(text)}",
            file=sys.stderr if arguments.json else sys.stdout,
            flush=True,
        )
    return data, ""
