"""From a policy's output to a member of the action space, and from masks to arrays."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from upside.core.errors import UsageError
from upside.core.experience import Tensor
from upside.core.nesting import MAX_DEPTH, brief
from upside.core.observations import BadValue, as_array, read
from upside.core.spaces import assemble, discrete_sizes, field_name, leaves
from upside.core.spec import Path


class _DiscreteLeaf:
    """A Discrete, MultiDiscrete or MultiBinary leaf."""

    def __init__(self, space: Any) -> None:
        self.space, self.start = space, getattr(space, "start", 0)
        self.counts = discrete_sizes(space).tolist()
        self.size = len(self.counts)

    def decode(self, indices: Tensor, xp: ModuleType) -> Tensor:
        return indices.astype(int) + self.start

    def encode(self, value: np.ndarray) -> np.ndarray | None:
        indices = (value - self.start).ravel()
        valid = (indices >= 0) & (indices < self.counts) & (indices % 1 == 0)
        return indices if valid.all() else None

    def encode_mask(self, mask: Any, xp: ModuleType) -> Tensor:
        """Flatten this leaf's mask, given in the form that its `sample` method takes."""
        if mask is None:
            return xp.ones(sum(self.counts), bool)
        mask = _flatten(mask, xp)
        if isinstance(self.space, spaces.MultiBinary) and mask.size == self.size:
            if mask.dtype == bool:  # says which switches may be on
                return xp.stack([xp.ones_like(mask), mask], axis=-1).ravel()
            return xp.stack([mask != 1, mask != 0], axis=-1).ravel()
        return mask != 0


class _BoxLeaf:
    """A Box leaf. An end at the far limit of its type counts as open, like an infinite one."""

    def __init__(self, space: spaces.Box) -> None:
        self.space, self.size = space, space.low.size
        self._integer = space.low.dtype.kind != "f"
        far = 2**31 - 1 if self._integer else 1e15
        low, high = space.low.astype(float), space.high.astype(float)
        wide = high / 2 - low / 2 >= far / 2
        has_low, has_high = ~wide | (low > -far), ~wide | (high < far)
        self.bounded = has_low & has_high
        low, high = np.where(has_low, low, 0), np.where(has_high, high, 0)
        one_sided = np.where(has_low, low + 1, np.where(has_high, high - 1, 0))
        self._centre = np.where(self.bounded, (low + high) / 2, one_sided)
        self.half_range = np.where(self.bounded, (high - low + self._integer) / 2, 1)
        self._low, self._high = np.where(has_low, low, -far), np.where(has_high, high, far)

    def decode(self, scaled: Tensor, xp: ModuleType) -> Tensor:
        value = self._centre + self.half_range * scaled
        value = xp.round(value) if self._integer else value
        return xp.minimum(xp.maximum(value, self._low), self._high)

    def encode(self, value: np.ndarray) -> np.ndarray | None:
        """A value past a bound counts as that bound, as it does in most environments."""
        inside = value.clip(self._low, self._high) - self._centre
        scaled = inside / np.where(self.half_range > 0, self.half_range, 1)
        return scaled.ravel() if np.isfinite(value).all() else None


def _flatten(mask: Any, xp: ModuleType, depth: int = 0) -> Tensor:
    if isinstance(mask, tuple | list) and mask and not np.isscalar(mask[0]) and depth < MAX_DEPTH:
        return xp.concatenate([_flatten(piece, xp, depth + 1) for piece in mask])
    if (array := as_array(mask, xp)) is None:
        raise BadValue(f"an action mask that is not numeric: {brief(mask)}")
    if xp is np and array.dtype.kind == "f" and not (array >= 0).all():
        raise BadValue(
            "an action mask with negative or NaN entries, not 1 for legal and 0 for illegal"
        )
    return array.ravel()


