"""Reading what an environment declares about itself."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import gymnasium as gym

from upside.core.codec import USUAL_LIMIT, Codec
from upside.core.errors import UsageError
from upside.core.protocols import Perception
from upside.core.sizes import check_sizes
from upside.core.spaces import without
from upside.envs.games import GAME_MARKS, PooledFrames, game_limit
from upside.envs.lane import env_name
from upside.envs.vector import is_vector

_NO_LIMIT = 2**31 - 1  # steps are counted in 32 bits, and EnvPool writes this for no limit


def is_compiled(env: Any) -> bool:
    """Whether this follows the `Env` protocol: its `reset` takes a key."""
    code = getattr(getattr(env, "reset", None), "__code__", None)
    positional = code is not None and code.co_argcount == 2 and not env.reset.__defaults__
    return positional and not isinstance(env, gym.Env)


def time_limit(env: Any, given: int | None) -> int | None:
    """Return the given limit on an episode's steps, or else the declared one, if there is any."""
    if given:
        return min(given, _NO_LIMIT - 1)
    return min((int(n) for n in _declared_limits(env) if n and 0 < n < _NO_LIMIT), default=None)


def _declared_limits(env: Any) -> Iterator[int | None]:
    """Yield the limits that each wrapper and the environment inside them declare."""
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        if isinstance(env, gym.wrappers.TimeLimit):
            yield env._max_episode_steps
        env = env.env
    if isinstance(env, gym.vector.SyncVectorEnv):
        yield _longest([time_limit(each, None) for each in env.envs])
    elif isinstance(env, gym.vector.AsyncVectorEnv):
        yield from _limits_in_workers(env)
    else:
        yield game_limit(env)
        yield getattr(getattr(env, "spec", None), "max_episode_steps", None)
        if not isinstance(env, gym.Env):
            yield getattr(env, "max_episode_steps", None)
        if is_vector(env) and isinstance(config := getattr(env, "config", None), dict):
            yield config.get("max_episode_steps")  # EnvPool's


def _limits_in_workers(env: gym.vector.AsyncVectorEnv) -> Iterator[int | None]:
    """Of nested `TimeLimit`s, workers show only the outermost. The others still truncate."""

    def all_have(name: str) -> bool:
        return all(env.call("has_wrapper_attr", name))

    if all_have("_max_episode_steps"):
        yield max(env.get_attr("_max_episode_steps"))
    if any(map(all_have, GAME_MARKS)):  # an emulator cannot be sent here, but one can be made
        with contextlib.closing(env.env_fns[0]()) as sample:
            yield time_limit(sample, None)


def _longest(limits: list[int | None]) -> int | None:
    return None if None in limits else max(filter(None, limits))


def _space(env: Any, name: str) -> gym.Space[Any]:
    space = getattr(env, f"single_{name}", getattr(env, name, None))
    if space is None:
        raise UsageError(f"{env_name(env)} has no {name}")
    return space


def describe(env: Any, perception: Perception, limit: int | None, delay_rewards: bool) -> Codec:
    """Return the codec of an environment, or refuse what is none or has unsupported spaces."""
    if not (isinstance(env, gym.Env) or is_vector(env) or is_compiled(env)):
        kind = f"{type(env).__module__}.{type(env).__name__}"
        raise UsageError(f"a {kind} is not a Gymnasium environment. Subclass gymnasium.Env.")
    seen = perception.perception
    if seen.pool_frames:
        PooledFrames(env)  # refuses anything but an Atari screen
    observations = without(_space(env, "observation_space"), seen.drop_keys)
    actions = _space(env, "action_space")
    check_sizes(observations, actions, seen)
    limit = time_limit(env, limit)
    codec = Codec(
        observations,
        actions,
        seen,
        limit or USUAL_LIMIT,
        delay_rewards,
        perception.info_metrics,
        limited=limit is not None,
    )
    _ = codec.spec  # walks both spaces
    return codec
