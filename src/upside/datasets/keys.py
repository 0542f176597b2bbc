"""Storing any key of a dict under a name that HDF5 can hold, and getting the key back."""

from __future__ import annotations

import json
import operator
from collections import OrderedDict
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, unquote

from gymnasium import spaces

from upside.core.errors import UsageError

_ESCAPED = "key:"
TUPLE_ENTRY = "_index_"  # how Minari names the entries of a tuple


def escape(key: Any) -> str:
    """Leave an ordinary name as it is. "a/b" becomes key:"a%2Fb", and 7 becomes key:7."""
    if (
        isinstance(key, str)
        and key.isprintable()
        and key not in ("", ".")
        and "/" not in key
        and not key.startswith((_ESCAPED, TUPLE_ENTRY))
    ):
        return key
    try:
        return _ESCAPED + quote(json.dumps(key, default=operator.index), safe='"[], ')
    except TypeError:
        raise UsageError(f"the key {key!r} cannot be stored. Use a string or a number.") from None


def unescape(name: str) -> Any:
    if not name.startswith(_ESCAPED):
        return name
    try:
        key = json.loads(unquote(name.removeprefix(_ESCAPED)))
    except ValueError:
        return name
    return tuple(key) if isinstance(key, list) else key


def renamed(nested: Any, new_key: Callable[[Any], Any]) -> Any:
    """Rename every key of a nested space or value."""
    if isinstance(nested, spaces.Dict):
        return spaces.Dict(OrderedDict(renamed(nested.spaces, new_key)))
    if isinstance(nested, spaces.Tuple):
        return spaces.Tuple(renamed(nested.spaces, new_key))
    if isinstance(nested, dict):
        return {new_key(key): renamed(value, new_key) for key, value in nested.items()}
    if isinstance(nested, tuple):
        return tuple(renamed(value, new_key) for value in nested)
    return nested
