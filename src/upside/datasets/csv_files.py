"""Episodes from a CSV with one row a step. docs/logs.md describes the columns."""

from __future__ import annotations

import array
import collections
import functools
import math
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from upside.core.codec import MASK_KEY
from upside.core.errors import UsageError
from upside.datasets.columns import gather, infer_space, names_for, role_of
from upside.datasets.dataset import Dataset, Logged
from upside.datasets.table import Table, plain

_EPISODE, _STEP = ("episode", "episode_id"), ("step", "t", "timestep")
_ENDINGS = ("terminated", "done", "truncated")


class _Sheet:
    """The numbers of a table by column, and where each came from."""

    def __init__(self, table: Table) -> None:
        self.name, self.titles = table.name, {plain(title): title for title in table.columns}
        names = [plain(title) for title in table.columns]
        for name, count in collections.Counter(filter(None, names)).items():
            if count > 1:
                raise UsageError(f"{self.name} has {count} columns named {self.titles[name]}")
        episode = next((names.index(name) for name in _EPISODE if name in names), None)
        values, lines, quick = array.array("d"), list[int](), table.quick_number
        self.episodes: list[str] = []
        self._texts: dict[str, tuple[int, str]] = {}  # the first cell of a column that is no number

        def slow(column: int, cell: str) -> float:
            try:
                return table.number(cell)
            except ValueError:
                self._texts.setdefault(names[column], (len(lines), cell))
                return math.nan

        for line, cells in table.rows():
            for column, cell in enumerate(cells[: len(names)]):
                try:
                    values.append(quick(cell))
                except ValueError:
                    values.append(slow(column, cell))
            lines.append(line)
            if episode is not None:
                self.episodes.append(" ".join(cells[episode].casefold().split()))
        if not lines:
            raise UsageError(f"{self.name} has no rows under its header")
        self.lines = np.array(lines)
        self.columns = dict(
            zip(names, np.frombuffer(values).reshape(len(lines), -1).T, strict=True)
        )

    def refuse(self, row: Any, what: str) -> UsageError:
        return UsageError(f"{self.name}, line {self.lines[row]}: {what}")

    def require(self, name: str, rows: Any = False) -> np.ndarray:
        """Return a column that holds no text, and has a finite number in the flagged rows."""
        if name in self._texts:
            row, cell = self._texts[name]
            raise self.refuse(row, f"{self.titles[name]} is {cell!r:.40}, not a number")
        for row in np.flatnonzero(rows & ~np.isfinite(self.columns[name]))[:1]:
            raise self.refuse(row, f"{self.titles[name]} is empty or not finite")
        return self.columns[name]

    def flags(self, name: str) -> np.ndarray:
        values = self.require(name) if name in self.columns else np.zeros(len(self.lines))
        for row in np.flatnonzero(~np.isin(np.nan_to_num(values), (0, 1)))[:1]:
            raise self.refuse(row, f"{self.titles[name]} is {values[row]:g}, not true or false")
        return values == 1


def _episode_rows(sheet: _Sheet, ended: np.ndarray, closing: np.ndarray) -> list[np.ndarray]:
    """Group the rows into episodes, each in the order of its steps."""
    if not sheet.episodes:
        if not (ended | closing).any():
            raise UsageError(f"{sheet.name} needs a column episode, terminated or truncated")
        lasts = np.flatnonzero(closing | (ended & ~np.append(closing[1:], False)))
        return [rows for rows in np.split(np.arange(len(ended)), lasts + 1) if len(rows)]
    groups = collections.defaultdict(list)
    for row, name in enumerate(sheet.episodes):
        if name in ("total", "totals", "sum", "average", "mean"):
            raise sheet.refuse(row, f"a row of the {name} is not a step. Remove it.")
        if not name:
            raise sheet.refuse(row, "the episode is empty")
        groups[name].append(row)
    episodes = [np.array(rows) for rows in groups.values()]
    if column := next((name for name in _STEP if name in sheet.columns), None):
        steps = sheet.require(column, True)
        episodes = [rows[steps[rows].argsort(stable=True)] for rows in episodes]
        for rows in episodes:
            for at in np.flatnonzero(np.diff(steps[rows]) != 1)[:1]:
                before, now = steps[rows[at : at + 2]]
                raise sheet.refuse(
                    rows[at + 1], f"step {now:g} follows step {before:g} of its episode"
                )
    return episodes


