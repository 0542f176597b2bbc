"""Reading what an environment declares about itself."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np

from upside.core.codec import DEFAULT_LIMIT, Codec
from upside.core.errors import UsageError
from upside.core.protocols import Perception
from upside.core.spaces import without
from upside.envs.lane import env_name
from upside.envs.vector import is_vector


def is_compiled(env: Any) -> bool:
    """Whether this follows the `Env` protocol: its `reset` takes a key."""
    code = getattr(getattr(env, "reset", None), "__code__", None)
    positional = code is not None and code.co_argcount == 2 and not env.reset.__defaults__
    return positional and not isinstance(env, gym.Env)


def _declared_limit(env: Any) -> int | None:
    core = getattr(env, "unwrapped", env)
    if isinstance(core, gym.vector.SyncVectorEnv):
        return _declared_limit(core.envs[0])
    if isinstance(core, gym.vector.AsyncVectorEnv):
        limited = core.call("has_wrapper_attr", "_max_episode_steps")[0]
        return core.get_attr("_max_episode_steps")[0] if limited else None
    inner = env
    while isinstance(inner, gym.Wrapper):
        if isinstance(inner, gym.wrappers.TimeLimit):
            return int(inner._max_episode_steps)
        inner = inner.env
    if not isinstance(env, gym.Env) and getattr(env, "max_episode_steps", None):
        return int(env.max_episode_steps)
    spec = getattr(env, "spec", None)
    arguments = getattr(spec, "kwargs", {})
    if frames := arguments.get("max_num_frames_per_episode"):  # Atari's limit is in frames
        return frames // int(np.min(arguments.get("frameskip", 4)))
    return getattr(spec, "max_episode_steps", None)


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
    seen = Perception(**{name: getattr(perception, name) for name in Perception().values()})
    observations = without(_space(env, "observation_space"), seen.drop_keys)
    limit = limit or _declared_limit(env) or DEFAULT_LIMIT
    codec = Codec(
        observations,
        _space(env, "action_space"),
        seen,
        limit,
        delay_rewards,
        perception.info_metrics,
    )
    _ = codec.spec  # walks both spaces
    return codec
