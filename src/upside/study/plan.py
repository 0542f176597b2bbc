"""A study's folder, and whether a call may go on with the study that it holds."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import shlex
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from upside.core.errors import UpsideWarning, UsageError
from upside.core.options import Options
from upside.core.protocols import Perception
from upside.inspection.contents import digest
from upside.report.results import Entry, Run, Study
from upside.storage import trust
from upside.storage.files import locked, read_json, reading, to_json, write_json
from upside.storage.folder import POLICY, RUN, STUDY, RunFolder
from upside.storage.ownership import JOURNAL, checksum
from upside.study.entrants import stored
from upside.task.record import Changes, record_of
from upside.task.task import Task

Plan = dict[str, Any]  # the contents of study.json
INPUTS = ("data", "preset", "start_from")  # the options that name files
_SHARED = (
    "steps",
    "seconds",
    "until",
    *INPUTS,
    "delay_rewards",
    "compiled",
    "eval_episodes",
    "tensorboard",
    "device",
)
_SPACES = ("observation_space", "action_space")
# An instance is stored with all its settings, and one of release 0.2.0 lacked these.
_LATER_SETTINGS = {"pool_frames": False}


def slug(label: str) -> str:
    """Return a file name for a label, which no other label has."""
    plain = re.sub(r"[^a-z0-9_-]+", "-", label.lower()).strip("-")[:60]
    return plain if plain == label else f"{plain}-{hashlib.sha256(label.encode()).hexdigest()[:6]}"


def run_folder(study: Path, label: str, seed: int) -> Path:
    return study / slug(label) / f"seed-{seed}"


def spaces_of(task: Task) -> dict[str, Any]:
    """Return the spaces as JSON holds them, with the perception under which they were probed."""
    codec = json.loads(to_json(task.codec.to_json()))
    return {name: codec[name] for name in (*_SPACES, "perception")}


def recorded_perception(folder: Path) -> Perception | None:
    """Return the perception that a probe needs, to be compared with the study in this folder."""
    if not (folder / STUDY).exists():
        return None
    with reading(folder / STUDY):
        spaces = _has_runs(folder) and _recorded_spaces(folder, read_json(folder / STUDY))
        return Perception(**spaces["perception"]) if spaces else None


def recorded_options(folder: Path, plan: Plan) -> dict[str, Any]:
    """Return the options that a study's runs share, with its files wherever the project is now."""
    files = {name: folder.resolve() / each["file"] for name, each in plan.get("inputs", {}).items()}
    found = {name: os.path.normpath(file) for name, file in files.items() if file.exists()}
    return {name: value for name, value in (plan["options"] | found).items() if name in _SHARED}


@contextlib.contextmanager
def holding(task: Task, options: Options, wanted: Plan) -> Iterator[Plan]:
    """Lock a study's folder, if it is new or `wanted` only adds to its study. Give the plan."""
    folder = RunFolder(options.out or "")
    if not (folder.path / STUDY).exists():
        folder.check_free()
    shared = {
        "environment": record_of(task, folder.path),
        "spaces": spaces_of(task),
        "options": {name: getattr(options, name) for name in _SHARED},
        "inputs": _inputs(options, folder.path),
    }
    plan = json.loads(to_json(wanted | shared))
    with locked(folder.path):
        if (folder.path / STUDY).exists():
            earlier = read_json(folder.path / STUDY)
            with reading(folder.path / STUDY):
                _check_same_study(folder, earlier, plan)
                if _has_runs(folder.path):
                    _check_same_task(folder, earlier, task)
                plan = _merged(earlier, plan)
        write_json(folder.path / STUDY, plan)
        trust.remember(plan["environment"])
        try:
            yield plan
        except (KeyboardInterrupt, SystemExit) as stop:
            stop.add_note(f"To go on: upside resume {shlex.quote(folder.shown)}")
            raise


def read_study(place: str | Path) -> Study:
    """Read a study's folder, or a run's as a study of one."""
    folder = RunFolder(place)
    if (folder.path / STUDY).exists():
        plan = read_json(folder.path / STUDY)
        if plan.get("kind") == "tune":
            return read_study(folder.path / "confirmation")
        with reading(folder.path / STUDY):
            seeds = list(map(int, plan["seeds"]))
            entries = [
                Entry(label, [Run(seed, run_folder(folder.path, label, seed)) for seed in seeds])
                for label in plan["entries"]
            ]
            return Study(folder.path, plan["environment"]["name"], entries)
    description = folder.description()
    with reading(folder.path / RUN):
        entry = Entry(description["algorithm"], [Run(description["options"]["seed"], folder.path)])
        return Study(folder.path, description["environment"]["name"], [entry])


