"""Tuning: a search, its winner confirmed on fresh seeds, and a preset file of the result."""

from __future__ import annotations

import dataclasses
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from upside import algorithms
from upside.algorithms.ppo import PPO
from upside.core.errors import UsageError, import_extra
from upside.core.options import Options
from upside.report.results import Study
from upside.storage import files
from upside.storage.folder import RunFolder, is_study
from upside.study.comparison import run_study
from upside.study.conditions import Conditions
from upside.study.entrants import Entrant, Kind, label_of
from upside.study.executors import Say, executor
from upside.study.plan import holding
from upside.study.search import Search
from upside.study.spaces import SPACES
from upside.training.presets import Auto

PRESET = "preset.toml"
_CONFIRMATION = "confirmation"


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


def check_search(entrant: Entrant, options: Options) -> None:
    """Refuse before any work."""
    import_extra("optuna", "tune", "Tuning")
    kind, folder = (
        PPO if entrant.algorithm is Auto else entrant.algorithm,
        RunFolder(options.out or ""),
    )
    if kind.name not in SPACES or not issubclass(kind, algorithms.named(kind.name)):
        raise UsageError(
            f"tune has no search space for {label_of(kind)}. It takes Upside's algorithms, and "
            "subclasses that keep their name."
        )
    if SPACES[kind.name].keys() <= entrant.changes.keys():
        raise UsageError("there is nothing to tune: every setting of the search space is fixed")
    if options.start_from:
        raise UsageError("tune cannot start from a run, whose policy fixes some of the settings")
    files.subfolder(folder.path, _CONFIRMATION)
    if not is_study(folder.path):
        RunFolder(os.path.join(folder.shown, _CONFIRMATION)).check_free()


def to_search(given: Entrant, decided: Entrant) -> Entrant:
    """Leave open those settings of the search space that only `auto` has fixed."""
    free = SPACES[decided.algorithm.name].keys() - given.changes.keys()
    return decided._replace(changes={k: v for k, v in decided.changes.items() if k not in free})


def tune(conditions: Conditions, entrant: Entrant, budget: dict[str, Any], say: Say) -> Tuning:
    """`budget` holds the `trials` and `minutes` of the search, and the `seeds` that confirm it."""
    _, kind, changes = entrant
    task, options = conditions.task, conditions.options
    root = RunFolder(options.out or "").path
    conditions.choice(kind, changes)
    with holding(task, options, {"kind": "tune"} | entrant.to_json() | budget) as plan:
        with (
            files.scratch_folder(root / "trials") as scratch,
            executor(conditions, [entrant], plan["trials"] or 2**16, say) as pool,
        ):
            search = Search(conditions, kind, changes, root, scratch)
            at_once = f"{pool.slots} trial{'s' * (pool.slots > 1)} at a time"
            say(f"Tuning {label_of(kind)} on {task.source.name}, {at_once}")
            search.run(pool, plan, say)
        number, best = search.best()
        best = {k: float(f"{v:.3g}") if isinstance(v, float) else v for k, v in best.items()}
        label, entrants = f"trial {number}", [entrant._replace(label="defaults")]
        if best != search.defaults:
            entrants.append(Entrant(label, kind, changes | best))
        say(f"The best is {label}. Confirming it on fresh seeds…")
        study = _confirm(conditions, entrants, plan["seeds"], say)
        improved = next(iter(study.scores), None) == label
        settings = {k: v for k, v in changes.items() if not callable(v) and v is not None}
        settings |= best if improved else search.defaults
        settings |= {"steps": options.steps} if options.steps else {}
        preset = files.write_beside(root / PRESET, _toml(kind, settings, improved).encode())
    return Tuning(settings, preset, improved, study, search.trials())


def _confirm(conditions: Conditions, entrants: list[Entrant], seeds: list[int], say: Say) -> Study:
    """Compare these entrants, and leave out the winners of earlier, shorter searches."""
    out = os.path.join(conditions.options.out or "", _CONFIRMATION)
    study = run_study(conditions.with_options(out=out), entrants, seeds, say)
    labels = [entrant.label for entrant in entrants]
    return dataclasses.replace(study, entries=[e for e in study.entries if e.label in labels])


def _toml(kind: Kind, settings: dict[str, Any], improved: bool) -> str:
    remark = (
        "Found by upside tune." if improved else "The defaults: upside tune found nothing better."
    )
    if algorithms.is_own(kind):
        remark += f" They are for {kind.__name__}: give --algo file.py:{kind.__name__} as well."
    values = {"algorithm": kind.name, **settings}
    lines = [f"{name} = {json.dumps(value)}" for name, value in values.items()]
    return "\n".join([f"# {remark}", *lines, ""])
