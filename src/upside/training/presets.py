"""Choosing an algorithm's settings: the defaults, then any preset, then the user's changes."""

from __future__ import annotations

import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from upside import algorithms
from upside.algorithms.ppo import PPO
from upside.core.errors import UsageError, unknown
from upside.core.nesting import check_depth, too_deep
from upside.core.options import Options
from upside.core.protocols import Algorithm, Imitator, Perception
from upside.core.settings import field_types
from upside.envs import games
from upside.envs.loading import load_object
from upside.envs.source import Source

Named = str | Algorithm[Any] | type[Algorithm[Any]]


class Choice(NamedTuple):
    algorithm: Algorithm[Any]
    steps: int
    preset: str | None
    given: Mapping[str, Any] | None = None  # the settings that are fixed, if the rest may be suited
    budgeted: bool = True  # false where the steps are only the algorithm's default
    reasons: tuple[str, ...] = ()  # where `auto` made the choice

    @property
    def is_automatic(self) -> bool:
        return isinstance(self.algorithm, Auto)


@dataclass(frozen=True, kw_only=True)
class Auto(PPO):
    """Stands in for the algorithm until the probe has been made."""

    name = "auto"


def presets() -> dict[str, dict[str, dict[str, Any]]]:
    return tomllib.loads(resources.files(__package__).joinpath("presets.toml").read_text())


def read_preset(file: str) -> dict[str, Any]:
    """Return the entries of a TOML file of settings, with any headings dropped."""
    try:
        table = tomllib.loads(Path(file).expanduser().read_text("utf-8-sig"))
    except FileNotFoundError:
        raise UsageError(f"there is no preset file {file}") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{file} is not a TOML file in UTF-8: {error}") from None
    except RecursionError:
        raise too_deep(file) from None
    check_depth(table, file)
    entries: dict[str, Any] = {}
    pending = list(table.items())
    for name, value in pending:
        key = name.strip().lower().replace("-", "_").replace(" ", "_")
        if isinstance(value, dict):
            pending += [
                *value.items(),
                *[("algorithm", name)] * (name.lower() in algorithms.CLASS_NAMES),
            ]
        elif entries.setdefault(key, value) != value:
            raise UsageError(f"{file} gives {key} twice: {entries[key]!r} and {value!r}")
    if not entries:
        raise UsageError(f"{file} holds no settings")
    return entries


def algorithm_meant(named: str | None, preset: str | None, changes: Iterable[str]) -> str:
    """Return the algorithm that was named, or else that of a preset file or of a setting."""
    entries = read_preset(preset) if preset and not named else {}
    learners = field_types(PPO).keys() - field_types(Perception).keys() - {"n_envs"}
    implied = "ppo" if learners & {*entries, *changes} else Auto.name
    return named or str(entries.get("algorithm", "")).strip() or implied


def built_in(name: str, source: Source, options: Options) -> tuple[dict[str, Any], str | None]:
    """Return an algorithm's preset, and its name. `auto` reads only those of a family of games."""
    values: dict[str, Any] = {}
    used, standard = None, not (source.customised or options.max_episode_steps or name == Auto.name)
    family = games.family(source.id)
    for pattern, table in presets().items():
        found = table.get("all", {}) | table.get(PPO.name if name == Auto.name else name, {})
        delayed_too = found.pop("delayed_too", False)
        tuned = pattern == source.id and standard and (delayed_too or not options.delay_rewards)
        if found and (tuned or pattern == family):
            values, used = values | found, pattern
    if family and source.id:
        values |= games.protocol(source.id, options.env_kwargs or {})
    return values, used


def _named(name: str) -> type[Algorithm[Any]]:
    if name.lower() not in (names := [Auto.name, *algorithms.CLASS_NAMES]):
        raise unknown("algorithm", name, names)
    return Auto if name.lower() == Auto.name else algorithms.named(name)


def class_of(algorithm: Named) -> type[Algorithm[Any]]:
    """Return the class that a name, "file.py:Class", an instance or a class stands for."""
    found: Any = algorithm
    if isinstance(algorithm, str):
        found = load_object(algorithm) if ":" in algorithm else _named(algorithm)
    kind = found if isinstance(found, type) else type(found)
    if not issubclass(kind, Algorithm):
        raise UsageError(
            f"give the algorithm as a name, a class or an instance, like PPO(), not {algorithm}"
        )
    if not hasattr(kind, "name"):
        raise UsageError(f'{kind.__name__} needs a name: name: ClassVar[str] = "..."')
    return kind


def with_encoder(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Load an encoder that is named as "file.py:Name"."""
    if isinstance(own := changes.get("encoder"), str) and own.lower() != "none":
        return {**changes, "encoder": load_object(own)}
    return dict(changes)


def choose(
    algorithm: Named | None, changes: Mapping[str, Any], source: Source, options: Options
) -> Choice:
    changes = with_encoder(changes)
    from_file = read_preset(options.preset) if options.preset else {}
    meant_for = str(from_file.pop("algorithm", "")).strip().lower()
    # A preset file may come from anyone, so it names no code to load.
    kind = (
        class_of(algorithm) if algorithm else _named(algorithm_meant(None, options.preset, changes))
    )
    own = algorithms.is_own(kind) and kind is not Auto
    if isinstance(algorithm, Algorithm):
        values, used = algorithm.values(), None
    else:
        values, used = built_in("" if own else kind.name, source, options)
    if meant_for not in ("", kind.name):
        raise UsageError(f"{options.preset} is for {meant_for}, not for {kind.name}")
    if kind is Auto:
        _check_unambiguous({*from_file, *changes} - {"steps"})
    values |= from_file
    budgeted = options.steps is not None or "steps" in values
    steps = Options(steps=values.pop("steps", kind.default_steps)).steps or kind.default_steps
    chosen = kind(**values | changes)
    if options.data and not isinstance(chosen, Imitator):
        raise UsageError(f"{kind.name} cannot learn from logs. Use udrl-advantage, udrl or ppo.")
    fixed = own or used or isinstance(algorithm, Algorithm)
    given = None if fixed else {name: getattr(chosen, name) for name in values | changes}
    steps = steps if options.steps is None else options.steps
    return Choice(chosen, steps, options.preset or used, given, budgeted)


def _check_unambiguous(names: set[str]) -> None:
    """Refuse a setting that does not mean the same to every algorithm that `auto` may choose."""
    tables = [field_types(algorithms.named(name)) for name in ("ppo", "dqn", "sac")]
    shared = [name for name in tables[0] if name != "n_steps" and all(name in t for t in tables)]
    for name in sorted(names.difference(shared)):
        owners = [a for a in algorithms.CLASS_NAMES if name in field_types(algorithms.named(a))]
        if not owners:
            raise unknown("setting", name, tables[0])
        raise UsageError(
            f"auto does not take {name}, whose meaning depends on the algorithm. "
            f"Name one that has it: {', '.join(owners)}."
        )
