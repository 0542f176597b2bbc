"""Atari and ViZDoom: their ids, their time limits, and the protocols that they are played by."""

from __future__ import annotations

import contextlib
import importlib
import math
import re
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from upside.core.errors import UsageError, import_extra

ATARI, VIZDOOM = "ALE/*", "Vizdoom*"  # as presets.toml names them
GAME_MARKS = ("ale", "treat_episode_timeout_as_truncation")  # an attribute of each kind of game
_FRAMES_AN_ACTION = 4
_POOLED = {"screen": "pooled"}  # in `info`, so that a deployed agent can tell


def import_family(name: str) -> None:
    """Import the package that registers this id, if it names a game."""
    if name in gym.registry:
        return
    if name.startswith("Vizdoom"):
        import_extra("vizdoom.gymnasium_wrapper", "vizdoom", name)
    elif name.startswith("ALE/") or "NoFrameskip-v" in name:
        import_extra("ale_py", "atari", name)
    elif re.fullmatch(r"[A-Za-z]+-v[04]", name):  # Pong-v4, or another id mistyped
        with contextlib.suppress(ImportError):
            importlib.import_module("ale_py")


def family(env_id: str | None) -> str | None:
    """Return which kind of game a registered id names, if any."""
    if (env_id or "").startswith("Vizdoom"):
        return VIZDOOM
    entry_point = getattr(gym.registry.get(env_id or ""), "entry_point", None)
    module = entry_point if isinstance(entry_point, str) else getattr(entry_point, "__module__", "")
    return {"ale_py": ATARI, "vizdoom": VIZDOOM}.get(re.split("[.:]", module)[0])


def protocol(env_id: str, env_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the standard settings of a game that depend on its arguments.

    An action lasts four frames, unless the game skips frames itself. Atari screens are pooled,
    grey and 84 × 84, as in Mnih et al. 2015.
    """
    arguments = gym.spec(env_id).kwargs | dict(env_kwargs)
    is_atari = family(env_id) == ATARI
    skip = arguments.get("frameskip", 4) if is_atari else arguments.get("frame_skip", 1)
    settings: dict[str, Any] = {"action_repeat": _FRAMES_AN_ACTION if skip == 1 else 1}
    if is_atari and arguments.get("obs_type") != "ram":
        settings |= {"pool_frames": True, "grayscale": True, "resize": (84, 84)}
    return settings


def _is_atari(core: Any) -> bool:
    return hasattr(core, "ale") and hasattr(core, "_frameskip")


def _is_vizdoom(core: Any) -> bool:
    return hasattr(core, "game") and hasattr(core, GAME_MARKS[1])


def game_limit(core: Any) -> int | None:
    """Return the most steps of an unwrapped game, which counts its own limit in frames."""
    if _is_atari(core):
        frames, skip = core.ale.getInt("max_num_frames_per_episode"), core._frameskip
    elif _is_vizdoom(core):
        frames, skip = core.game.get_episode_timeout(), core.frame_skip
    else:  # ale-py's vector environment keeps its arguments only in its spec
        arguments = getattr(getattr(core, "spec", None), "kwargs", {})
        frames, skip = arguments.get("max_num_frames_per_episode"), arguments.get("frameskip", 4)
    return math.ceil(frames / np.min(skip)) if frames else None


def adapted(env: gym.Env[Any, Any], pool_frames: bool) -> gym.Env[Any, Any]:
    """Return a game wrapped as its protocol asks, and any other environment as it is."""
    if pool_frames:
        return PooledFrames(env)
    return _TimeoutTruncates(env) if _is_vizdoom(env.unwrapped) else env


def shows_raw_frames(info: Mapping[str, Any]) -> bool:
    """Whether this `info` comes from an Atari game that lacks `PooledFrames`."""
    return "episode_frame_number" in info and not _POOLED.keys() <= info.keys()


class PooledFrames(gym.Wrapper[Any, Any, Any, Any]):
    """Shows the brighter of an Atari game's last two frames in each pixel.

    Many games draw some sprites only in every other frame, so skipping four never shows them. The
    game itself, its rewards and its episodes stay as they are.
    """

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        core: Any = getattr(env, "unwrapped", env)
        if not _is_atari(core) or core._obs_type == "ram":
            raise UsageError("pool_frames applies only to the screen of a single Atari game")
        super().__init__(env)

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**arguments)
        return observation, info | _POOLED

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        # Pooling belongs beneath any other wrappers, yet the user's game must not stay changed.
        patches: Any = vars(self.unwrapped)
        patches["step"] = self._pooled_step
        try:
            return self.env.step(action)
        finally:
            patches.pop("step", None)

    def _pooled_step(self, action: Any) -> tuple[Any, ...]:
        game: Any = self.unwrapped
        step, skip = type(game).step, game._frameskip
        frames = skip if isinstance(skip, int) else int(game.np_random.integers(*skip))
        try:
            game._frameskip = frames - 1
            before, earned, *_ = step(game, action)
            game._frameskip = 1
            after, reward, terminated, truncated, info = step(game, action)
        finally:
            game._frameskip = skip
        old, new = (each["image"] if isinstance(each, dict) else each for each in (before, after))
        np.maximum(old, new, out=new)
        return after, earned + reward, terminated, truncated, info | _POOLED


class _TimeoutTruncates(gym.Wrapper[Any, Any, Any, Any]):
    """ViZDoom sets both flags at a time-out, and shows a black screen that has no value."""

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        self._latest, info = self.env.reset(**arguments)
        return self._latest, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        game = self.unwrapped.game
        if truncated and game.is_episode_timeout_reached() and not game.is_player_dead():
            return self._latest, reward, False, True, info
        self._latest = observation
        return observation, reward, terminated, truncated, info
