"""Walking, storing and rebuilding nested Gymnasium spaces."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from upside.core.errors import UsageError, unknown
from upside.core.nesting import MAX_DEPTH, too_deep
from upside.core.spec import Path

_LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def field_name(root: str, path: Path) -> str:
    """Write a path as the Python expression that reads it."""
    return root + "".join(f"[{key!r}]" for key in path)


def _children(space: Any) -> list[tuple[Any, Space[Any]]]:
    if isinstance(space, spaces.Dict):
        return sorted(space.spaces.items(), key=lambda item: str(item[0]))
    return list(enumerate(space.spaces))


def leaves(space: Any, root: str, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield each plain space with its path, keys sorted. Refuse other kinds by name."""
    if len(path) > MAX_DEPTH:
        raise too_deep(f"the {root} space")
    if isinstance(space, _LEAVES):
        yield path, space
    elif isinstance(space, spaces.Dict | spaces.Tuple):
        for key, child in _children(space):
            yield from leaves(child, root, (*path, key))
    else:
        droppable = root == "observation" and path and isinstance(path[-1], str)
        way_out = f", or leave it out with the setting drop_keys={path[-1]}" if droppable else ""
        raise UsageError(
            f"{field_name(root, path)} is a {type(space).__name__} space, which is not supported. "
            "Use Gymnasium's Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of "
            f"them{way_out}."
        )


def discrete_sizes(leaf: Any) -> np.ndarray:
    """Return the number of values of each component of a leaf that is no Box."""
    sizes = leaf.n if isinstance(leaf, spaces.Discrete) else getattr(leaf, "nvec", 2)
    return np.broadcast_to(sizes, leaf.shape).ravel()


def assemble(space: Any, leaf: Callable[[], Any]) -> Any:
    """Build a member of a nested space from its leaves, taken in the order of `leaves`."""
    if isinstance(space, spaces.Dict):
        values = {key: assemble(child, leaf) for key, child in _children(space)}
        return {key: values[key] for key in space.spaces}  # in the order that `sample` gives
    if isinstance(space, spaces.Tuple):
        return tuple(assemble(child, leaf) for child in space.spaces)
    return leaf()


def row_of(batch: Any, index: int) -> Any:
    """Take one member from a nested batch."""
    if isinstance(batch, Mapping):
        return {key: row_of(value, index) for key, value in batch.items()}
    if isinstance(batch, tuple) and not isinstance(batch[0], str):
        return tuple(row_of(value, index) for value in batch)
    return batch[index]


def without(space: Space[Any], keys: tuple[str, ...]) -> Space[Any]:
    """Return the space less the named Dict entries, at any depth."""
    seen: set[str] = set()

    def prune(space: Space[Any], depth: int) -> Space[Any]:
        if depth > MAX_DEPTH:
            raise too_deep("the observation space")
        if isinstance(space, spaces.Dict):
            seen.update(map(str, space.spaces))
            kept = {key: child for key, child in space.spaces.items() if key not in keys}
            return spaces.Dict({key: prune(child, depth + 1) for key, child in kept.items()})
        if isinstance(space, spaces.Tuple):
            return spaces.Tuple([prune(child, depth + 1) for child in space.spaces])
        return space

    pruned = prune(space, 0)
    for key in set(keys) - seen:
        raise unknown("observation key", key, sorted(seen), "" if seen else "It has no keys.")
    return pruned


def lies_within(inner: Any, outer: Any) -> bool:
    """Whether two spaces are the same, or Boxes of which the first has narrower bounds."""
    if (
        isinstance(inner, spaces.Box)
        and isinstance(outer, spaces.Box)
        and inner.shape == outer.shape
    ):
        fits = (inner.low >= outer.low) & (inner.high <= outer.high)
        return bool(fits.all()) and np.can_cast(inner.dtype, outer.dtype)
    ours, theirs = ([(p, to_json(leaf)) for p, leaf in leaves(s, "")] for s in (inner, outer))
    return ours == theirs


def to_json(space: Any) -> dict[str, Any]:
    """Describe a supported space with plain data."""
    if isinstance(space, spaces.Dict):
        return {"Dict": [[key, to_json(child)] for key, child in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"Tuple": [to_json(child) for child in space.spaces]}
    if isinstance(space, spaces.MultiBinary):
        return {"MultiBinary": list(space.shape)}
    dtype = space.dtype.name
    if isinstance(space, spaces.Discrete):
        return {"Discrete": [int(space.n), int(space.start), dtype]}
    if isinstance(space, spaces.MultiDiscrete):
        return {"MultiDiscrete": [space.nvec.tolist(), space.start.tolist(), dtype]}
    return {"Box": [_bound(space.low), _bound(space.high), list(space.shape), dtype]}


def from_json(data: dict[str, Any]) -> Space[Any]:
    """Invert `to_json`."""
    match next(iter(data.items())):
        case "Dict", items:
            return spaces.Dict([(key, from_json(child)) for key, child in items])
        case "Tuple", items:
            return spaces.Tuple([from_json(child) for child in items])
        case "MultiBinary", shape:
            return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
        case "Discrete", [count, start, dtype]:
            return spaces.Discrete(count, start=start, dtype=dtype)
        case "MultiDiscrete", [counts, start, dtype]:
            return spaces.MultiDiscrete(counts, start=start, dtype=dtype)
        case "Box", [low, high, shape, dtype]:
            low, high = (np.resize(np.array(b, object).astype(dtype), shape) for b in (low, high))
            return spaces.Box(low, high, tuple(shape), dtype)
    raise ValueError(f"not a space: {data}")


def _bound(bound: np.ndarray) -> list[Any]:
    """List a bound's values, or one if all are equal. JSON has no infinity, so that is text."""
    flat = bound.ravel()
    values = flat[:1] if (flat == flat[:1]).all() else flat
    return [value if math.isfinite(value) else str(value) for value in values.tolist()]
