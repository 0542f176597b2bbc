"""Episodes from a CSV with one row a step. docs/logs.md describes the columns."""

from __future__ import annotations

import collections
import functools
import itertools
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from upside.core.codec import MASK_KEY
from upside.core.errors import UsageError
from upside.core.spaces import leaves
from upside.datasets.columns import gather, infer_space, names_for, role_of, without_now
from upside.datasets.dataset import EPISODE_BYTES, Dataset, LoggedEpisode, require_room
from upside.datasets.episode_rows import (
    ENDINGS,
    EPISODE,
    STEP,
    ending_columns,
    episode_rows,
    terminated_rows,
)
from upside.datasets.next_columns import find_next_columns, says_next
from upside.datasets.sheet import Sheet
from upside.datasets.table import Table

_ARRAY_BYTES = 200


class _Field(NamedTuple):
    """A space, and the columns that hold each of its leaves."""

    space: gym.Space[Any]
    names: list[list[str]]

    @property
    def columns(self) -> list[str]:
        return list(itertools.chain(*self.names))


def read_csv(path: Path, spaces: tuple[gym.Space[Any], gym.Space[Any]] | None) -> Dataset:
    """Read a table into these observation and action spaces, or into ones that fit it."""
    sheet = Sheet(Table(path, "reward"), EPISODE)
    names = sorted(sheet.columns.keys() - {"", "reward", *EPISODE, *STEP, *ENDINGS})
    roles = _by_role(sheet, names)
    # A row with neither action nor reward holds the observation that an episode ended on.
    closing = np.isnan(sheet.require("reward"))
    for name in roles["action"].values():
        closing &= np.isnan(sheet.columns[name])
    rewards = sheet.require("reward", ~closing)

    inputs = None
    if spaces:
        fields = *_fields(sheet, roles, spaces), _mask_field(sheet, roles)
        inputs = {name for field in fields if field for name in field.columns}
    endings = ending_columns(sheet, inputs or ())
    terminated, episodes = terminated_rows(sheet, endings), episode_rows(sheet, endings, closing)
    later = find_next_columns(sheet, names, episodes, inputs)
    # A column with no prefix, such as closing_stock, is still an info metric.
    taken = {name for name in later.values() if says_next(name) or role_of(name)[0]}
    roles = _by_role(sheet, [name for name in names if name not in taken])
    (observation, action), mask = _fields(sheet, roles, spaces), _mask_field(sheet, roles)
    _check_cells(sheet, observation, True)
    for field in filter(None, (action, mask)):
        _check_cells(sheet, field, ~closing)
    metrics = {
        key: sheet.columns[name] for key, name in roles[None].items() if not sheet.has_text(name)
    }
    metrics |= {key: sheet.require(name) for key, name in roles["info"].items()}
    require_room(len(episodes) * (EPISODE_BYTES + _ARRAY_BYTES * len(metrics)), sheet.name)

    def episode(rows: np.ndarray) -> LoggedEpisode:
        steps = rows[:-1] if closing[rows[-1]] else rows

        def at_states(name: str) -> np.ndarray:
            values = sheet.columns[name][np.append(steps, rows[-1])]
            if name in later and not closing[rows[-1]]:
                final = sheet.columns[later[name]][rows[-1]]
                values[-1] = values[-1] if np.isnan(final) else final
            return values

        infos = {key: np.append(np.nan, values[steps]) for key, values in metrics.items()}
        if mask:
            infos[MASK_KEY] = np.nan_to_num(gather(*mask, at_states), nan=1)
        return LoggedEpisode(
            gather(*observation, at_states),
            gather(*action, lambda name: sheet.columns[name][steps]),
            rewards[steps],
            bool(terminated[rows[len(steps) - 1 :]].any()),
            infos,
            functools.partial(_where, sheet.name, sheet.lines[steps]),
        )

    return Dataset(sheet.name, observation.space, action.space, list(map(episode, episodes)))


def _where(file: str, lines: np.ndarray, step: int) -> str:
    return f"{file}, line {lines[step]}"


_Roles = dict[str | None, dict[str, str]]


def _by_role(sheet: Sheet, names: list[str]) -> _Roles:
    """Sort columns by their prefix, each under the rest of its name."""
    roles: _Roles = collections.defaultdict(dict)
    for name in names:
        role, rest = role_of(name)
        if (other := roles[role].setdefault(rest, name)) != name:
            raise UsageError(f"{sheet.name} has both {other} and {name}, which mean the same")
    return roles


def _fields(
    sheet: Sheet, roles: _Roles, spaces: tuple[gym.Space[Any], gym.Space[Any]] | None
) -> tuple[_Field, _Field]:
    def inferred(role: str) -> gym.Space[Any]:
        if role == "action" and "" in roles[role] and len(roles[role]) > 1:
            whole, other = (sheet.titles[roles[role][rest]] for rest in sorted(roles[role])[:2])
            raise UsageError(
                f"{sheet.name} has both {whole} and {other}. If {other} is no part of the action, "
                "put info_ before its name, or name the environment."
            )
        columns = {rest: sheet.columns[name] for rest, name in sorted(roles[role].items())}
        return infer_space(role, columns, sheet.name)

    observations, actions = spaces or (inferred("observation"), inferred("action"))
    # Where the environment names the parts of an observation, they need no prefix.
    columns = roles[None] | roles["observation"]
    columns = {without_now(rest): name for rest, name in roles["observation"].items()} | columns
    return (
        _Field(observations, names_for(observations, "observation", columns, sheet.name)),
        _Field(actions, names_for(actions, "action", roles["action"], sheet.name)),
    )


def _mask_field(sheet: Sheet, roles: _Roles) -> _Field | None:
    columns = {rest: name for rest, name in roles["mask"].items() if not says_next(rest)}
    if not columns:
        return None
    space = gym.spaces.MultiBinary(len(columns))
    return _Field(space, names_for(space, "mask", columns, sheet.name))


def _check_cells(sheet: Sheet, field: _Field, rows: Any) -> None:
    """Require numbers in the flagged rows, and no percentage that could mean two of them."""
    for names, (_, leaf) in zip(field.names, leaves(field.space, ""), strict=True):
        highs = np.broadcast_to(getattr(leaf, "high", 0), leaf.shape).ravel()
        for name, high in zip(names, highs, strict=True):
            values = sheet.require(name, rows)
            if high == 100 and name in sheet.percentages:
                row, cell = sheet.percentages[name]
                raise sheet.refuse(
                    row,
                    f"{sheet.titles[name]} is {cell}, which could mean {values[row]:g} or "
                    f"{100 * values[row]:g} in {leaf}. Write it without the % sign.",
                )
