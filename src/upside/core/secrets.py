"""Keeping passwords and keys among an environment's arguments out of what is stored or shown."""

from __future__ import annotations

import functools
import re
import types
from collections.abc import Iterator, Mapping
from typing import Any

PLACEHOLDER = "<secret>"
_NAME = re.compile(r"password|secret|token|credential|api[_\- ]?key", re.IGNORECASE)
# A password may hold "/" or "@". Digits before a slash are a port.
_IN_URL = re.compile(r"(://[^\s:/]*:)(?!\d+[/?#])((?:(?!://)\S)+)(?=@)")
_IN_TEXT = re.compile(rf"""((?:{_NAME.pattern})\w*=)('[^']*'|"[^"]*"|[^\s&;,)]+)""", re.IGNORECASE)
_DEPTH = 12  # objects may refer to each other in a circle
_SHORTEST_IN_PROSE = 4  # hiding every "1" or "on" would garble a text and conceal nothing


def without_secrets(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy with a placeholder for each secret, at any depth."""
    return {
        _cleaned(name): PLACEHOLDER if is_secret(name, value) else _cleaned(value)
        for name, value in kwargs.items()
    }


def missing_secrets(recorded: Mapping[str, Any]) -> list[str]:
    """Return the names of the arguments that hold a placeholder anywhere."""
    return [name for name, value in recorded.items() if PLACEHOLDER in repr(value)]


def redacted(text: str, kwargs: Mapping[str, Any]) -> str:
    """Hide the secrets of these arguments in a text that may quote them, such as an error."""
    if kwargs:
        text = text.replace(repr(kwargs), repr(without_secrets(kwargs)))
    for secret in sorted(set(_secrets(kwargs)), key=len, reverse=True):
        if len(secret) >= _SHORTEST_IN_PROSE:
            text = text.replace(secret, PLACEHOLDER).replace(repr(secret)[1:-1], PLACEHOLDER)
    return _IN_URL.sub(rf"\1{PLACEHOLDER}", text)


def is_secret(name: Any, value: Any) -> bool:
    named = _NAME.search(str(name).replace(PLACEHOLDER, ""))
    return bool(named) and value is not None and not isinstance(value, bool)


def _cleaned(value: Any) -> Any:
    if type(value) is dict:
        return without_secrets(value)
    if type(value) in (list, tuple, set):
        return type(value)(map(_cleaned, value))
    for pattern in (_IN_URL, _IN_TEXT) if isinstance(value, str) else ():
        value = pattern.sub(rf"\1{PLACEHOLDER}", value)
    return value


def _secrets(value: Any, named: bool = False, depth: int = _DEPTH) -> Iterator[str]:
    if not depth:
        return
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _secrets(name, depth=depth - 1)
            yield from _secrets(item, named or is_secret(name, item), depth - 1)
    elif not named and (fields := _fields(value)):
        yield from _secrets(fields, depth=depth - 1)
    elif isinstance(value, list | tuple | set):
        for item in value:
            yield from _secrets(item, named, depth - 1)
    elif named:
        yield str(value)
    elif isinstance(value, str):
        for pattern in (_IN_URL, _IN_TEXT):
            yield from (found[2].strip("'\"") for found in pattern.finditer(value))


def _fields(value: Any) -> Mapping[str, Any]:
    if isinstance(value, functools.partial):
        return {"args": value.args} | value.keywords
    if isinstance(value, type | types.ModuleType):
        return {}
    names = getattr(type(value), "__match_args__", ())  # of named tuples and dataclasses
    return getattr(value, "__dict__", None) or {name: getattr(value, name, None) for name in names}
