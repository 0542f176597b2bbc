"""The names that arrays have in files. They are declared, so a rename is no format change."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

_DECLARED: dict[type, dict[str, str]] = {}


def stored[Class: type](*same: str, **renamed: str) -> Callable[[Class], Class]:
    """Declare what each field of a pytree is called in files: as it is, or `field="name"`.

    Every field that holds arrays must be listed, so that renaming one fails at once. A field that
    is called "" adds nothing to the names of the arrays inside it.
    """

    def declare(kind: Class) -> Class:
        names = {name: name for name in same} | renamed
        if names.keys() != set(_array_fields(kind)):
            raise TypeError(f"{kind.__name__} stores {_array_fields(kind)}, not {list(names)}")
        _DECLARED[kind] = names
        return kind

    return declare


def _array_fields(kind: Any) -> list[str]:
    if not dataclasses.is_dataclass(kind):
        return list(kind._fields)
    return [field.name for field in dataclasses.fields(kind) if not field.metadata.get("static")]


def declared_names(kind: type) -> dict[str, str] | None:
    """Return the name in files of each field. None for a user's class, or a library's."""
    return _DECLARED.get(kind)
