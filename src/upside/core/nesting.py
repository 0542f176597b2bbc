"""The bound on how deeply spaces, settings, masks and `info` may nest."""

from __future__ import annotations

import reprlib
from typing import Any

from upside.core.errors import UsageError

MAX_DEPTH = 64  # copying, pickling and JSON all recurse, several frames a level
_CONTAINERS = (dict, list, tuple, set, frozenset)
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 80


def too_deep(what: str) -> UsageError:
    return UsageError(f"{what} is nested more than {MAX_DEPTH} levels deep. Flatten it.")


def check_depth(value: Any, what: str) -> None:
    """Refuse plain data that nests too deeply. Data that refers to itself may pass."""
    level, seen = [value], set[int]()
    for _ in range(MAX_DEPTH + 1):
        fresh = {id(x): x for x in level if isinstance(x, _CONTAINERS) and id(x) not in seen}
        if not fresh:
            return
        seen.update(fresh)
        groups = (x.values() if isinstance(x, dict) else x for x in fresh.values())
        level = [item for group in groups for item in group]
    raise too_deep(what)


def brief(value: Any) -> str:
    """Show a value of any size or depth on part of one line."""
    return " ".join(_SHORT.repr(value).split())[:80]