def read_csv(path: Path, spaces: tuple[gym.Space[Any], gym.Space[Any]] | None) -> Dataset:
    """Read a table into these observation and action spaces, or into ones that fit it."""
    sheet = _Sheet(Table(path, "reward"))
    titles: dict[str | None, dict[str, str]] = collections.defaultdict(dict)
    for name in sorted(sheet.columns.keys() - {"", "reward", *_EPISODE, *_STEP, *_ENDINGS}):
        role, rest = role_of(name)
        if (other := titles[role].setdefault(rest, name)) != name:
            raise UsageError(f"{sheet.name} has both {other} and {name}, which mean the same")

    def numbers(names: dict[str, str]) -> dict[str, np.ndarray]:
        return {rest: sheet.columns[name] for rest, name in sorted(names.items())}

    observation_space, action_space = spaces or (
        infer_space(role, numbers(titles[role]), sheet.name) for role in ("observation", "action")
    )
    # Where the environment names the parts of an observation, they need no prefix.
    seen, done, masks = titles[None] | titles["observation"], titles["action"], titles["mask"]
    seen_names = names_for(observation_space, "observation", seen, sheet.name)
    done_names = names_for(action_space, "action", done, sheet.name)
    mask_space = gym.spaces.MultiBinary(max(len(masks), 1))
    mask_names = names_for(mask_space, "mask", masks, sheet.name) if masks else []

    # A row with neither action nor reward holds the observation that an episode ended on.
    closing = np.isnan(sheet.require("reward"))
    for values in numbers(done).values():
        closing &= np.isnan(values)
    rewards = sheet.require("reward", ~closing)
    for names, own, rows in (
        (seen_names, seen, True),
        (done_names, done, ~closing),
        (mask_names, masks, ~closing),
    ):
        for name in (name for leaf in names for name in leaf):
            sheet.require(own[name], rows)
    terminated = sheet.flags("terminated") | (sheet.flags("done") & ~sheet.flags("truncated"))
    ended = terminated | sheet.flags("truncated")
    for name in titles["info"].values():
        sheet.require(name)
    columns, figures = (
        [numbers(each) for each in (seen, done, masks)],
        numbers(titles[None] | titles["info"]),
    )

    def episode(rows: np.ndarray) -> Logged:
        steps = rows[:-1] if closing[rows[-1]] else rows
        for row in rows[:-1][closing[rows[:-1]]][:1] if len(steps) else rows:
            raise sheet.refuse(row, "the action and the reward are empty")
        for row in steps[:-1][ended[steps[:-1]]][:1]:
            raise sheet.refuse(row, "the episode ends here, but has later rows")
        states = np.append(steps, rows[-1])
        infos = {name: np.append(np.nan, values[steps]) for name, values in figures.items()}
        if masks:
            infos[MASK_KEY] = np.nan_to_num(
                gather(mask_space, mask_names, columns[2], states), nan=1
            )
        return Logged(
            gather(observation_space, seen_names, columns[0], states),
            gather(action_space, done_names, columns[1], steps),
            rewards[steps],
            bool(terminated[rows[len(steps) - 1 :]].any()),
            infos,
            functools.partial(_where, sheet.name, sheet.lines[steps]),
        )

    episodes = list(map(episode, _episode_rows(sheet, ended, closing)))
    return Dataset(sheet.name, observation_space, action_space, episodes)


def _where(file: str, lines: np.ndarray, step: int) -> str:
    return f"{file}, line {lines[step]} or the observation after it,"
