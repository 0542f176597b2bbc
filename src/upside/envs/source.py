"""Every way of naming an environment, reduced to a function that makes one."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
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
from upside.envs.arguments import Factory
from upside.envs.games import import_family
from upside.envs.lane import env_name
from upside.envs.loading import defined_in, load_module, split


@dataclass(frozen=True)
class Source:
    """An environment that has been named but perhaps not yet made."""

    name: str
    make: Callable[[], Any] | None  # None where an instance was given
    instance: Any = None
    reference: str | None = None  # text that names it again, from any folder
    id: str | None = None  # in Gymnasium's registry
    customised: bool = False  # whether it gets arguments
    factory: Factory | None = None  # the user's class or function, with those arguments
    given: Any = None  # as the user gave it

    @property
    def arguments(self) -> dict[str, Any]:
        """What the class or function is given, with a partial's positional arguments by name."""
        if self.factory is None:
            return {}
        function = self.factory.function
        if not isinstance(function, functools.partial):
            return self.factory.kwargs
        given = zip(_parameters_of(function.func).values(), function.args, strict=False)
        named = {p.name: value for p, value in given if p.kind is p.POSITIONAL_OR_KEYWORD}
        return named | self.factory.kwargs

    @property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return _parameters_of(self.factory.function) if self.factory else {}

    def takes(self, name: str) -> bool:
        """Whether it can be given an argument of this name."""
        return any(p.name == name or p.kind is p.VAR_KEYWORD for p in self.parameters.values())

    @property
    def own_function(self) -> Any:
        """The user's function that makes it, if it is more than a class with `arguments`."""
        if self.factory is None or self.id:
            return None
        function = self.factory.function
        named = len(self.arguments) - len(self.factory.kwargs)
        if isinstance(function, functools.partial) and len(function.args) == named:
            function = function.func
        return None if isinstance(function, type) else function


def _parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # compiled code may have no signature
        return inspect.signature(lambda **kwargs: None).parameters


class PortableId(str):
    """An id that takes its registration along when it is sent to another process."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _register, (gym.registry[self],)


def _register(spec: EnvSpec) -> str:
    if isinstance(spec.entry_point, str):  # its package may register it
        importlib.import_module(spec.entry_point.partition(":")[0])
    gym.registry.setdefault(spec.id, spec)
    return spec.id


def _lookup(place: str, name: str) -> Any:
    """Return a class, a factory or an instance, or None if the name is a registered id."""
    module = load_module(place) if place else None
    if module and hasattr(module, name):
        return getattr(module, name)
    import_family(name)
    if name in gym.registry:
        return None
    if module:
        own = defined_in(module)
        advice = f"{os.path.basename(place)} defines: {', '.join(own)}." if own else ""
        raise unknown("environment", name, [*gym.registry, *own], advice or "Is it registered?")
    advice = "Name your own as file.py:Name, and another package's as module:id."
    raise unknown("environment", name, gym.registry, advice)


def _make_registered(name: str, limit: int | None, /, **kwargs: Any) -> Any:
    try:
        ours: dict[str, Any] = {"max_episode_steps": limit, "disable_env_checker": True}
        return gym.make(name, **ours | kwargs)
    except gym.error.DependencyNotInstalled, ImportError:
        for extra in ("box2d", "mujoco"):
            if f"gymnasium.envs.{extra}" in str(gym.spec(name).entry_point):
                failure = missing_extra(extra, name)
                if extra == "box2d":
                    failure.add_note("Box2D is built from source, with SWIG and a C++ compiler.")
                raise failure from None
        raise


def _guarded(name: str, make: Callable[[], Any]) -> Any:
    try:
        return make()
    except UpsideError:
        raise
    except (Exception, SystemExit) as error:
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
    else:
        found, reference, registered = env, None, None
        spec = getattr(env, "spec", None)
        named = env.func if isinstance(env, functools.partial) else env
        name = getattr(spec, "id", "") or getattr(named, "__name__", "") or env_name(named)
    if _is_instance(found):
        if kwargs:
            raise UsageError(f"env_kwargs cannot be applied to {name}, which is already made")
        return Source(name, None, found, reference, given=env)
    if registered:
        found = functools.partial(_make_registered, name, options.max_episode_steps)
    if not callable(found):
        raise UsageError(
            f"{found!r:.60} is not an environment, its id or a function that makes one"
        )
    factory = Factory(found, kwargs)
    guarded = functools.partial(_guarded, name, factory)
    return Source(name, guarded, None, reference, registered, bool(kwargs), factory, env)
