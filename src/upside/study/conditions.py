"""What all the runs of a study share: the task, probed once, and the options."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from upside.backend import prepare_jax
from upside.core.errors import UsageError
from upside.core.options import Options
from upside.core.protocols import Algorithm, Perception
from upside.core.secrets import redacted
from upside.envs.source import Source, resolve
from upside.storage.folder import RunFolder
from upside.study.entrants import Entrant, Kind
from upside.study.jobs import Job, probe
from upside.study.plan import INPUTS, recorded_perception
from upside.task.record import record_of
from upside.task.task import Task
from upside.training.presets import Choice, choose
from upside.training.warm_start import WarmStart
from upside.workers.parcel import Parcel


@dataclass(frozen=True)
class Conditions:
    env: Any  # as the user named it
    task: Task  # probed and closed
    parcel: Parcel | str  # or why there can be none
    options: Options

    @classmethod
    def of(cls, env: Any, first: Entrant, options: Options) -> Self:
        """Probe the environment, as the folder's study perceived it or else as `first` does."""
        if options.ray and any(getattr(options, name) for name in INPUTS):
            raise UsageError(
                "data, a preset file and a run to start from do not travel to a Ray cluster"
            )
        source = resolve(env, options)
        values = _choose(first.algorithm, first.changes, source, options)[0].algorithm.values()
        perception = recorded_perception(RunFolder(options.out or "").path) or Perception(
            **{name: values[name] for name in Perception().values()}
        )
        prepare_jax()
        with contextlib.chdir(os.getcwd()), Task(source, perception, options) as task:
            # A script's globals are packed before the probe can change them. An instance is
            # packed after it, once its copies have been tested.
            parcel = _packed(task) if source.factory else None
            probe(task, options.steps)
            return cls(source.reference or env, task, parcel or _packed(task), options)

    def choice(self, algorithm: Kind, changes: Mapping[str, Any]) -> Choice:
        """Work out an entry's settings, and refuse now what its runs would refuse."""
        choice, start = _choose(algorithm, changes, self.task.source, self.options)
        choice.algorithm.plan(self.task.codec.spec)
        if start:
            self.task.check_spaces(start.agent.codec)
            start.check(choice.algorithm, start.agent.codec.spec)
        return choice

    def budgeted(self, only: Entrant | None) -> Self:
        """Where no budget is given, take that of the only entry, or else the usual one."""
        if self.options.steps is not None or self.options.seconds:
            return self
        steps = self.choice(only.algorithm, only.changes).steps if only else Algorithm.default_steps
        return self.with_options(steps=steps)

    def with_options(self, **changes: Any) -> Self:
        return dataclasses.replace(self, options=self.options.replace(**changes))

    def job(
        self, algorithm: Kind, changes: dict[str, Any], seed: int, folder: Path, episodes: int
    ) -> Job:
        values = {name: getattr(self.options, name) for name in Options().values()}
        values |= {"seed": seed, "out": str(folder), "eval_episodes": episodes}
        values |= {"ray": None, "env_kwargs": None}
        return Job(algorithm, changes, Options(**values), record_of(self.task, folder))

    def redacted(self, text: str) -> str:
        """Hide the secrets of the environment's arguments in a text that may quote them."""
        return redacted(text, self.task.source.arguments)


def _choose(
    algorithm: Kind, changes: Mapping[str, Any], source: Source, options: Options
) -> tuple[Choice, WarmStart | None]:
    start = WarmStart.open(options.start_from, algorithm, changes) if options.start_from else None
    return choose(
        start.settings(algorithm) if start else algorithm, changes, source, options
    ), start


def _packed(task: Task) -> Parcel | str:
    try:
        return task.parcel()
    except UsageError as error:
        return str(error)
