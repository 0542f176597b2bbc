"""Writing what a Python environment shows into a time step, checked and stacked."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from upside.core.codec import MASK_KEY, Codec
from upside.core.observations import BadValue, not_finite

EMPTY_MASK = "an action mask that allows no action, before the episode's end"


def find_mask(
    observation: Any, info: Mapping[str, Any], method: Callable[[], Any] | None
) -> tuple[Any, str | None]:
    """Return the action mask and where it was found, or None for both."""
    if MASK_KEY in info:
        return info[MASK_KEY], f'info["{MASK_KEY}"]'
    if isinstance(observation, dict) and MASK_KEY in observation:
        return observation[MASK_KEY], f'observation["{MASK_KEY}"]'
    if method is not None:
        return method(), "action_masks()"
    return None, None


class Sensor:
    """Fills one lane's arrays in place. Training and `Agent.act` both see through this."""

    def __init__(
        self, codec: Codec, vector: np.ndarray, images: list[np.ndarray], mask: np.ndarray
    ) -> None:
        self._observations, self._actions = codec.observations, codec.actions
        self._frames = codec.spec.frames
        self._arrays, self.mask = [vector, *images], mask
        self._newest = vector[len(vector) - len(vector) // self._frames :]
        self._all_legal = True
        self._plain = codec.observations.plain_shape if self._frames == 1 else None
        self._plain_mask = mask.shape if isinstance(codec.action_space, spaces.Discrete) else None
        mask[:] = True

    def see(self, observation: Any, first: bool) -> None:
        """Copy in an observation. The first of an episode fills the whole stack."""
        plain = type(observation) is np.ndarray and observation.shape == self._plain
        if plain and observation.dtype.kind == "f":
            vector = self._newest[:] = observation
        else:
            vector, images = self._observations.encode(observation)
            for stack, frame in zip(self._arrays, (vector, *images), strict=True):
                _push(stack, frame, self._frames, first)
        if not math.isfinite(self._newest.dot(self._newest)):
            index = int(np.abs(vector).argmax())
            value, name = vector[index], self._observations.field_at(index)
            if math.isfinite(value):
                raise BadValue(f"a value in {name} that is too large to learn from")
            raise BadValue(f"{not_finite(value)} value in {name}")

    def allow(self, mask: Any, over: bool = False) -> None:
        """Copy in a mask. None allows everything, as does an empty one after the last step."""
        plain = type(mask) is np.ndarray and mask.shape == self._plain_mask
        if plain and mask.dtype.kind in "biu" and any(mask.tobytes()):
            self.mask[:], self._all_legal = mask, False
            return
        if mask is not None and self.mask.size:
            flags, empty = self._actions.playable(self._actions.encode_mask(mask))
            if empty and not over:
                raise BadValue(EMPTY_MASK)
            self.mask[:], self._all_legal = flags, False
        elif not self._all_legal:
            self.mask[:], self._all_legal = True, True


def _push(stack: np.ndarray, frame: np.ndarray, frames: int, first: bool) -> None:
    width = frame.shape[-1]
    if frames == 1:
        stack[:] = frame
    elif first:
        stack[:] = np.tile(frame, frames)
    elif width:
        # Shifting the flat array moves each frame down one place, in a single contiguous copy.
        flat = stack.reshape(-1)
        flat[:-width] = flat[width:]
        stack[..., -width:] = frame
