"""What all the runs of a study share: the task, probed once, and the options."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from upside.backend import prepare_jax
from upside.core.errors import UsageError
from upside.core.options import Options
from upside.core.protocols import Algorithm
from upside.core.secrets import redacted
from upside.envs.source import Source, resolve
from upside.storage.folder import RunFolder
from upside.study.entrants import Entrant, Kind
from upside.study.jobs import Job, probe
from upside.study.plan import INPUTS, recorded_perception
from upside.task.record import record_of
from upside.task.survey import Survey
from upside.task.task import Task
from upside.training import auto
from upside.training.presets import Auto, Choice, choose
from upside.training.warm_start import WarmStart
from upside.workers.parcel import Parcel


@dataclass(frozen=True)
class Conditions:
    env: Any  # as the user named it
    task: Task  # probed and closed
    parcel: Parcel | str  # or why there can be none
    options: Options
    survey: Survey | None  # made where the study itself must know what its runs would choose

    @classmethod
    def of(cls, env: Any, first: Entrant, options: Options, surveyed: bool) -> Self:
        """Probe the environment, as the folder's study perceived it or else as `first` does."""
        if options.ray and any(getattr(options, name) for name in INPUTS):
            raise UsageError(
                "data, a preset file and a run to start from do not travel to a Ray cluster"
            )
        source = resolve(env, options)
        choice, _ = _choose(first.algorithm, first.changes, source, options)
        recorded = recorded_perception(RunFolder(options.out or "").path)
        perception = recorded or choice.algorithm.perception
        prepare_jax()
        with contextlib.chdir(os.getcwd()), Task(source, perception, options) as task:
            # A script's globals are packed before the probe can change them. An instance is
            # packed after it, once its copies have been tested.
            parcel = _packed(task) if source.factory else None
            probe(task, options.steps)
            survey = Survey(task, choice.steps) if surveyed else None
            return cls(source.reference or env, task, parcel or _packed(task), options, survey)

    def choice(self, algorithm: Kind, changes: Mapping[str, Any]) -> Choice:
        """Work out an entry's settings, and refuse now what its runs would refuse."""
        choice, start = _choose(algorithm, changes, self.task.source, self.options)
        choice = auto.settled(
            auto.with_perception(choice, self.task), self.task, self.options, self.survey
        )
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

    def decided(self, entrant: Entrant, say: Callable[[str], None]) -> Entrant:
        """Put what `auto` chooses in its place, so that every seed gets the same."""
        if entrant.algorithm is not Auto:
            return entrant
        choice = self.choice(entrant.algorithm, entrant.changes)
        if choice.reasons:  # there are none where a run to start from decides
            say(" ".join(choice.reasons))
        changes = auto.changed_settings(choice.algorithm, self.task, self.options)
        return Entrant(entrant.label, type(choice.algorithm), changes)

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
