"""Tuning: a search, its winner confirmed on fresh seeds, and a preset file of the result."""

from __future__ import annotations

import dataclasses
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from upside.core.errors import Damaged, UsageError, import_extra
from upside.report.results import Study
from upside.storage import files, trust
from upside.storage.folder import STUDY, RunFolder, is_study
from upside.study.comparison import Say, Setting, run_study
from upside.study.executors import executor
from upside.study.plan import Entrant, holding
from upside.study.search import Search
from upside.study.spaces import SPACES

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


def tune(
    setting: Setting, algorithm: str, changes: dict[str, Any], budget: dict[str, Any], say: Say
) -> Tuning:
    """`budget` holds the `trials` and `minutes` of the search, and the `seeds` that confirm it."""
    import_extra("optuna", "tune", "Tuning")
    folder = RunFolder(setting.options.out or "")
    _check(folder, algorithm, changes)
    setting = setting.budgeted(algorithm)
    setting.choice(algorithm, changes)
    stored = {name: getattr(value, "__name__", value) for name, value in changes.items()}
    fixed = {"kind": "tune", "algorithm": algorithm, "changes": stored} | setting.fixed
    root, options = folder.path, setting.options
    with holding(folder.shown, fixed, budget) as plan:
        trust.remember(setting.environment)
        most = plan["trials"] or 2**16
        with (
            files.scratch_folder(root / "trials") as scratch,
            executor(options.ray, setting.env, setting.environment, most) as pool,
        ):
            search = Search(setting, algorithm, changes, root, scratch)
            at_once = f"{pool.slots} trial{'s' * (pool.slots > 1)} at a time"
            say(f"Tuning {algorithm} on {setting.source.name}, {at_once}")
            search.run(pool, plan, say)
        number, best = search.best()
        best = {k: float(f"{v:.3g}") if isinstance(v, float) else v for k, v in best.items()}
        label, entrants = f"trial {number}", [Entrant("defaults", algorithm, changes)]
        if best != search.defaults:
            entrants.append(Entrant(label, algorithm, changes | best))
        say(f"The best is {label}. Confirming it on fresh seeds…")
        study = _confirm(setting, entrants, plan["seeds"], say)
        improved = next(iter(study.scores), None) == label
        settings = {k: v for k, v in stored.items() if k != "encoder" and v is not None}
        settings |= best if improved else search.defaults
        settings |= {"steps": options.steps} if options.steps else {}
        preset = files.write_beside(root / PRESET, _toml(algorithm, settings, improved).encode())
    return Tuning(settings, preset, improved, study, search.trials())


def _check(folder: RunFolder, algorithm: str, changes: dict[str, Any]) -> None:
    """Refuse before any work, and before any name that the folder records could be imported."""
    if algorithm not in SPACES:
        raise UsageError(f"tune has no search space for {algorithm}")
    if SPACES[algorithm].keys() <= changes.keys():
        raise UsageError("there is nothing to tune: every setting of the search space is fixed")
    files.subfolder(folder.path, _CONFIRMATION)
    if not is_study(folder.path):
        RunFolder(os.path.join(folder.shown, _CONFIRMATION)).check_free()
        return
    plan = files.read_json(folder.path / STUDY)
    # Of a file with entries, only those have been cleared of names to import.
    if plan.get("kind") == "tune" and "entries" in plan:
        raise Damaged(f"{folder.path / STUDY} is damaged (a search has no entries)")


def _confirm(setting: Setting, entrants: list[Entrant], seeds: list[int], say: Say) -> Study:
    """Compare these entrants, and leave out the winners of earlier, shorter searches."""
    options = setting.options.replace(out=os.path.join(setting.options.out or "", _CONFIRMATION))
    study = run_study(dataclasses.replace(setting, options=options), entrants, seeds, say)
    labels = [entrant.label for entrant in entrants]
    return dataclasses.replace(study, entries=[e for e in study.entries if e.label in labels])


def _toml(algorithm: str, settings: dict[str, Any], improved: bool) -> str:
    remark = (
        "Found by upside tune." if improved else "The defaults: upside tune found nothing better."
    )
    values = {"algorithm": algorithm, **settings}
    lines = [f"{name} = {json.dumps(value)}" for name, value in values.items()]
    return "\n".join([f"# {remark}", *lines, ""])
