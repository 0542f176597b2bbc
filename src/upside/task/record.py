"""What a run stores about its environment: how to open it again, and how to tell it from others."""

from __future__ import annotations

import ast
import math
import os
import uuid
from inspect import Parameter
from pathlib import Path
from typing import Any, NamedTuple

from upside.core.errors import UsageError
from upside.core.nesting import brief
from upside.core.options import EnvOptions
from upside.core.secrets import missing_secrets, without_secrets
from upside.envs.loading import file_of
from upside.envs.source import Source, resolve
from upside.storage.trust import is_trusted
from upside.task.code import DATA_FILE, changed_parts, digest_without_secrets
from upside.task.identity import Identity
from upside.task.task import Task

Record = dict[str, Any]


def record_of(task: Task, folder: Path) -> Record:
    """Describe a probed task for the run or study in `folder`."""
    source, (plain, objects) = task.source, arguments_of(task.source)
    file = file_of(source.reference or "")
    return {
        "name": source.name,
        "reference": source.reference,
        "file": file and os.path.relpath(file, folder.resolve()),
        # As a Python literal, since JSON would turn tuples into lists and numeric keys into text.
        "env_kwargs": repr(plain) if plain else None,
        "objects": objects,
        "max_episode_steps": task.options.max_episode_steps,
        "logs": source.given is None,  # they stand in for the environment
        "time_limit": _time_limit(task),
        "identity": task.identity._asdict(),
        "id": uuid.uuid4().hex,
    }


def record_in(description: dict[str, Any]) -> Record:
    """Return the record of a run. In release 0.2.0 only its name shows that it was one of logs."""
    record, data = description["environment"], description["options"].get("data")
    named_after_them = data and Path(record["name"]).name == Path(data).name
    return {"logs": bool(named_after_them) and record["reference"] is None} | record


def reopening[Opening: EnvOptions](
    record: Record, folder: Path, options: Opening
) -> tuple[str, Opening]:
    """Return the recorded environment, if this user named it, and options with its arguments."""
    reference = record["reference"]
    if record.get("logs"):
        raise UsageError("the run learned from logs alone, so give the environment")
    if reference is None:
        raise UsageError(f"the run cannot open {record['name']} by itself, so give the environment")
    if record.get("file") and (file := folder.resolve() / record["file"]).is_file():
        reference = f"{os.path.normpath(file)}:{reference.rpartition(':')[2]}"
    if not is_trusted(record):
        shown = without_secrets(_recorded(record))
        arguments = f" with the arguments {shown}" if shown else ""
        found = "" if reference == record["reference"] else f" (found as {reference})"
        raise UsageError(
            "this run comes from elsewhere, and opening its environment would run "
            f"{record['reference']}{found}{arguments}. If you trust that, give it yourself, with "
            "--env and --env-kwargs or the arguments of those names."
        )
    return reference, with_recorded_arguments(record, reference, options)


def with_recorded_arguments[Opening: EnvOptions](
    record: Record, env: Any, options: Opening
) -> Opening:
    """Fill in the recorded arguments that are not given, as far as `env` takes them."""
    source = resolve(env, options)
    given, takes = source.arguments, source.takes
    plain = {k: v for k, v in _recorded(record).items() if k not in given and takes(k)}
    objects = [name for name in record.get("objects", ()) if name not in given and takes(name)]
    if unstored := [*missing_secrets(plain), *objects]:
        raise UsageError(
            f"the run does not store the value of {' and '.join(unstored)}. Give it again, with "
            f"--env-kwargs {unstored[0]}=... or with env_kwargs."
        )
    return options.replace(
        env_kwargs=plain | (options.env_kwargs or {}) or None,
        max_episode_steps=options.max_episode_steps or record["max_episode_steps"],
    )


class Changes(NamedTuple):
    """How a task differs from its record."""

    arguments: list[str]  # each in words
    behaviour: bool
    code: list[str]  # the files and variables

    @classmethod
    def of(cls, task: Task, record: Record) -> Changes:
        if record.get("logs"):
            return cls([], False, [])
        before = Identity.from_json(record.get("identity"))
        return cls(
            _changed_arguments(task, record),
            before is not None and not before.behaves_like(task.identity),
            changed_parts(before.code, task.identity.code) if before else [],
        )

    @property
    def make_another_task(self) -> bool:
        return bool(self.arguments) or self.behaviour

    def in_words(self, name: str) -> str | None:
        """Name the gravest difference, if there is any."""
        if self.arguments:
            return f"{name} has other arguments than the run recorded: {'; '.join(self.arguments)}"
        if self.behaviour:
            return f"{name} behaves otherwise than the run recorded, on the same seeds and actions"
        if not self.code:
            return None
        kind = "data" if self.code[0].startswith(DATA_FILE) else "code"
        return f"the {kind} of {name} is not what the run recorded: {self.code[0]} has changed"


def _recorded(record: Record) -> dict[str, Any]:
    return ast.literal_eval(record["env_kwargs"] or "{}")


def _time_limit(task: Task) -> int | None:
    return task.probed_codec.limit if task.probed_codec.limited else None


def _is_plain(value: Any) -> bool:
    """Whether a literal gives the value back, with its types."""
    if type(value) in (dict, list, tuple, set):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    if type(value) is float:
        return math.isfinite(value)
    return value is None or type(value) in (bool, int, str, bytes)


def arguments_of(source: Source) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the arguments that are plain data, and a digest of each other one."""
    values = without_secrets(source.arguments)
    plain = {name: value for name, value in values.items() if _is_plain(value)}
    return plain, {n: digest_without_secrets(v) for n, v in values.items() if n not in plain}


def _changed_arguments(task: Task, record: Record) -> list[str]:
    source, objects = task.source, record.get("objects", {})
    before, now = without_secrets(_recorded(record)), without_secrets(source.arguments)
    names = {*before, *objects} & now.keys()
    # Under another name, such as a lambda's, the same values may be passed out of our sight.
    # Release 0.2.0 stored no arguments unless all were plain data.
    all_stored = record["reference"] is not None or "objects" in record or before
    if record["name"] == source.name and source.factory and all_stored:
        names |= {*before, *objects, *now} - {*missing_secrets(before), *missing_secrets(now)}
    if "time_limit" in record:
        limits = record["time_limit"], _time_limit(task)
    else:
        limits = record["max_episode_steps"], task.options.max_episode_steps
    for values, limit in zip((before, now), limits, strict=True):
        values.setdefault("max_episode_steps", limit)
    defaults = {name: parameter.default for name, parameter in source.parameters.items()}

    def change(name: str) -> str | None:
        old, new = (
            values.get(name, defaults.get(name, Parameter.empty)) for values in (before, now)
        )
        if name in objects or not (_is_plain(new) or name not in now):
            same = (objects.get(name) or digest_without_secrets(old)) == digest_without_secrets(new)
            return None if same else f"{name} is another object"
        if _is_plain(old) and _is_plain(new) and old == new:
            return None
        shown = [brief(values[name]) if name in values else "not given" for values in (before, now)]
        return f"{name} was {shown[0]} and is {shown[1]}"

    return list(filter(None, map(change, sorted({*names, "max_episode_steps"}))))
