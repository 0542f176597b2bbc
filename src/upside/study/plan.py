"""What a study compares, and its folder."""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from upside import algorithms
from upside.core.errors import UsageError
from upside.core.protocols import Algorithm
from upside.core.spec import Spec
from upside.report.results import Entry, Run, Study
from upside.storage.files import locked, read_json, reading, to_json, write_json
from upside.storage.folder import RUN, STUDY, RunFolder

Entrants = str | Sequence[Any] | Mapping[str, Any] | None


class Entrant(NamedTuple):
    """An algorithm by name, and the changes to its preset or defaults."""

    label: str
    algorithm: str
    changes: dict[str, Any]


def slug(label: str) -> str:
    """Return a file name for a label, which no other label has."""
    plain = re.sub(r"[^a-z0-9_-]+", "-", label.lower()).strip("-")[:60]
    return plain if plain == label else f"{plain}-{hashlib.sha256(label.encode()).hexdigest()[:6]}"


def _split(text: str) -> list[str]:
    """Split "ppo,dqn:net_arch=8,8" at the commas that are followed by another algorithm."""
    entries: list[str] = []
    for piece in filter(None, map(str.strip, text.split(","))):
        named = re.split(r"[:(\s]", piece)[0].lower() in algorithms.CLASS_NAMES
        if named or not entries or "=" not in entries[-1]:
            entries.append(piece)
        else:
            entries[-1] += f",{piece}"
    return entries


def _entrant(given: Any) -> Entrant:
    if isinstance(given, Algorithm):
        defaults = type(given)().values()
        changed = [
            f"{k}={getattr(v, '__name__', v)}"
            for k, v in given.values().items()
            if v != defaults[k]
        ]
        return Entrant(
            ":".join([given.name, *(changed or ["defaults"])]), given.name, given.values()
        )
    if not isinstance(given, str):
        raise UsageError(f"give an algorithm as a name or an instance, like PPO(), not {given}")
    name, *settings = re.split(r"[:,(\s]+(?=[\w-]+=)", given.strip().removesuffix(")"))
    changes = {
        key.replace("-", "_"): value for key, _, value in (s.partition("=") for s in settings)
    }
    return Entrant(given.strip(), algorithms.named(name).name, changes)


def entrants(given: Entrants, spec: Spec) -> list[Entrant]:
    """Read the user's list. With none, take one algorithm that fits from each family."""
    if given is None:
        values = ["dqn"] * (not spec.continuous_dims) + ["sac"] * (not spec.discrete_sizes)
        given = ["ppo", *values, "udrl-advantage", "es"]
    if isinstance(given, Mapping):
        return [_entrant(each)._replace(label=str(label)) for label, each in given.items()]
    listed = [given] if isinstance(given, str | Algorithm) else given
    chosen = [
        _entrant(part)
        for each in listed
        for part in (_split(each) if isinstance(each, str) else [each])
    ]
    labels = [entrant.label for entrant in chosen]
    if not labels or len(set(labels)) < len(labels):
        raise UsageError(f"name each algorithm to compare once, not {', '.join(labels) or 'none'}")
    return chosen


def run_folder(study: Path, label: str, seed: int) -> Path:
    return study / slug(label) / f"seed-{seed}"


@contextlib.contextmanager
def holding(out: str, fixed: dict[str, Any], growing: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Lock a study's folder: a new one, or one whose `fixed` part is the same. Give its plan."""
    folder, fixed = RunFolder(out), json.loads(to_json(fixed))
    if not (folder.path / STUDY).exists():
        folder.check_free()
    with locked(folder.path):
        earlier = read_json(folder.path / STUDY) if (folder.path / STUDY).exists() else fixed
        for name, value in fixed.items():
            if earlier.get(name) != value:
                raise UsageError(
                    f"{out} holds another study, with other {name}. Choose another folder."
                )
        for label, entry in earlier.get("entries", {}).items():
            if json.loads(to_json(growing["entries"].get(label, entry))) != entry:
                raise UsageError(f"{out} holds another entry named {label}. Choose another folder.")
        plan = earlier | growing
        if "entries" in earlier:
            seeds = sorted({*earlier["seeds"], *growing["seeds"]})
            plan |= {"entries": earlier["entries"] | growing["entries"], "seeds": seeds}
        write_json(folder.path / STUDY, plan)
        try:
            yield plan
        except (KeyboardInterrupt, SystemExit) as stop:
            stop.add_note(f"To go on: upside resume {shlex.quote(out)}")
            raise


def read_study(place: str | Path) -> Study:
    """Read a study's folder, or a run's as a study of one."""
    folder = RunFolder(place)
    if (folder.path / STUDY).exists():
        plan = read_json(folder.path / STUDY)
        if plan.get("kind") == "tune":
            return read_study(folder.path / "confirmation")
        with reading(folder.path / STUDY):
            entries = [
                Entry(
                    label,
                    [
                        Run(int(seed), run_folder(folder.path, label, int(seed)))
                        for seed in plan["seeds"]
                    ],
                )
                for label in plan["entries"]
            ]
            return Study(folder.path, plan["environment"]["name"], entries)
    description = folder.description()
    with reading(folder.path / RUN):
        entry = Entry(description["algorithm"], [Run(description["options"]["seed"], folder.path)])
        return Study(folder.path, description["environment"]["name"], [entry])
