"""Every way of naming an environment, reduced to a function that makes one."""

from __future__ import annotations

import functools
import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from upside.core.errors import (
    EnvironmentFault,
    UpsideError,
    UsageError,
    missing_extra,
    unknown,
)
from upside.core.options import EnvOptions
from upside.envs.games import import_family
from upside.envs.lane import env_name


@dataclass(frozen=True)
class Source:
    """An environment that has been named but perhaps not yet made."""

    name: str
    make: Callable[[], Any] | None  # None where an instance was given
    instance: Any = None
    reference: str | None = None  # text that names it again, from any folder
    id: str | None = None  # in Gymnasium's registry
    customised: bool = False  # whether it gets arguments
    factory: Callable[..., Any] | None = None  # the user's class or function, which takes them


class PortableId(str):
    """An id that takes its registration along when it is sent to another process."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _register, (gym.registry[self],)


def _register(spec: EnvSpec) -> str:
    if isinstance(spec.entry_point, str):  # its package may register it
        importlib.import_module(spec.entry_point.partition(":")[0])
    gym.registry.setdefault(spec.id, spec)
    return spec.id


def split(reference: str) -> tuple[str, str]:
    """Split "place:name" into a module or an absolute file, or nothing, and the name."""
    place, _, name = reference.rpartition(":")
    if name.endswith(".py"):
        raise UsageError(f"say which name in {reference} to use: {reference}:Name")
    return str(Path(place).expanduser().resolve()) if place.endswith(".py") else place, name


def load_module(place: str) -> ModuleType:
    """Import a module by name, or a file by path with its neighbours importable."""
    is_file = place.endswith(".py")
    if is_file and not os.path.isfile(place):
        raise UsageError(f"there is no file {place}")
    if (folder := os.path.dirname(place) if is_file else os.getcwd()) not in sys.path:
        sys.path.append(folder)
    try:
        return _load_file(place) if is_file else importlib.import_module(place)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{place}.".startswith(f"{error.name}."):
            raise UsageError(f"there is no module {place!r}. Is it installed?") from None
        raise EnvironmentFault(
            f"importing {place} raised {type(error).__name__}: {error}"
        ) from error


def _load_file(path: str) -> ModuleType:
    name = Path(path).stem
    importlib.invalidate_caches()
    found = importlib.util.find_spec(name) if name.isidentifier() and name != "__main__" else None
    if found and found.origin and os.path.realpath(found.origin) == path:
        return importlib.import_module(name)
    name = f"upside_file_{hashlib.sha256(path.encode()).hexdigest()[:12]}"  # its own name is taken
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _defined_in(module: ModuleType) -> list[str]:
    own = (n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__)
    return [name for name in own if not name.startswith("_")]


def load_object(reference: str) -> Any:
    """Return what "file.py:name" or "module:name" names."""
    place, name = split(reference)
    if not place:
        raise UsageError(f"expected file.py:name or module:name, not {reference!r}")
    module = load_module(place)
    if not hasattr(module, name):
        raise unknown(f"name in {os.path.basename(place)}", name, _defined_in(module))
    return getattr(module, name)


def _lookup(place: str, name: str) -> Any:
    """Return a class, a factory or an instance, or None if the name is a registered id."""
    module = load_module(place) if place else None
    if module and hasattr(module, name):
        return getattr(module, name)
    import_family(name)
    if name in gym.registry:
        return None
    if module:
        own = _defined_in(module)
        advice = f"{os.path.basename(place)} defines: {', '.join(own)}." if own else ""
        raise unknown("environment", name, [*gym.registry, *own], advice or "Is it registered?")
    advice = "Name your own as file.py:Name, and another package's as module:id."
    raise unknown("environment", name, gym.registry, advice)


def _make_named(place: str, name: str, kwargs: dict[str, Any], limit: int | None) -> Any:
    if (found := _lookup(place, name)) is not None:
        return found(**kwargs)
    try:
        ours: dict[str, Any] = {"max_episode_steps": limit, "disable_env_checker": True}
        return gym.make(name, **ours | kwargs)
    except (gym.error.DependencyNotInstalled, ImportError):
        for extra in ("box2d", "mujoco"):
            if f"gymnasium.envs.{extra}" in str(gym.spec(name).entry_point):
                raise missing_extra(extra, name) from None
        raise


def _guarded(name: str, make: Callable[[], Any]) -> Any:
    try:
        return make()
    except UpsideError:
        raise
    except Exception as error:
        raise EnvironmentFault(f"making {name} raised {type(error).__name__}: {error}") from error


def _is_instance(env: Any) -> bool:
    return hasattr(env, "step") and not isinstance(env, type)


def resolve(env: Any, options: EnvOptions) -> Source:
    """Work out what `env` names, without making it."""
    kwargs = dict(options.env_kwargs or {})
    if isinstance(env, str):
        place, name = split(env)
        found = _lookup(place, name)
        reference = f"{place}:{name}" if place else PortableId(name)
        registered = name if found is None else None
        make = functools.partial(_make_named, place, name, kwargs, options.max_episode_steps)
    else:
        found, reference, registered = env, None, None
        spec = getattr(env, "spec", None)
        name = getattr(spec, "id", "") or getattr(env, "__name__", "") or env_name(env)
        make = functools.partial(env, **kwargs) if callable(env) else env
    if _is_instance(found):
        if kwargs:
            raise UsageError(f"env_kwargs cannot be applied to {name}, which is already made")
        return Source(name, None, found, reference)
    if found is not None and not callable(found):
        raise UsageError(
            f"{found!r:.60} is not an environment, its id or a function that makes one"
        )
    guarded = functools.partial(_guarded, name, make)
    return Source(name, guarded, None, reference, registered, bool(kwargs), found)
