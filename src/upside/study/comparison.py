"""Training several algorithms on several seeds, with one budget."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from concurrent.futures import as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from upside.core.errors import UsageError
from upside.core.options import Options, ResumeOptions, StudyOptions
from upside.core.protocols import Algorithm, Perception
from upside.core.secrets import redacted
from upside.core.spec import Spec
from upside.envs.source import Source, resolve
from upside.evaluation.evaluator import EPISODES
from upside.evaluation.saved import describe_environment, reopening
from upside.report.results import Study
from upside.report.text import duration, number
from upside.storage import trust
from upside.storage.files import read_json, reading, remove, subfolder, write_beside
from upside.storage.folder import FAILURE, RESULT, STUDY, RunFolder
from upside.study.executors import executor
from upside.study.jobs import Job
from upside.study.plan import Entrant, Entrants, entrants, holding, read_study, run_folder
from upside.task.task import Task
from upside.training.presets import Choice, choose

Say = Callable[[str], None]
_SHARED = (
    "steps",
    "seconds",
    "until",
    "data",
    "preset",
    "delay_rewards",
    "compiled",
    "eval_episodes",
    "tensorboard",
    "device",
)


@dataclass(frozen=True)
class Setting:
    """An environment that has been found to open, and the options that all its runs share."""

    env: Any
    source: Source
    spec: Spec
    options: Options

    @classmethod
    def of(cls, env: Any, changes: Mapping[str, Any], options: Options) -> Self:
        source = resolve(env, options)
        values = choose("ppo", {}, source, options.replace(preset=None)).algorithm.values() | dict(
            changes
        )
        perception = Perception(**{name: values[name] for name in Perception().values()})
        with Task(source, perception, options) as task:
            if options.ray and (options.data or options.preset or options.baseline):
                raise UsageError(
                    "data, a preset file and a baseline do not travel to a Ray cluster"
                )
            return cls(source.reference or env, source, task.codec.spec, options)

    @property
    def environment(self) -> dict[str, Any]:
        return describe_environment(self.source, self.options)

    @property
    def fixed(self) -> dict[str, Any]:
        """What a study must keep to when it goes on."""
        return {
            "environment": self.environment,
            "options": {n: getattr(self.options, n) for n in _SHARED},
        }

    def choice(self, algorithm: str, changes: Mapping[str, Any]) -> Choice:
        """Work out an entry's settings, and refuse now what its runs would refuse."""
        choice = choose(algorithm, changes, self.source, self.options)
        choice.algorithm.plan(self.spec)
        return choice

    def budgeted(self, algorithm: str | None) -> Self:
        """Where no budget is given, take this algorithm's own, or else the usual one."""
        if self.options.steps is not None or self.options.seconds:
            return self
        steps = (
            choose(algorithm, {}, self.source, self.options).steps
            if algorithm
            else Algorithm.default_steps
        )
        return self.with_steps(steps)

    def with_steps(self, steps: int | None) -> Self:
        return dataclasses.replace(self, options=self.options.replace(steps=steps))

    def job(
        self, algorithm: str, changes: dict[str, Any], seed: int, folder: Path, episodes: int
    ) -> Job:
        values = {name: getattr(self.options, name) for name in Options().values()}
        own: dict[str, Any] = {
            "seed": seed,
            "out": str(folder),
            "ray": None,
            "eval_episodes": episodes,
        }
        return Job(self.env, algorithm, changes, Options(**values | own))


def compare(
    env: Any, given: Entrants, changes: Mapping[str, Any], options: StudyOptions, say: Say
) -> Study:
    setting = Setting.of(env, changes, options)
    listed = [
        each._replace(changes={**changes, **each.changes}) for each in entrants(given, setting.spec)
    ]
    setting = setting.budgeted(listed[0].algorithm if len(listed) == 1 else None)
    return run_study(setting, listed, list(range(options.seed, options.seed + options.seeds)), say)


def run_study(setting: Setting, listed: list[Entrant], seeds: list[int], say: Say) -> Study:
    """Perform every run that the study's folder does not hold yet."""
    options, out = setting.options, setting.options.out or ""
    # An entry that holds its actions for longer gets fewer of them, and as many environment steps.
    repeats = {e.label: setting.choice(*e[1:]).algorithm.action_repeat for e in listed}
    settings = {
        label: setting.with_steps(
            options.steps and -(-options.steps * min(repeats.values()) // own)
        )
        for label, own in repeats.items()
    }
    entries = {
        label: {
            "algorithm": name,
            "changes": {k: getattr(v, "__name__", v) for k, v in changes.items()},
        }
        for label, name, changes in listed
    }
    with holding(
        out, {"kind": "compare"} | setting.fixed, {"entries": entries, "seeds": seeds}
    ) as plan:
        trust.remember(setting.environment)
        root, episodes = RunFolder(out).path, options.eval_episodes or EPISODES
        jobs = [
            (
                f"{label}, seed {seed}",
                settings[label].job(name, changes, seed, run_folder(root, label, seed), episodes),
            )
            for seed in plan["seeds"]
            for label, name, changes in listed
            if not (run_folder(root, label, seed) / RESULT).exists()
        ]
        for _, job in jobs:
            subfolder(root, job.folder.relative_to(root))
        if jobs:
            _perform(setting, jobs, say)
    return read_study(out)


def _perform(setting: Setting, jobs: list[tuple[str, Job]], say: Say) -> None:
    options = setting.options
    with executor(options.ray, setting.env, setting.environment, len(jobs)) as pool:
        budget = duration(options.seconds) if options.seconds else f"{options.steps:,} steps"
        say(f"{len(jobs)} runs of {budget} on {setting.source.name}, {pool.slots} at a time")
        futures = {pool.submit(job): (name, job) for name, job in jobs}
        for done, future in enumerate(as_completed(futures), 1):
            (name, job), outcome = futures[future], future.result()
            remove(job.folder / FAILURE)
            if failure := redacted(outcome.failure or "", options.env_kwargs or {}):
                write_beside(job.folder / FAILURE, failure.encode())
            result = f"failed: {failure}" if failure else number(outcome.score or 0)
            say(f"{done:>{len(str(len(jobs)))}}/{len(jobs)}  {name}: {result}")


def recorded_setting(out: str, env: Any, given: ResumeOptions) -> tuple[Setting, dict[str, Any]]:
    """Reopen a study's environment, and return it with the study's plan."""
    path = RunFolder(out).path / STUDY
    plan = read_json(path)
    if given.steps:
        raise UsageError(
            "a study keeps its budget. Extend one of its runs, or start another study."
        )
    with reading(path):
        opening = given.replace(max_episode_steps=plan["environment"]["max_episode_steps"])
        if env is None:
            env, opening = reopening(plan["environment"], opening)
        options = Options(**plan["options"] | opening.for_runs() | {"out": out})
        listed = list(plan["entries"].values()) if "entries" in plan else [plan]
    for entry in listed:  # a study's file may come from anyone, so it names no code to load
        if entry["changes"].get("encoder"):
            if given.encoder is None:
                raise UsageError("this study has its own encoder. Give it again, with --encoder.")
            entry["changes"]["encoder"] = given.encoder
    return Setting.of(env, listed[0]["changes"], options), plan
