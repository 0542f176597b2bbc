"""Copying an environment that was given as an instance."""

from __future__ import annotations

import copy
import functools
from typing import Any

import gymnasium as gym

from upside.core.codec import Codec
from upside.envs.probe import fingerprint


class Borrowed(gym.Wrapper):
    """An environment that stays open when its borrower is done with it."""

    def close(self) -> None:
        pass


def copies_faithfully(env: gym.Env[Any, Any], codec: Codec) -> bool:
    """Whether a deep copy plays as the original does.

    A copy can still read the original through a closure, and that of an `EzPickle` is rebuilt from
    its arguments, without the changes made since.
    """
    try:
        twin = copy.deepcopy(env)
    except Exception:
        return False
    original = functools.partial(Borrowed, env)
    theirs, ours = fingerprint(lambda: twin, codec), fingerprint(original, codec)
    if isinstance(env.unwrapped, gym.utils.EzPickle):
        return theirs == ours and _plain_attributes(twin) == _plain_attributes(env)
    return theirs == ours or fingerprint(original, codec) != ours  # it may never repeat itself


def _plain_attributes(env: gym.Env[Any, Any]) -> dict[str, Any]:
    plain = bool | int | float | str
    return {name: value for name, value in vars(env.unwrapped).items() if isinstance(value, plain)}
