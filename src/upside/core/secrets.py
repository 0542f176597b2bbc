"""Keeping passwords and keys among an environment's arguments out of what is stored or shown."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

PLACEHOLDER = "<secret>"
_NAME = re.compile(r"password|secret|token|credential|api[_\- ]?key", re.IGNORECASE)
# A password may hold "/" or "@". Digits before a slash are a port.
_IN_URL = re.compile(r"(://[^\s:/]*:)(?!\d+[/?#])((?:(?!://)\S)+)(?=@)")
_IN_TEXT = re.compile(rf"""((?:{_NAME.pattern})\w*=)('[^']*'|"[^"]*"|[^\s&;,)]+)""", re.IGNORECASE)
_SHORTEST_IN_PROSE = 4  # hiding every "1" or "on" would garble a text and conceal nothing


def without_secrets(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy with a placeholder for each secret, at any depth."""
    return {
        name: PLACEHOLDER if _is_secret(name, value) else _cleaned(value)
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


def _is_secret(name: Any, value: Any) -> bool:
    return bool(_NAME.search(str(name))) and value is not None and not isinstance(value, bool)


def _cleaned(value: Any) -> Any:
    if isinstance(value, Mapping):
        return without_secrets(value)
    if type(value) in (list, tuple):
        return type(value)(map(_cleaned, value))
    for pattern in (_IN_URL, _IN_TEXT) if isinstance(value, str) else ():
        value = pattern.sub(rf"\1{PLACEHOLDER}", value)
    return value


def _secrets(value: Any, named: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _secrets(item, named or _is_secret(name, item))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets(item, named)
    elif named:
        yield str(value)
    elif isinstance(value, str):
        for pattern in (_IN_URL, _IN_TEXT):
            yield from (found[2].strip("'\"") for found in pattern.finditer(value))
