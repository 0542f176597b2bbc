"""What a run stores about its environment: how to open it again, and how to tell it from others."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import os
import uuid
from pathlib import Path
from typing import Any, NamedTuple

from upside.core.errors import UsageError
from upside.core.nesting import brief
from upside.core.options import EnvOptions
from upside.core.secrets import missing_secrets, without_secrets
from upside.envs.source import Source, resolve
from upside.inspection.contents import Contents
from upside.storage.trust import is_trusted
from upside.task.identity import Identity
from upside.task.task import Task

Record = dict[str, Any]


def record_of(task: Task, folder: Path) -> Record:
    """Describe a probed task for the run or study in `folder`."""
    source, (plain, objects) = task.source, _arguments(task.source)
    place = (source.reference or "").rpartition(":")[0]
    return {
        "name": source.name,
        "reference": source.reference,
        "file": os.path.relpath(place, folder.resolve()) if place.endswith(".py") else None,
        # As a Python literal, since JSON would turn tuples into lists and numeric keys into text.
        "env_kwargs": repr(plain) if plain else None,
        "objects": objects,
        "max_episode_steps": task.options.max_episode_steps,
        "identity": task.identity._asdict(),
        "id": uuid.uuid4().hex,
    }


def reopening[Opening: EnvOptions](
    record: Record, folder: Path, options: Opening
) -> tuple[str, Opening]:
    """Return the recorded environment, if this user named it, and options with its arguments."""
    reference = record["reference"]
    if reference is None:
        raise UsageError(f"the run cannot open {record['name']} by itself, so give the environment")
    if record.get("file") and (file := folder.resolve() / record["file"]).is_file():
        reference = f"{os.path.normpath(file)}:{reference.rpartition(':')[2]}"
    if not is_trusted(record):
        arguments = f" with the arguments {record['env_kwargs']}" * bool(record["env_kwargs"])
        raise UsageError(
            "this run comes from elsewhere, and opening its environment would run "
            f"{reference}{arguments}. If you trust that, give it yourself, with "
            "--env and --env-kwargs or the arguments of those names."
        )
    return reference, with_recorded_arguments(record, reference, options)


def with_recorded_arguments[Opening: EnvOptions](
    record: Record, env: Any, options: Opening
) -> Opening:
    """Fill in the recorded arguments that are not given, as far as `env` takes them."""
    given = getattr(env, "keywords", {}) if isinstance(env, functools.partial) else {}
    given, takes = given | (options.env_kwargs or {}), _taker(env, options)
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
    code: bool

    @classmethod
    def of(cls, task: Task, record: Record) -> Changes:
        before = Identity.from_json(record.get("identity"))
        return cls(
            _changed_arguments(task, record),
            before is not None and not before.behaves_like(task.identity),
            before is not None and before.code != task.identity.code,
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
        return f"the code of {name} is not what the run recorded" if self.code else None


def _recorded(record: Record) -> dict[str, Any]:
    return ast.literal_eval(record["env_kwargs"] or "{}")


def _arguments(source: Source) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the arguments that are plain data, and a digest of each other one."""
    plain, objects = {}, {}
    for name, value in without_secrets(source.factory.kwargs if source.factory else {}).items():
        try:
            plain[name] = ast.literal_eval(repr(value))
        except ValueError, SyntaxError:
            objects[name] = Contents(value, whole=True).digest()
    return plain, objects


def _taker(env: Any, options: EnvOptions) -> Any:
    """Return a test of whether the environment takes an argument of some name."""
    factory = resolve(env, options).factory
    with contextlib.suppress(ValueError):
        parameters = inspect.signature(factory.function).parameters if factory else {}
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            return lambda name: name in parameters
    return lambda name: True


def _changed_arguments(task: Task, record: Record) -> list[str]:
    plain, objects = _arguments(task.source)
    before, now = without_secrets(_recorded(record)) | record.get("objects", {}), plain | objects
    secrets = {*missing_secrets(before)} ^ {*missing_secrets(now)}
    # Under another name, such as a lambda's, the same values may be passed out of our sight.
    same_name = record["name"] == task.source.name and task.source.factory
    if record["reference"] is None and "objects" not in record and not before:
        same_name = False  # release 0.2.0 stored no arguments unless all were plain data
    names = before.keys() | now.keys() if same_name else before.keys() & now.keys()
    names -= secrets - (before.keys() & now.keys())
    before["max_episode_steps"] = before.get("max_episode_steps", record["max_episode_steps"])
    now["max_episode_steps"] = now.get("max_episode_steps", task.options.max_episode_steps)

    def shown(values: dict[str, Any], name: str) -> str:
        return brief(values[name]) if name in values else "not given"

    return [
        f"{name} is another object"
        if name in objects or name in record.get("objects", ())
        else f"{name} was {shown(before, name)} and is {shown(now, name)}"
        for name in sorted({*names, "max_episode_steps"})
        if (name in before, before.get(name)) != (name in now, now.get(name))
    ]