def _runs(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"*/seed-*/{RUN}"))


def _has_runs(folder: Path) -> bool:
    return bool(_runs(folder)) or (folder / JOURNAL).exists()


def _recorded_spaces(folder: Path, plan: Plan) -> dict[str, Any] | None:
    """A study of release 0.2.0 has them only in its runs."""
    return plan.get("spaces") or next((read_json(run)["codec"] for run in _runs(folder)), None)


def _inputs(options: Options, folder: Path) -> dict[str, dict[str, str]]:
    """Say where the files that the runs read lie, seen from the study, and what they hold."""
    inputs = {}
    for name in INPUTS:
        if (given := getattr(options, name)) and (path := Path(given).expanduser()).exists():
            within = path.glob(POLICY if name == "start_from" else "**/*")
            files = sorted(filter(Path.is_file, within)) if path.is_dir() else [path]
            inputs[name] = {
                "file": os.path.relpath(path.resolve(), folder.resolve()),
                "checksum": digest("".join(map(checksum, files))),
            }
    return inputs


def _check_same_study(folder: RunFolder, earlier: Plan, plan: Plan) -> None:
    def refuse(what: str) -> UsageError:
        return UsageError(f"{folder.shown} holds another {what}. Choose another folder.")

    def differs(option: str) -> bool:
        files = [each.get("inputs", {}).get(option) for each in (earlier, plan)]
        if all(files):
            return files[0]["checksum"] != files[1]["checksum"]
        return earlier["options"].get(option) != plan["options"][option]

    if earlier["kind"] != plan["kind"]:
        raise refuse(f"study, made by {earlier['kind']}")
    if changed := list(filter(differs, _SHARED)):
        raise refuse(f"study, with other options ({', '.join(changed)})")
    pairs = [("search", earlier, plan)] if plan["kind"] == "tune" else []
    pairs += [
        (f"entry named {label}", entry, plan["entries"].get(label))
        for label, entry in earlier.get("entries", {}).items()
    ]
    for what, before, now in pairs:
        if now is None:
            continue
        if any(before.get(key) != now.get(key) for key in ("algorithm", "class")):
            raise refuse(f"{what}, for {before.get('class', before['algorithm'])}")
        if before.get("code") != now.get("code"):
            raise refuse(f"{what}: the code of {now['class']} has changed")
        if _LATER_SETTINGS | stored(before["changes"]) != _LATER_SETTINGS | now["changes"]:
            raise refuse(f"{what}, with other settings")


def _check_same_task(folder: RunFolder, earlier: Plan, task: Task) -> None:
    record, name = earlier["environment"], task.source.name
    before, now = _recorded_spaces(folder.path, earlier), spaces_of(task)
    changes, known = Changes.of(task, record), "identity" in record
    if before and (spaces := [space for space in _SPACES if before[space] != now[space]]):
        difference = f"{name} has another {spaces[0].replace('_', ' ')}"
    elif not known and record["name"] != name:
        difference = f"they ran on {record['name']}, not on {name}"
    elif changes.arguments:
        difference = "; ".join(changes.arguments)
    elif changes.behaviour:
        difference = f"{name} now behaves otherwise, on the same seeds and actions"
    elif changes.code:
        difference = f"the code of {name} has changed, or a value that it reads (a comment counts)"
    else:
        if not known:
            warnings.warn(
                f"{folder.shown} is a study of release 0.2.0, which did not record the code or the "
                f"behaviour of {name}. Its runs are kept, though these may have changed since.",
                UpsideWarning,
                stacklevel=6,
            )
        return
    raise UsageError(
        f"{folder.shown} holds runs of another task: {difference}. A study keeps to one task, so "
        "undo the change or choose another folder."
    )


def _merged(earlier: Plan, plan: Plan) -> Plan:
    """Keep the entries and the seeds of earlier calls."""
    if "entries" not in earlier:
        return earlier | plan
    seeds = sorted({*earlier["seeds"], *plan["seeds"]})
    return earlier | plan | {"entries": earlier["entries"] | plan["entries"], "seeds": seeds}
