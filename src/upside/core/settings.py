"""Frozen dataclasses whose fields carry their own help text and legal range."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
import os
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

from upside.core.errors import UsageError, unknown
from upside.core.nesting import brief, check_depth

_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def setting(
    default: Any,
    help: str,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
) -> Any:
    """Declare a field of a `Settings` class. The range applies to each number in a tuple."""
    metadata = {"help": help, "least": least, "above": above, "most": most}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Converts each value to its field's type, text included, and refuses impossible ones."""

    def __new__(cls, **values: Any) -> Self:
        known = [field.name for field in dataclasses.fields(cls)]
        for name in values.keys() - known:
            raise unknown(f"{cls.__name__} setting", name, known)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            given, kind = getattr(self, field.name), field_types(type(self))[field.name]
            check_depth(given, field.name)
            try:
                value = _convert(given, kind)
            except TypeError, ValueError, KeyError, OverflowError:
                raise UsageError(
                    f"{field.name} must be {describe(kind)}, not {brief(given)}"
                ) from None
            _check_range(field, value)
            object.__setattr__(self, field.name, value)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some settings changed."""
        return dataclasses.replace(self, **changes)

    def values(self) -> dict[str, Any]:
        """Return the settings by name."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


field_types: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)


def shown(value: Any) -> str:
    """Write a value as `--set` would take it."""
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def describe(kind: Any) -> str:
    """Say in words which values a type takes."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return f"one of {', '.join(arguments)}"
    if origin in (types.UnionType, typing.Union):
        return " or ".join(map(describe, arguments))
    if origin is tuple:
        return f"a comma-separated list, each {describe(arguments[0])}"
    if origin is dict and arguments[1] is float:
        return "a mapping to finite numbers"
    words = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text"}
    return (words | {dict: "a mapping", type(None): "none"}).get(origin or kind, "a class")


def _convert(value: Any, kind: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    word = value.strip().lower() if isinstance(value, str) else None
    if origin in (types.UnionType, typing.Union):
        return None if value is None or word == "none" else _convert(value, arguments[0])
    if origin is Literal:
        return {option: option for option in arguments}[str(value).lower().replace("-", "_")]
    if origin is tuple:
        if word is not None:
            value = [item.strip() for item in value.strip("[]() ").split(",") if item.strip()]
        items = [value] if isinstance(value, numbers.Number) else value
        return tuple(_convert(item, arguments[0]) for item in items)
    if kind is bool:
        return {"1": True, "0": False, **_WORDS}[str(value).lower()]
    if kind in (int, float):
        number = float(value)
        if isinstance(value, bool) or not math.isfinite(number) or kind(number) != number:
            raise ValueError(value)
        return int(value) if kind is int and isinstance(value, int) else kind(number)
    if kind is str:
        return os.fspath(value)
    if origin is dict and arguments[1] is float:
        return {name: _convert(item, float) for name, item in dict(value).items()}
    if not (isinstance(value, Mapping) if origin is dict else callable(value)):
        raise TypeError(value)
    return value


def _check_range(field: dataclasses.Field[Any], value: Any) -> None:
    least, above, most = (field.metadata.get(key) for key in ("least", "above", "most"))
    for number in value if isinstance(value, tuple) else () if value is None else (value,):
        if least is not None and number < least:
            raise UsageError(f"{field.name} must be at least {least:,}, not {number}")
        if above is not None and number <= above:
            raise UsageError(f"{field.name} must be above {above:,}, not {number}")
        if most is not None and number > most:
            raise UsageError(f"{field.name} must be at most {most:,}, not {number}")
