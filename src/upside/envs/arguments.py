"""Giving each copy of an environment arguments that no other has changed."""

from __future__ import annotations

import contextlib
import copy
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from upside.inspection.contents import Contents, differences, enclosed
from upside.inspection.variables import is_users, names_in

_LARGE = 2**24  # bytes of arrays


class Factory:
    """Calls the user's function or class, each time as if it were the first.

    A constructor may pop from its arguments or scale them. Those in `kwargs` are copied for each
    call. Those that the function holds itself, as `lambda: Plant(config)` does, are put back.
    """

    def __init__(self, function: Callable[..., Any], kwargs: Mapping[str, Any]) -> None:
        if isinstance(function, functools.partial):
            inner, args, kwargs = function.func, function.args, function.keywords | dict(kwargs)
            function = functools.partial(inner, *args) if args else inner
        self.function, self.kwargs = function, dict(kwargs)
        self._shared: set[str] | None = None  # large arguments that the constructor leaves alone
        self._had: dict[int, Any] = {}
        self._consumed: list[tuple[Any, Any]] = []  # each with a copy from before the first call

    def __call__(self) -> Any:
        self.restore()
        own = {
            name: value if name in (self._shared or ()) else _copied(value)
            for name, value in self.kwargs.items()
        }
        return self.function(**own) if self._shared is not None else self._first_call(own)

    def holds(self, env: Any) -> bool:
        """Whether the function had this instance before it was first called."""
        return id(getattr(env, "unwrapped", env)) in self._had

    def restore(self) -> None:
        for target, original in self._consumed:
            fresh = copy.deepcopy(original)
            if isinstance(target, np.ndarray):
                target[...] = fresh
            else:
                _fields(target).clear()
                _fields(target).update(_fields(fresh))

    def _first_call(self, own: dict[str, Any]) -> Any:
        values = _values_of(self.function)
        self._had = Contents(values).objects
        held = [(value, Contents(value)) for value in filter(_is_configuration, values)]
        saved = [(value, _copied(value), seen) for value, seen in held if seen.size < _LARGE]
        given = {name: Contents(value) for name, value in own.items()}
        env = self.function(**own)
        self._shared = {
            name
            for name, seen in given.items()
            if seen.size > _LARGE and seen.values == Contents(own[name]).values
        }
        self._consumed = [
            (value, original)
            for value, original, seen in saved
            if original is not value and _was_consumed(seen.values, Contents(value).values)
        ]
        return env


def _copied(value: Any) -> Any:
    """Copy as deeply as can be. A connection or a lock is passed on as it is."""
    with contextlib.suppress(Exception):
        return copy.deepcopy(value)
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value


def _fields(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else vars(value)


def _values_of(function: Any) -> list[Any]:
    if isinstance(function, functools.partial):
        return [*function.args, *_values_of(function.func)]
    if isinstance(function, type):
        return [*(getattr(function.__init__, "__defaults__", None) or ())]  # type: ignore[misc]
    if isinstance(function, types.FunctionType) and is_users(function.__module__):
        return [*enclosed(function).values(), *map(function.__globals__.get, names_in(function))]
    return []


def _is_configuration(value: Any) -> bool:
    """A list is not taken for one: a factory may hand out its ports or licences from it."""
    if callable(value) or isinstance(value, types.ModuleType) or hasattr(value, "step"):
        return False
    return isinstance(value, dict | np.ndarray) or hasattr(value, "__dict__")


def _was_consumed(before: dict[str, Any], after: dict[str, Any]) -> bool:
    """Whether a value was lost or changed. Counting copies and filling a cache are neither."""
    return any(
        path not in after
        or not (
            before[path] is None or (type(before[path]) is int and after[path] == before[path] + 1)
        )
        for path in differences(before, after) & before.keys()
    )
