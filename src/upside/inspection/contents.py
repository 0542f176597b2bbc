"""What an object holds, flattened into plain values that can be compared."""

from __future__ import annotations

import argparse
import collections
import datetime
import enum
import functools
import hashlib
import io
import itertools
import numbers
import os
import random
import sys
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

ITERATOR = "<iterator>"  # whose position cannot be read

_TEXTUAL = (numbers.Number, np.generic, enum.Enum, os.PathLike, datetime.date, datetime.timedelta)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_PLAIN_OBJECTS = (types.SimpleNamespace, argparse.Namespace)
_UNREAD = frozenset(sys.stdlib_module_names) - {"__main__"}
_DEPTH, _MOST_VALUES = 10, 200_000
_SAMPLED_ITEMS, _SAMPLED_NUMBERS = 64, 2**16


class Contents:
    """The values within an object, by their paths. None depends on an address or a process.

    By default large containers are sampled, which is enough to see most changes. With `whole` they
    are read in full, and random generators are left out, as no two processes agree on those.
    """

    def __init__(
        self, value: Any, path: str = "", whole: bool = False, opaque: tuple[type, ...] = ()
    ) -> None:
        self.values: dict[str, Any] = {}
        self.code: list[Any] = []  # the classes, functions and modules that were met
        self.objects: dict[int, Any] = {}  # by id
        self.size = 0  # of the arrays, in bytes
        self._whole, self._opaque = whole, opaque
        self._read(value, path, _DEPTH)

    def digest(self) -> str:
        """Return a short hash of the values."""
        return digest(repr(self.values))

    def _read(self, value: Any, path: str, depth: int) -> None:
        if value is None or type(value) in (bool, int, str, bytes):
            self.values[path] = value
        elif isinstance(value, np.integer) and not isinstance(value, np.timedelta64):
            self.values[path] = int(value)
        elif isinstance(value, _TEXTUAL):
            self.values[path] = str(value)  # so that NaN equals itself
        elif isinstance(value, type | types.ModuleType):
            self.values[path] = getattr(value, "__qualname__", "module")
            self.code.append(value)
        elif depth and len(self.values) < _MOST_VALUES and id(value) not in self.objects:
            self.objects[id(value)] = value
            self.code.append(value if isinstance(value, types.FunctionType) else type(value))
            try:
                self.values[path], children = self._summary(value), list(self._children(value))
            except Exception:  # reading may run anyone's code, or meet a thread that writes
                self.values[path], children = type(value).__name__, []
            for name, child in children:
                self._read(child, path + name, depth - 1)

    def _summary(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            self.size += value.nbytes
            return self._checksum(value)
        if isinstance(value, _GENERATORS):
            return None if self._whole else generator_state(value)
        if isinstance(value, types.FunctionType):
            return _code_digest(value.__code__)
        if isinstance(value, dict | list | tuple | set | frozenset | collections.deque):
            return len(value)
        if isinstance(value, itertools.count):
            return repr(value)
        is_log = isinstance(value, io.IOBase) and (value.closed or not value.readable())
        return ITERATOR if isinstance(value, Iterator) and not is_log else type(value).__name__

    def _checksum(self, array: np.ndarray) -> tuple[Any, ...]:
        stride = 1 if self._whole else array.size // _SAMPLED_NUMBERS + 1
        flat = np.ravel(array) if stride == 1 else array.flat[::stride]
        data = b"" if array.dtype.hasobject else np.asarray(flat).view(np.uint8).data
        return array.shape, zlib.crc32(data)

    def _children(self, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, dict):
            for number, (key, item) in self._sampled(value.items()):
                yield f"[{key!r}]" if isinstance(key, str | int) else f"[#{number}]", item
        elif isinstance(value, list | tuple | collections.deque):
            yield from ((f"[{number}]", item) for number, item in self._sampled(value))
        elif isinstance(value, set | frozenset):
            plain = sorted(repr(item) for item in value if isinstance(item, str | int | float))
            yield "[*]", digest(repr(plain))
        elif isinstance(value, np.ndarray):
            if value.dtype.hasobject:
                yield from ((f"[{number}]", item) for number, item in self._sampled(value.flat))
        elif isinstance(value, types.FunctionType):
            yield from ((f".{name}", item) for name, item in enclosed(value).items())
        elif not isinstance(value, self._opaque):
            yield from ((f".{name}", item) for name, item in _attributes(value).items())

    def _sampled(self, items: Any) -> Iterator[tuple[int, Any]]:
        stride = 1 if self._whole else len(items) // _SAMPLED_ITEMS + 1
        return zip(itertools.count(0, stride), itertools.islice(items, 0, None, stride))


def digest(data: str | bytes) -> str:
    data = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    return hashlib.sha256(data).hexdigest()[:16]


def generator_state(generator: Any) -> str:
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    if isinstance(generator, random.SystemRandom):
        return ITERATOR
    if hasattr(generator, "getstate"):
        return str(hash(generator.getstate()[1]))
    state = generator.get_state(legacy=False)["state"]
    return repr(Contents(state).values)


def enclosed(function: types.FunctionType) -> dict[str, Any]:
    """Return the values that a function keeps between calls: its closure and its defaults."""
    values = dict(enumerate(function.__defaults__ or ())) | (function.__kwdefaults__ or {})
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():
            values[name] = cell.cell_contents
    if function.__globals__ is vars(functools):
        values.pop("cache_token", None)  # `singledispatch` follows a counter of the whole process
    return {str(name): value for name, value in values.items()}


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def _code_digest(code: types.CodeType) -> str:
    parts = [
        (each.co_code, each.co_names, Contents(constants, whole=True).values)
        for each in nested_code(code)
        for constants in [[c for c in each.co_consts if not isinstance(c, types.CodeType)]]
    ]
    return digest(repr(parts))


def _attributes(value: Any) -> Mapping[str, Any]:
    """Return the attributes that can bear on an environment's behaviour."""
    kind = type(value)
    package = str(getattr(kind, "__module__", "")).partition(".")[0]
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, property):
        return {"get": value.fget, "set": value.fset}
    if isinstance(value, types.MethodType):
        return {"func": value.__func__, "self": value.__self__}
    if isinstance(value, functools.cached_property):
        return {"func": value.func}
    if package in _UNREAD and not isinstance(value, _PLAIN_OBJECTS):
        wrapped = getattr(value, "__wrapped__", None)  # static and class methods, and caches
        return {} if wrapped is None else {"func": wrapped}
    if package == "pandas" and hasattr(kind, "items"):
        return {"columns": [each.to_numpy() for _, each in _columns(value)]}
    attributes = dict(getattr(value, "__dict__", ()))
    for name in itertools.chain(*(vars(base).get("__slots__", ()) for base in kind.__mro__)):
        if not name.startswith("__"):
            attributes[name] = getattr(value, name, None)
    if isinstance(value, gym.Space):
        attributes.pop("_np_random", None)
    elif package == "gymnasium":
        # Their counters and timers are harmless, and what is not shows in the first steps.
        return {k: v for k, v in attributes.items() if k == "env" or callable(v)}
    return attributes


def _columns(table: Any) -> Any:
    return table.items() if table.ndim == 2 else [(None, table)]


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> set[str]:
    """Return the paths whose values differ, or that only one has."""
    absent = object()
    paths = first.keys() | second.keys()
    return {path for path in paths if first.get(path, absent) != second.get(path, absent)}
