"""Turning the steps of a live environment into logged episodes."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from upside.core.codec import MASK_KEY, Codec
from upside.core.errors import UsageError
from upside.core.observations import BadValue, read
from upside.core.spaces import assemble, leaves
from upside.datasets.actions import ExactEncoder
from upside.datasets.dataset import LoggedEpisode


class _Row(NamedTuple):
    """A state and the step that led to it, copied before the environment reuses its arrays."""

    action: list[np.ndarray]
    observation: list[np.ndarray]
    reward: float
    info: dict[str, Any]
    mask: np.ndarray | None


class EpisodeRecorder:
    """Takes one episode after another, and refuses a step that could not be learned from."""

    def __init__(self, codec: Codec) -> None:
        self.spaces = codec.observation_space, codec.action_space
        self._actions, self._encode = codec.actions, ExactEncoder(codec.actions)
        self._rows: list[_Row] = []

    def add(self, action: Any, observation: Any, reward: float, info: Mapping[Any, Any]) -> None:
        """Note a step. An episode's first is its reset, whose action and reward are ignored."""
        mask = info.get(MASK_KEY) if self._actions.discrete_sizes else None
        self._rows.append(
            _Row(
                self._checked(action) if self._rows else [],
                _copied(self.spaces[0], observation),
                reward,
                _numbers({key: value for key, value in info.items() if key != MASK_KEY}),
                None if mask is None else self._actions.encode_mask(mask),
            )
        )

    def finish(self, terminated: bool) -> LoggedEpisode:
        rows, self._rows = self._rows, []
        infos = _stacked_infos([row.info for row in rows])
        if any(row.mask is not None for row in rows):
            everything = np.ones(sum(self._actions.discrete_sizes))
            masks = [everything if row.mask is None else row.mask for row in rows]
            infos[MASK_KEY] = np.array(masks, np.int8)
        return LoggedEpisode(
            _stacked(self.spaces[0], [row.observation for row in rows]),
            _stacked(self.spaces[1], [row.action for row in rows[1:]]),
            np.array([row.reward for row in rows[1:]]),
            terminated,
            infos,
            str,
        )

    def _checked(self, action: Any) -> list[np.ndarray]:
        try:
            self._encode(action)
        except BadValue as error:
            raise UsageError(
                f"the policy returned {error} (step {len(self._rows)} of its episode). "
                "Only actions in the action space can be learned from."
            ) from None
        values = zip(_copied(self.spaces[1], action), leaves(self.spaces[1], ""), strict=True)
        return [
            (value if leaf.dtype.kind == "f" else np.rint(1.0 * value)).astype(leaf.dtype)
            for value, (_, leaf) in values
        ]


def _copied(space: gym.Space[Any], member: Any) -> list[np.ndarray]:
    return [read(member, path, leaf.shape, np).copy() for path, leaf in leaves(space, "")]


def _stacked(space: gym.Space[Any], members: list[list[np.ndarray]]) -> Any:
    """Return a nested batch, in the space's own types wherever those lose nothing."""
    arrays = []
    for (_, leaf), values in zip(leaves(space, ""), zip(*members, strict=True), strict=True):
        array = np.array(values)
        with np.errstate(all="ignore"):
            cast = array.astype(leaf.dtype, copy=False)
        arrays.append(cast if cast is array or (cast == array).all() else array)
    return assemble(space, iter(arrays).__next__)


def _numbers(info: Mapping[Any, Any]) -> dict[str, Any]:
    """Copy what is numeric. Keys become text, as they do in the names of info metrics."""
    numbers: dict[str, Any] = {}
    for key, value in info.items():
        if isinstance(value, Mapping):
            numbers[f"{key}"] = _numbers(value)
        elif value is not None:
            try:
                array = np.asarray(value)
                array = array.astype(float if array.dtype == object else array.dtype)
            except Exception:  # any object may be there, and may raise anything
                continue
            if array.size and array.dtype.kind in "fiub":
                numbers[f"{key}"] = array
    return numbers


def _stacked_infos(infos: list[dict[str, Any]]) -> dict[str, Any]:
    """Stack each entry that keeps one shape, with NaN in the steps that lacked it."""
    by_key: dict[str, dict[int, Any]] = collections.defaultdict(dict)
    for row, info in enumerate(infos):
        for key, value in info.items():
            by_key[key][row] = value
    stacked: dict[str, Any] = {}
    for key, values in by_key.items():
        dicts = {row: value for row, value in values.items() if isinstance(value, dict)}
        nested = _stacked_infos([dicts.get(row, {}) for row in range(len(infos))]) if dicts else {}
        arrays = {row: value for row, value in values.items() if row not in dicts}
        if len({array.shape for array in arrays.values()}) > 1:
            arrays = {row: array.reshape(()) for row, array in arrays.items() if array.size == 1}
        if arrays:
            stacked[key] = _padded(arrays, len(infos))
            # The key cannot hold both, and a nested metric has this name anyway.
            stacked |= {f"{key}.{inner}": value for inner, value in nested.items()}
        elif nested:
            stacked[key] = nested
    return stacked


def _padded(arrays: dict[int, np.ndarray], rows: int) -> np.ndarray:
    present = np.array(list(arrays.values()))
    if len(present) == rows:
        return present
    padded = np.full((rows, *present.shape[1:]), np.nan)
    padded[list(arrays)] = present
    return padded