class ActionCodec:
    """Decodes actions laid out as `Spec` describes, in NumPy or in JAX."""

    def __init__(self, space: Space[Any]) -> None:
        self.space = space
        found = {
            path: _BoxLeaf(leaf) if isinstance(leaf, spaces.Box) else _DiscreteLeaf(leaf)
            for path, leaf in leaves(space, "action")
        }
        self._discrete = {p: leaf for p, leaf in found.items() if isinstance(leaf, _DiscreteLeaf)}
        boxes = [leaf for leaf in found.values() if isinstance(leaf, _BoxLeaf)]
        self.discrete_sizes = tuple(n for leaf in self._discrete.values() for n in leaf.counts)
        self.bounded = tuple(flag for box in boxes for flag in box.bounded.ravel().tolist())
        self.widest_range = 2 * max((float(b.half_range.max(initial=0)) for b in boxes), default=0)
        self._size = len(self.discrete_sizes) + len(self.bounded)
        if not self._size:
            raise UsageError("the action space is empty")
        self._mask_size = sum(self.discrete_sizes)
        self._starts = np.cumsum((0, *self.discrete_sizes))[:-1]  # of each component in a mask
        ordered: list[_DiscreteLeaf | _BoxLeaf] = [*self._discrete.values(), *boxes]
        places, start = {}, 0
        for leaf in ordered:
            places[leaf] = slice(start, start + leaf.size)
            start += leaf.size
        self._leaves = [(leaf, places[leaf]) for leaf in found.values()]
        self._paths = list(found)
        # The commonest space has a short way to its members.
        self._plain = isinstance(space, spaces.Discrete) and space.start == 0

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
        """Return an action for each row, typed as `space.sample()` is. No two share any memory."""
        if self._plain:
            return list(encoded.astype(self.space.dtype).flat)
        columns = [
            list(values.flat)
            if isinstance(leaf.space, spaces.Discrete)
            else [values[row, ...] for row in range(len(values))]
            for (leaf, _), values in zip(self._leaves, self.decode_leaves(encoded, np), strict=True)
        ]
        if not isinstance(self.space, spaces.Dict | spaces.Tuple):
            return columns[0]
        return [assemble(self.space, iter(row).__next__) for row in zip(*columns, strict=True)]

    def encode(self, action: Any) -> np.ndarray:
        """Invert `members`, for one action."""
        encoded = np.empty(self._size, np.float32)
        for path, (leaf, place) in zip(self._paths, self._leaves, strict=True):
            value = read(action, path, leaf.space.shape, np, "action")
            if (values := leaf.encode(value)) is None:
                raise BadValue(f"an {field_name('action', path)} of {value}, outside {leaf.space}")
            encoded[place] = values
        return encoded

    def mask_indices(self, encoded: np.ndarray) -> np.ndarray:
        """Return where in a mask the values of an action stand."""
        return self._starts + encoded[: len(self._starts)].astype(int)

    def encode_mask(self, mask: Any, xp: ModuleType = np) -> Tensor:
        """Return a flag for each discrete value, from a flat mask or one nested like the action."""
        flat = type(mask) is np.ndarray and mask.shape == (self._mask_size,)
        if flat and mask.dtype.kind in "biu":
            return mask.astype(bool)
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
                leaf.encode_mask(_entry(mask, path) if nested else mask, xp)
                for path, leaf in self._discrete.items()
            ]
            flags = pieces[0] if len(pieces) == 1 else xp.concatenate(pieces)
        else:
            flags = _flatten(mask, xp) != 0
        if flags.size != self._mask_size:
            raise BadValue(
                f"an action mask of {flags.size} entries, where {self.space} "
                f"needs {self._mask_size}"
            )
        return flags

    def playable(self, flags: Tensor, xp: ModuleType = np) -> tuple[Tensor, Tensor]:
        """Return the mask with a legal value in every component, and whether it allowed nothing.

        As in Gymnasium, a component with no legal value takes its first. A mask that allows nothing
        at all, which is right only after an episode's last step, comes to allow everything.
        """
        empty = False if self.bounded else xp.count_nonzero(flags) == 0
        if self._size > 1:
            table, owners, firsts = self._mask_layout
            flags = flags | (firsts & ~flags[table].any(-1)[owners])
        return flags | empty, empty

    @cached_property
    def _mask_layout(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each component's indices in a padded row, each value's component, and which are first."""
        sizes = np.array(self.discrete_sizes)
        table = self._starts[:, None] + np.minimum(np.arange(sizes.max()), sizes[:, None] - 1)
        owners = np.repeat(np.arange(len(sizes)), sizes)
        return table, owners, np.arange(self._mask_size) == self._starts[owners]

    def allows(self, flags: np.ndarray, encoded: np.ndarray) -> bool:
        """Whether a mask allows an action."""
        return bool(flags[self.mask_indices(encoded)].all())

    def sample(self, flags: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw an encoded legal action uniformly."""
        scores = np.split(rng.random(self._mask_size) + flags, self._starts[1:])
        indices = [score.argmax() for score in scores if score.size]
        return np.array([*indices, *rng.uniform(-1, 1, len(self.bounded))], np.float32)


def _entry(mask: Any, path: Path) -> Any:
    for key in path:
        if mask is not None:
            mask = mask.get(key) if isinstance(mask, Mapping) else mask[key]
    return mask
