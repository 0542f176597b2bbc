"""Choosing an algorithm's settings: the defaults, then any preset, then the user's changes."""

from __future__ import annotations

import fnmatch
import tomllib
from collections.abc import Mapping
from importlib import resources
from typing import Any, NamedTuple

from upside import algorithms
from upside.core.errors import UsageError
from upside.core.options import Options
from upside.core.protocols import Algorithm
from upside.envs.source import Source, load_object


class Choice(NamedTuple):
    algorithm: Algorithm[Any]
    steps: int
    preset: str | None


def presets() -> dict[str, dict[str, dict[str, Any]]]:
    return tomllib.loads(resources.files(__package__).joinpath("presets.toml").read_text())


def choose(
    algorithm: str | Algorithm[Any], changes: Mapping[str, Any], source: Source, options: Options
) -> Choice:
    if isinstance(own := changes.get("encoder"), str) and own.lower() != "none":
        changes = {**changes, "encoder": load_object(own)}
    if isinstance(algorithm, Algorithm):
        return Choice(algorithm.replace(**changes), options.steps or algorithm.default_steps, None)
    if not isinstance(algorithm, str):
        raise UsageError(
            f"give the algorithm as a name or an instance, like PPO(), not {algorithm}"
        )
    kind, used = algorithms.named(algorithm), None
    values: dict[str, Any] = {}
    standard = not (source.customised or options.delay_rewards or options.max_episode_steps)
    for pattern, table in presets().items():
        found = table.get("all", {}) | table.get(kind.name, {})
        if found and fnmatch.fnmatchcase(source.id or "", pattern) and (standard or "*" in pattern):
            values, used = values | found, pattern
    steps = values.pop("steps", kind.default_steps)
    return Choice(kind(**values | dict(changes)), options.steps or steps, used)
