"""Digests of an environment's code and of what it reads, by the names that a user knows them by."""

from __future__ import annotations

import argparse
import collections
import os
import sys
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import gymnasium as gym

from upside.core.secrets import is_secret, without_secrets
from upside.envs.data_files import file_digest
from upside.envs.source import Source
from upside.inspection.contents import Contents, digest
from upside.inspection.variables import Variables, is_users, names_in
from upside.task.unsteady import unsteady_names

Code = dict[str, list[str]]  # two files or variables may have one name
Part = tuple[str, str]  # a name and a digest

DATA_FILE = "the data file "
_ADDED_BY_MAKE = (
    gym.wrappers.TimeLimit,
    gym.wrappers.OrderEnforcing,
    gym.wrappers.PassiveEnvChecker,
)


def changed_parts(before: Code, now: Code) -> list[str]:
    """Name what differs, files first. What only one of the two has met is no evidence."""

    def differs(name: str) -> bool:
        first, second = collections.Counter(before[name]), collections.Counter(now[name])
        return not (first <= second or second <= first)

    return [name for name in now if name in before and differs(name)]


def environment_code(
    source: Source,
    layers: list[str],
    variables: Variables,
    changing: Collection[str],
    data: Iterable[str],
) -> Code:
    """Digest an environment alike, whether it was named by its file, module, class or id."""
    parts = [(DATA_FILE + os.path.basename(file), str(file_digest(file))) for file in data]
    parts += _reachable(variables, changing)
    parts.append(("the function that makes it", _digest(source.own_function)))
    parts.append(("its class or its wrappers", _digest(layers)))
    if source.id:
        parts.append(("its registration", _digest(gym.spec(source.id).kwargs)))
    code: Code = {}
    for name, value in parts:
        code[name] = sorted([*code.get(name, ()), value])
    return code


def code_of(kind: Any, variables: Variables) -> str:
    """Return one digest of a class and of all that it can reach."""
    return digest(repr([_digest(kind), *sorted(_reachable(variables))]))


def digest_without_secrets(value: Any) -> str:
    return digest(repr(without_secrets(Contents(value, whole=True).values)))


def _digest(value: Any) -> str:
    """Leave out the folders of absolute paths too, which change when a project is moved."""
    values = without_secrets(Contents(value, whole=True).values)
    for path, held in values.items():
        if isinstance(held, str) and os.path.isabs(held):
            values[path] = "" if os.path.isdir(held) else os.path.basename(held)
    return digest(repr(values))


def layers_of(env: Any) -> list[str]:
    """Name an environment's wrappers from the outside in, and then its class."""
    own = [] if type(env) in _ADDED_BY_MAKE else [type(env).__name__]
    is_wrapper = isinstance(env, gym.Wrapper | gym.vector.VectorWrapper)
    return own + layers_of(env.env) if is_wrapper else own


def _file(module: str) -> str | None:
    return getattr(sys.modules.get(module), "__file__", None)


def _reachable(variables: Variables, changing: Collection[str] = ()) -> Iterator[Part]:
    """A script's file does not count, since most of it is no part of the environment."""
    functions = (value for _, value in variables.items() if isinstance(value, types.FunctionType))
    mentioned = {name for function in functions for name in names_in(function)}
    imported_late = filter(is_users, mentioned & sys.modules.keys())
    for file in filter(
        None, map(_file, sorted({*variables.modules, *imported_late} - {"__main__"}))
    ):
        yield os.path.basename(file), str(file_digest(file))

    unsteady = {
        module: unsteady_names(_file(module) or "")
        for module in filter(is_users, variables.modules)
    }
    members = collections.defaultdict(list)
    for name, value in variables.items():
        has_code = isinstance(value, types.FunctionType | type)
        if has_code and not is_users(name.module) and not is_users(value.__module__):
            continue  # its file stands for it
        if has_code and name.owner:
            members[name.owner].append(name.attribute)
        written = any(f"{path}.".startswith((f"{name}.", f"{name}[")) for path in changing)
        hidden = is_secret(name.attribute, value) and not has_code
        if written or hidden or name.attribute in unsteady.get(name.module, ()):
            continue
        if isinstance(value, argparse.Namespace):  # most flags are the script's own business
            value = {flag: held for flag, held in vars(value).items() if flag in mentioned}
        yield ".".join(filter(None, name[1:])), _digest(value)
    for owner, names in members.items():
        yield f"the class {owner}", _digest(sorted(names))
