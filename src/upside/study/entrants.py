"""What a study compares: read from the user's list, or from its record."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from upside import algorithms
from upside.core.errors import UsageError
from upside.core.protocols import Algorithm
from upside.core.spec import Spec
from upside.inspection.variables import Variables
from upside.task.code import code_of
from upside.training.presets import Auto, Named, class_of, with_encoder

Entrants = Named | Sequence[Named] | Mapping[str, Named]
Kind = type[Algorithm[Any]]
_NAMES = (Auto.name, *algorithms.CLASS_NAMES)
_BEFORE_A_SETTING = re.compile(r"[:,(\s]+(?=[\w-]+=)")


class Entrant(NamedTuple):
    """An algorithm, and the changes to its preset or defaults."""

    label: str
    algorithm: Kind
    changes: dict[str, Any]

    def over(self, shared: Mapping[str, Any]) -> Entrant:
        """Add the changes that all entries share, and load any encoder that they name."""
        return self._replace(changes=with_encoder({**shared, **self.changes}))

    def to_json(self) -> dict[str, Any]:
        """Code of the user's own is only named. A digest tells one class from its next version."""
        data = {"algorithm": self.algorithm.name, "changes": stored(self.changes)}
        if algorithms.is_own(self.algorithm):
            data |= {"class": self.algorithm.__name__, "code": _code_of(self.algorithm)}
        return data


class OwnCode(NamedTuple):
    """The classes that a user gives again, since a study's file may come from anyone."""

    algorithms: Sequence[Kind] = ()
    encoder: Any = None

    @classmethod
    def of(cls, algorithm: Any, encoder: Any) -> OwnCode:
        """`algorithm` is a class or "file.py:Class", or several in a list or between commas."""
        listed = algorithm.split(",") if isinstance(algorithm, str) else algorithm or []
        kinds = map(class_of, listed if isinstance(listed, list | tuple) else [listed])
        return cls(list(kinds), with_encoder({"encoder": encoder})["encoder"])

    def algorithm_for(self, entry: Mapping[str, Any]) -> Kind | None:
        """Return the class that an entry or a run records as the user's own, if it was given."""
        named = [kind for kind in self.algorithms if kind.__name__ == entry.get("class")]
        return max(named, key=lambda kind: _code_of(kind) == entry.get("code"), default=None)

    def entrant(self, label: str, entry: Mapping[str, Any]) -> Entrant:
        """Invert `Entrant.to_json`."""
        own, changes = entry.get("class"), dict(entry["changes"])
        kind = self.algorithm_for(entry) if own else algorithms.named(entry["algorithm"])
        if kind is None:
            raise UsageError(
                f"this study has its own algorithm, {own}, and files hold no code. Give it again: "
                f"algorithm={own} in Python, or --algo file.py:{own}. Several go in a list, or "
                "between commas."
            )
        if str(changes.get("encoder")).lower() != "none":
            if self.encoder is None:
                raise UsageError("this study has its own encoder. Give it again, with --encoder.")
            changes["encoder"] = self.encoder
        return Entrant(label, kind, changes)


def stored(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Put a name in the place of any code. Release 0.2.0 stored an encoder's file as well."""
    names = {key: _name(value) for key, value in changes.items()}
    if isinstance(encoder := names.get("encoder"), str):
        names["encoder"] = encoder.rpartition(":")[2]
    return names


def label_of(kind: Kind) -> str:
    """Return an algorithm's name, or that of its class where the name is another's."""
    borrowed = "name" not in vars(kind) or kind.name in algorithms.CLASS_NAMES
    return kind.__name__ if algorithms.is_own(kind) and borrowed else kind.name


def entrants(given: Entrants) -> list[Entrant]:
    """Read the user's list."""
    if isinstance(given, Mapping):
        chosen = [_entrant(each)._replace(label=str(label)) for label, each in given.items()]
    else:
        chosen = [
            _entrant(part)
            for each in ([given] if isinstance(given, str | type | Algorithm) else given)
            for part in (_split(each) if isinstance(each, str) else [each])
        ]
    labels = [entrant.label for entrant in chosen]
    if not labels or len(set(labels)) < len(labels):
        raise UsageError(f"name each algorithm to compare once, not {', '.join(labels) or 'none'}")
    return chosen


def one_from_each_family(spec: Spec) -> list[Entrant]:
    values = ["dqn"] * (not spec.continuous_dims) + ["sac"] * (not spec.discrete_sizes)
    return entrants(["ppo", *values, "udrl-advantage", "es"])


def _name(value: Any) -> Any:
    return getattr(value, "__name__", type(value).__name__) if callable(value) else value


def _code_of(kind: Kind) -> str:
    variables = Variables()
    variables.follow(kind)
    return code_of(kind, variables)


def _split(text: str) -> list[str]:
    """Split "ppo,dqn:net_arch=8,8" at the commas that are followed by another algorithm."""
    entries: list[str] = []
    for piece in filter(None, map(str.strip, text.split(","))):
        head = _BEFORE_A_SETTING.split(piece)[0]
        named = head.lower() in _NAMES or (":" in head and "=" not in head)
        if named or not entries or "=" not in entries[-1]:
            entries.append(piece)
        else:
            entries[-1] += f",{piece}"
    return entries


def _entrant(given: Named) -> Entrant:
    if isinstance(given, str):
        return _entrant_in_words(given.strip())
    kind = class_of(given)
    if isinstance(given, type):
        return Entrant(label_of(kind), kind, {})
    defaults = kind().values()
    changed = [f"{k}={_name(v)}" for k, v in given.values().items() if v != defaults[k]]
    return Entrant(":".join([label_of(kind), *(changed or ["defaults"])]), kind, given.values())


def _entrant_in_words(text: str) -> Entrant:
    name, *settings = _BEFORE_A_SETTING.split(text.removesuffix(")"))
    place, colon, _ = name.partition(":")
    if colon and place.lower() in _NAMES:
        raise UsageError(f"give an entry's settings as {place}:name=value, not {text}")
    kind, pairs = class_of(name), (each.partition("=") for each in settings)
    label = label_of(kind) + text.removeprefix(name) if colon else text
    return Entrant(label, kind, {key.replace("-", "_"): value for key, _, value in pairs})
