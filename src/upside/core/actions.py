"""From a policy's output to a member of the action space, and from masks to arrays."""

from __future__ import annotations

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from upside.core.errors import UsageError
from upside.core.experience import Tensor
from upside.core.observations import BadValue, read
from upside.core.spaces import assemble, field_name, leaves
from upside.core.spec import Path


class _Choices:
    """A Discrete, MultiDiscrete or MultiBinary leaf."""

    def __init__(self, space: Any) -> None:
        self.space, self.start = space, getattr(space, "start", 0)
        counts = space.n if isinstance(space, spaces.Discrete) else getattr(space, "nvec", 2)
        self.counts = np.broadcast_to(counts, space.shape).ravel().tolist()
        self.size = len(self.counts)

    def decode(self, indices: Tensor, xp: ModuleType) -> Tensor:
        return indices.astype(int) + self.start

    def encode(self, value: np.ndarray) -> np.ndarray | None:
        indices = (value - self.start).ravel()
        return (
            indices
            if ((indices >= 0) & (indices < self.counts) & (indices % 1 == 0)).all()
            else None
        )

    def legal(self, mask: Any, xp: ModuleType) -> Tensor:
        """Flatten this leaf's mask, given in the form that its `sample` method takes."""
        if mask is None:
            return xp.ones(sum(self.counts), bool)
        mask = _flatten(mask, xp)
        if isinstance(self.space, spaces.MultiBinary) and mask.size == self.size:
            if mask.dtype == bool:  # says which switches may be on
                return xp.stack([xp.ones_like(mask), mask], axis=-1).ravel()
            return xp.stack([mask != 1, mask != 0], axis=-1).ravel()
        return mask != 0


class _Dials:
    """A Box leaf. An end at the far limit of its type counts as open, like an infinite one."""

    def __init__(self, space: spaces.Box) -> None:
        self.space, self.size = space, space.low.size
        self._whole = space.low.dtype.kind != "f"
        far = 2**31 - 1 if self._whole else 1e15
        low, high = space.low.astype(float), space.high.astype(float)
        wide = high / 2 - low / 2 >= far / 2
        has_low, has_high = ~wide | (low > -far), ~wide | (high < far)
        self.bounded = has_low & has_high
        low, high = np.where(has_low, low, 0), np.where(has_high, high, 0)
        one_sided = np.where(has_low, low + 1, np.where(has_high, high - 1, 0))
        self._centre = np.where(self.bounded, (low + high) / 2, one_sided)
        self.reach = np.where(self.bounded, (high - low + self._whole) / 2, 1)
        self._low, self._high = np.where(has_low, low, -far), np.where(has_high, high, far)

    def decode(self, dials: Tensor, xp: ModuleType) -> Tensor:
        value = self._centre + self.reach * dials
        value = xp.round(value) if self._whole else value
        return xp.minimum(xp.maximum(value, self._low), self._high)

    def encode(self, value: np.ndarray) -> np.ndarray | None:
        """A value past a bound counts as that bound, as it does in most environments."""
        inside = value.clip(self._low, self._high) - self._centre
        dials = inside / np.where(self.reach > 0, self.reach, 1)
        return dials.ravel() if np.isfinite(value).all() else None


def _flatten(mask: Any, xp: ModuleType) -> Tensor:
    if isinstance(mask, tuple | list) and mask and not np.isscalar(mask[0]):
        return xp.concatenate([_flatten(piece, xp) for piece in mask])
    flat = xp.asarray(mask).ravel()
    if xp is np and flat.dtype.kind == "f" and not (flat >= 0).all():
        raise BadValue(
            "an action mask with negative or NaN entries, not 1 for legal and 0 for illegal"
        )
    return flat


