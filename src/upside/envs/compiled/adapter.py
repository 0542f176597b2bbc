"""A compiled environment behind Gymnasium's interface."""

from __future__ import annotations

import weakref
from typing import Any

import gymnasium as gym
import jax
import numpy as np

from upside.core.codec import MASK_KEY
from upside.core.experience import Tensor
from upside.core.protocols import Env, Outcome
from upside.maths.precision import jit


def reset_key(seed: Tensor) -> Tensor:
    return jax.random.key(seed)


def step_key(seed: Tensor, elapsed: Tensor) -> Tensor:
    return jax.random.fold_in(reset_key(seed), elapsed + 2**30)


def info_of(env: Env, state: Any) -> dict[str, Any]:
    """Return the `info` of a state: its mask, if the environment has the method."""
    return {MASK_KEY: env.action_masks(state)} if hasattr(env, "action_masks") else {}


class AsGymnasium(gym.Env[Any, Any]):
    """Plays the same episode for a seed as the compiled collector does. It has no time limit."""

    def __init__(self, env: Env) -> None:
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.compiled = env
        if (functions := _JITTED.get(id(env))) is None:
            functions = _JITTED[id(env)] = _Jitted(env)
        self._functions = functions

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._seed = int(self.np_random.integers(2**31)) if seed is None else seed % 2**31
        self._elapsed = 0
        self._state, shown = self._functions.reset(self._seed)
        return jax.tree.map(np.array, shown)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._state, shown = self._functions.step(self._state, action, self._seed, self._elapsed)
        self._elapsed += 1
        (observation, reward, terminated, truncated), info = jax.tree.map(np.array, shown)
        return observation, float(reward), bool(terminated), bool(truncated), info


class _Jitted:
    """One compilation for all the lanes of an environment."""

    def __init__(self, env: Env) -> None:
        def reset(seed: Tensor) -> tuple[Any, Any]:
            state, observation = env.reset(reset_key(seed))
            return state, (observation, info_of(env, state))

        def step(state: Any, action: Any, seed: Tensor, elapsed: Tensor) -> tuple[Any, Any]:
            state, outcome = env.step(state, action, step_key(seed, elapsed))
            return state, (Outcome(*outcome), info_of(env, state))

        self.reset, self.step = jit(reset), jit(step)


_JITTED: weakref.WeakValueDictionary[int, _Jitted] = weakref.WeakValueDictionary()
