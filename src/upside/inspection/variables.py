"""The module variables and class attributes that an environment's code can reach."""

from __future__ import annotations

import functools
import importlib
import site
import sys
import sysconfig
import types
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym

from upside.inspection.contents import Contents, enclosed, nested_code

_LARGEST_SENT = 2**28  # bytes
_CACHES = frozenset(("_abc_impl", "_is_protocol"))


class Name(NamedTuple):
    """Where a variable is."""

    module: str
    owner: str  # a class in the module, or nothing
    attribute: str

    def __str__(self) -> str:
        return f"{self.owner or self.module}.{self.attribute}"

    @property
    def importable(self) -> bool:
        """Whether another process gets it by importing. If not, it is pickled with its code."""
        return self.module != "__main__" and self.module in sys.modules and "<" not in self.owner

    def holder(self) -> Any:
        path = filter(None, self.owner.split("."))
        return functools.reduce(getattr, path, importlib.import_module(self.module))


class Original(NamedTuple):
    """A variable as it stood before any environment ran."""

    digest: str
    pickled: bytes | None  # None where it cannot be pickled


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = (sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    return *folders, *site.getsitepackages(), site.getusersitepackages()


def is_users(module: str) -> bool:
    """Whether a module is the user's own, and not an installed library's."""
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    if module.partition(".")[0] in ("upside", "gymnasium"):
        return False
    if not file:
        return module == "__main__" or module not in sys.modules
    return not (file.startswith(_library_folders()) or "site-packages" in file)


def names_in(function: types.FunctionType) -> list[str]:
    """Return the names of the globals and attributes that a function's code mentions."""
    return sorted({name for code in nested_code(function.__code__) for name in code.co_names})


class Variables:
    """Follows names from functions to their globals, and from objects to their classes.

    It stays within the user's own modules and the library that defines the environment.
    """

    def __init__(self) -> None:
        self.originals: dict[Name, Original] = {}
        self._namespaces: dict[Name, Mapping[str, Any]] = {}
        self._followed: dict[int, Any] = {}
        self._defined: dict[Name, tuple[Mapping[str, Any], set[str]]] = {}  # by module or class
        self._libraries: list[str] = []

    @property
    def modules(self) -> set[str]:
        return {name.module for name in self._namespaces}

    def follow(self, root: Any, home: str = "") -> None:
        """Add what can be reached from an object. `home` is the environment's own module."""
        package = home.partition(".")[0]
        if package not in ("", "upside", *sys.stdlib_module_names):
            self._libraries.append(f"{home if package == 'gymnasium' else package}.")
        pending = Contents(root).code
        for code in pending:
            if id(code) in self._followed:
                continue
            for name, namespace in self._mentioned_by(code):
                self._followed[id(code)] = code
                if name not in self._namespaces:
                    self._namespaces[name], value = namespace, namespace[name.attribute]
                    contents = Contents(value, whole=True)
                    pending += contents.code
                    if name.importable:
                        self.originals[name] = Original(
                            contents.digest(), _pickled(contents, value)
                        )

    def items(self) -> Iterator[tuple[Name, Any]]:
        for name, namespace in self._namespaces.items():
            yield name, namespace.get(name.attribute)

    def snapshot(self) -> dict[str, Any]:
        """Return what the variables hold, by path. A copy that is only listed shares nothing."""
        values: dict[str, Any] = {}
        for name, value in [*self.items(), *self._newcomers()]:
            if not isinstance(value, types.FunctionType) or enclosed(value):
                values |= Contents(value, str(name), opaque=(gym.Env,)).values
        return values

    def _newcomers(self) -> Iterator[tuple[Name, Any]]:
        """Yield the variables that exist only since the code ran, as `global state` makes them."""
        for place, (namespace, known) in self._defined.items():
            for attribute in sorted(namespace.keys() - known):
                value = namespace[attribute]
                if not (attribute.startswith("__") or isinstance(value, types.ModuleType)):
                    yield place._replace(attribute=attribute), value

    def _watch(self, module: str, owner: str, namespace: Mapping[str, Any]) -> None:
        self._defined.setdefault(Name(module, owner, ""), (namespace, set(namespace)))

    def _is_followed(self, module: Any) -> bool:
        if not isinstance(module, str):
            return False
        return is_users(module) or f"{module}.".startswith(tuple(self._libraries))

    def _mentioned_by(self, code: Any) -> Iterator[tuple[Name, Mapping[str, Any]]]:
        if isinstance(code, type):
            for base in filter(
                lambda base: self._is_followed(vars(base).get("__module__")), code.__mro__
            ):
                self._watch(base.__module__, base.__qualname__, vars(base))
                for attribute, value in list(vars(base).items()):
                    special = attribute.startswith("__") or attribute in _CACHES
                    if not special or isinstance(value, types.FunctionType):
                        yield Name(base.__module__, base.__qualname__, attribute), vars(base)
        elif isinstance(code, types.FunctionType) and self._is_followed(
            code.__globals__.get("__name__")
        ):
            yield from self._globals_of(code)

    def _globals_of(self, function: types.FunctionType) -> Iterator[tuple[Name, Mapping[str, Any]]]:
        names = names_in(function)
        imported = (vars(sys.modules[n]) for n in names if n in sys.modules and is_users(n))
        namespaces = [function.__globals__, *imported]
        for namespace in namespaces:
            self._watch(namespace["__name__"], "", namespace)
            # A module of settings may be read with getattr, so all its numbers and texts count.
            whole = namespace is not function.__globals__
            for attribute, value in list(namespace.items()):
                wanted = attribute in names or (whole and isinstance(value, int | float | str))
                if not wanted or attribute.startswith("__"):
                    continue
                if not isinstance(value, types.ModuleType):
                    yield Name(namespace["__name__"], "", attribute), namespace
                elif self._is_followed(value.__name__) and all(
                    vars(value) is not each for each in namespaces
                ):
                    namespaces.append(vars(value))


def _pickled(contents: Contents, value: Any) -> bytes | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return cloudpickle.dumps(value) if contents.size < _LARGEST_SENT else None
    except Exception:  # pickling runs the user's code, which may raise anything
        return None


def align(originals: Mapping[Name, Original]) -> str | None:
    """Give the variables here another process's values. Return the name of one that resists."""
    for name, (wanted, pickled) in originals.items():
        try:
            if _digest_here(name) != wanted and pickled is not None:
                setattr(name.holder(), name.attribute, cloudpickle.loads(pickled))
            if _digest_here(name) != wanted:
                return str(name)
        except Exception:
            return str(name)
    return None


def _digest_here(name: Name) -> str | None:
    namespace = vars(name.holder())
    if name.attribute not in namespace:
        return None
    return Contents(namespace[name.attribute], whole=True).digest()