class ActionCodec:
    """Decodes actions laid out as `Spec` describes, in NumPy or in JAX."""

    def __init__(self, space: Space[Any]) -> None:
        self.space = space
        found = {
            path: _Dials(leaf) if isinstance(leaf, spaces.Box) else _Choices(leaf)
            for path, leaf in leaves(space, "action")
        }
        self._choices = {path: leaf for path, leaf in found.items() if isinstance(leaf, _Choices)}
        dials = [leaf for leaf in found.values() if isinstance(leaf, _Dials)]
        self.discrete_sizes = tuple(
            count for leaf in self._choices.values() for count in leaf.counts
        )
        self.bounded = tuple(flag for leaf in dials for flag in leaf.bounded.ravel().tolist())
        self.widest_range = max((2 * float(leaf.reach.max(initial=0)) for leaf in dials), default=0)
        if not self.discrete_sizes + self.bounded:
            raise UsageError("the action space is empty")
        self._options = sum(self.discrete_sizes)
        self._starts = np.cumsum((0, *self.discrete_sizes[:-1]))
        ordered: list[_Choices | _Dials] = [*self._choices.values(), *dials]
        places, start = {}, 0
        for leaf in ordered:
            places[leaf] = slice(start, start + leaf.size)
            start += leaf.size
        self._leaves = [(leaf, places[leaf]) for leaf in found.values()]
        self._paths = list(found)

    def decode_leaves(self, encoded: Tensor, xp: ModuleType) -> list[Tensor]:
        values = []
        for leaf, place in self._leaves:
            shaped = encoded[..., place].reshape(encoded.shape[:-1] + leaf.space.shape)
            dtype = (
                leaf.space.dtype if xp is np else xp.asarray(np.zeros((), leaf.space.dtype)).dtype
            )
            values.append(xp.asarray(leaf.decode(shaped, xp), dtype))
        return values

    def decode(self, encoded: Tensor, xp: ModuleType = np) -> Any:
        """Return the nested action, each leaf an array with the leading axes of `encoded`."""
        return assemble(self.space, iter(self.decode_leaves(encoded, xp)).__next__)

    def members(self, encoded: np.ndarray) -> list[Any]:
        """Return a member of the space for each row. No two share any memory."""
        if isinstance(self.space, spaces.Discrete):
            indices, start = encoded.astype(int).ravel().tolist(), int(self.space.start)
            return [index + start for index in indices] if start else indices
        columns = [
            values.tolist()
            if isinstance(leaf.space, spaces.Discrete)
            else [values[row, ...] for row in range(len(values))]
            for (leaf, _), values in zip(self._leaves, self.decode_leaves(encoded, np), strict=True)
        ]
        if not isinstance(self.space, spaces.Dict | spaces.Tuple):
            return columns[0]
        return [assemble(self.space, iter(row).__next__) for row in zip(*columns, strict=True)]

    def encode(self, action: Any) -> np.ndarray:
        """Invert `members`, for one action."""
        encoded = np.empty(len(self.discrete_sizes) + len(self.bounded), np.float32)
        for path, (leaf, place) in zip(self._paths, self._leaves, strict=True):
            value = read(action, path, leaf.space.shape, np, "action")
            if (values := leaf.encode(value)) is None:
                raise BadValue(f"an {field_name('action', path)} of {value}, outside {leaf.space}")
            encoded[place] = values
        return encoded

    def options_of(self, encoded: np.ndarray) -> np.ndarray:
        """Return the places in a mask of the options that an action takes."""
        return self._starts[: len(self.discrete_sizes)] + encoded[
            : len(self.discrete_sizes)
        ].astype(int)

    def encode_mask(self, mask: Any, xp: ModuleType = np) -> Tensor:
        """Return a flag for each option, from a flat mask or one nested like the action."""
        nested = isinstance(mask, Mapping) or (
            isinstance(self.space, spaces.Tuple)
            and isinstance(mask, tuple | list)
            and not np.isscalar(mask[0])
        )
        if isinstance(mask, Mapping) and not mask.keys() <= set(getattr(self.space, "spaces", ())):
            raise BadValue(
                f"an action mask with the keys {list(mask)}, which do not fit {self.space}"
            )
        if nested or len(self._leaves) == 1:
            pieces = [
                leaf.legal(_entry(mask, path) if nested else mask, xp)
                for path, leaf in self._choices.items()
            ]
            flags = pieces[0] if len(pieces) == 1 else xp.concatenate(pieces)
        else:
            flags = _flatten(mask, xp) != 0
        if flags.size != self._options:
            raise BadValue(
                f"an action mask of {flags.size} entries, where {self.space} needs {self._options}"
            )
        return flags

    def playable(self, flags: np.ndarray) -> np.ndarray | None:
        """Return the mask with an option in every choice, or None if it allows nothing at all.

        As in Gymnasium, a component that has no legal option takes its first.
        """
        if not (flags[flags.argmax()] or self.bounded):
            return None
        if len(self.discrete_sizes) + len(self.bounded) > 1:
            flags[self._starts] |= ~np.logical_or.reduceat(flags, self._starts)
        return flags

    def allows(self, flags: np.ndarray, encoded: np.ndarray) -> bool:
        """Whether a mask allows an action."""
        return bool(flags[self.options_of(encoded)].all())

    def sample(self, flags: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw an encoded legal action uniformly."""
        scores = np.split(rng.random(self._options) + flags, self._starts[1:])
        indices = [score.argmax() for score in scores if score.size]
        return np.array([*indices, *rng.uniform(-1, 1, len(self.bounded))], np.float32)


def _entry(mask: Any, path: Path) -> Any:
    for key in path:
        if mask is not None:
            mask = mask.get(key) if isinstance(mask, Mapping) else mask[key]
    return mask
