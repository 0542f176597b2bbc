"""Matching a table's columns to the parts of a space, or inferring a space from them."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from upside.core.errors import UsageError
from upside.core.spaces import assemble, field_name, leaves
from upside.datasets.table import plain

PREFIXES = {
    "mask": "action_mask|mask",
    "observation": "observations?|obs|state",
    "action": "actions?",
    "info": "infos?",
}
_NOW = ("t", "t0", "k", "now", "cur", "curr", "current", "before", "pre", "old")
_MOST_DISCRETE_VALUES = 64


def role_of(name: str) -> tuple[str | None, str]:
    """Split a column's plain name into what its prefix says that it is, and the rest."""
    for role, prefix in PREFIXES.items():
        if found := re.fullmatch(rf"(?:{prefix})(?:_(.+)|(\d*))", name):
            return role, found[1] or found[2]
    return None, name


def without_now(name: str) -> str:
    """Drop the words that only say "at this step": t_0 and current_0 become 0."""
    return "_".join(word for word in name.split("_") if word and word not in _NOW)


def split_index(name: str) -> tuple[str, tuple[int, ...]]:
    """Split "pipeline_2_0" into "pipeline" and (2, 0)."""
    found = re.fullmatch(r"(.*?)((?:(?:^|_)\d+)*)", name)
    assert found is not None
    return found[1], tuple(map(int, re.findall(r"\d+", found[2])))


def infer_space(role: str, columns: dict[str, np.ndarray], file: str) -> gym.Space[Any]:
    """Make a Box of each numbered family of columns. A few whole actions make a Discrete."""
    families: dict[str, dict[tuple[int, ...], np.ndarray]] = {}
    for name, values in columns.items():
        key, index = split_index(name)
        families.setdefault(key, {})[index] = values[np.isfinite(values)]
    if not families:
        example = "obs_level" if role == "observation" else "action"
        raise UsageError(f"{file} has no {role} column, such as {example}")
    found: dict[str, gym.Space[Any]] = {}
    for key, family in families.items():
        indices = sorted(family)
        shape = tuple(
            len({index[axis : axis + 1] for index in indices}) for axis in range(len(indices[0]))
        )
        if np.prod(shape) != len(indices) or len(set(map(len, indices))) > 1:
            name = f"{role} {key}".strip()
            raise UsageError(f"in {file}, the numbered columns of the {name} leave gaps")
        low, high = (
            np.reshape([f(family[i]) if family[i].size else 0 for i in indices], shape)
            for f in (np.min, np.max)
        )
        whole = all((values % 1 == 0).all() for values in family.values())
        if role == "observation":
            found[key] = spaces.Box(-np.inf, np.inf, shape, np.float64)
        elif whole and (high - (start := np.minimum(low, 0)) < _MOST_DISCRETE_VALUES).all():
            counts, start = (high - start + 1).astype(int), start.astype(int)
            found[key] = (
                spaces.MultiDiscrete(counts, start=start)
                if shape
                else spaces.Discrete(int(counts), start=int(start))
            )
        else:
            found[key] = spaces.Box(low.astype(np.float32), high.astype(np.float32), shape)
    return found[""] if list(found) == [""] else spaces.Dict(found)


def names_for(
    space: gym.Space[Any], role: str, columns: Mapping[str, str], file: str
) -> list[list[str]]:
    """Return the columns that hold each leaf, of those given by their names without a prefix.

    Entries are numbered by axis or flat, from 0 or 1.
    """
    present, chosen = set(columns), []
    for path, leaf in leaves(space, role):
        stem, size = plain("_".join(map(str, path))), int(np.prod(leaf.shape))
        numberings = [list(np.ndindex(leaf.shape)), list(np.ndindex(size))] + [[()]] * (size == 1)
        ways = [
            [
                "_".join([*[stem] * bool(stem), *(str(i + base) for i in index)])
                for index in numbering
            ]
            for base in (0, 1)
            for numbering in numberings
        ]
        names = max(ways, key=lambda way: len(present.intersection(way)))
        for missing in (name for name in names if name not in present):
            column = "_".join(filter(None, ["obs" if role == "observation" else role, missing]))
            raise UsageError(
                f"{file} has no column {column}, for {field_name(role, path)} in {leaf}"
            )
        chosen.append([columns[name] for name in names])
    for name, count in collections.Counter(itertools.chain(*chosen)).most_common(1):
        if count > 1:
            raise UsageError(f"in {file}, the column {name} fits {count} parts of the {role}")
    return chosen


def gather(
    space: gym.Space[Any], names: list[list[str]], column: Callable[[str], np.ndarray]
) -> Any:
    """Return a nested batch of members of the space, from the columns of each leaf."""
    arrays = (
        np.stack([column(name) for name in own], axis=-1).reshape(-1, *leaf.shape)
        for own, (_, leaf) in zip(names, leaves(space, ""), strict=True)
    )
    return assemble(space, arrays.__next__)
