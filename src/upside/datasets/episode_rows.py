"""Which rows of a table make each episode, and how it ended."""

from __future__ import annotations

import collections
from collections.abc import Collection

import numpy as np

from upside.core.errors import UsageError
from upside.datasets.sheet import Sheet

EPISODE, STEP = ("episode", "episode_id"), ("step", "t", "timestep")
# Each column that ends episodes, and its names in other libraries.
ENDINGS = {
    "terminated": ("terminal", "terminals", "is_terminal", "termination", "terminations"),
    "done": ("dones", "is_done", "is_last"),
    "truncated": ("timeout", "timeouts", "timelimit_truncated", "truncation", "truncations"),
}
_SUMMARIES = ("total", "totals", "sum", "average", "mean")


def ending_columns(sheet: Sheet, inputs: Collection[str]) -> list[str | None]:
    """Another name counts if the usual one is absent, and it holds flags that are no input."""
    return [
        usual
        if usual in sheet.columns
        else next((name for name in others if sheet.has_flags(name) and name not in inputs), None)
        for usual, others in ENDINGS.items()
    ]


def terminated_rows(sheet: Sheet, endings: list[str | None]) -> np.ndarray:
    """Flag the terminations. `done` is one where no other column tells how the episode ended."""
    terminated, done, truncated = map(sheet.flags, endings)
    return terminated if endings[0] else done & ~truncated


def episode_rows(sheet: Sheet, endings: list[str | None], closing: np.ndarray) -> list[np.ndarray]:
    """Group the rows into episodes, each in the order of its steps."""
    ended = np.logical_or.reduce([sheet.flags(name) for name in endings])
    step = next((name for name in STEP if name in sheet.columns), None)
    episodes = _by_label(sheet, step) if sheet.labels else _by_ending(sheet, step, ended, closing)
    for rows in episodes:
        steps = rows[:-1] if closing[rows[-1]] else rows
        for row in steps[closing[steps]][:1] if len(steps) else rows:
            raise sheet.refuse(row, "the action and the reward are empty")
        for row in steps[:-1][ended[steps[:-1]]][:1]:
            flag = next(name for name in endings if name and sheet.flags(name)[row])
            raise sheet.refuse(
                row,
                f"the episode ends here, but has later rows. If {sheet.titles[flag]} does not end "
                "episodes, put info_ before its name.",
            )
    return episodes


def _by_ending(
    sheet: Sheet, step: str | None, ended: np.ndarray, closing: np.ndarray
) -> list[np.ndarray]:
    if not (ended | closing).any():
        raise UsageError(
            f"nothing in {sheet.name} says where episodes end. It needs a column episode, or a "
            "column terminated or truncated that is true on their last steps."
        )
    is_last = closing | (ended & ~np.append(closing[1:], False))
    if step:
        steps = sheet.columns[step]
        for row in np.flatnonzero((np.diff(steps) < 0) & ~is_last[:-1])[:1]:
            raise sheet.refuse(
                row + 1,
                f"{sheet.titles[step]} goes back from {steps[row]:g} to {steps[row + 1]:g}, but no "
                "episode has ended. Add a column episode or truncated.",
            )
    episodes = np.split(np.arange(len(ended)), np.flatnonzero(is_last) + 1)
    return [rows for rows in episodes if len(rows)]


def _by_label(sheet: Sheet, step: str | None) -> list[np.ndarray]:
    groups = collections.defaultdict(list)
    for row, label in enumerate(sheet.labels):
        if label in _SUMMARIES:
            raise sheet.refuse(row, f"a row of the {label} is not a step. Remove it.")
        if not label:
            raise sheet.refuse(row, "the episode is empty")
        groups[label].append(row)
    episodes = [np.array(rows) for rows in groups.values()]
    if step:
        steps = sheet.require(step, True)
        episodes = [rows[steps[rows].argsort(stable=True)] for rows in episodes]
        for rows in episodes:
            for at in np.flatnonzero(np.diff(steps[rows]) != 1)[:1]:
                before, now = steps[rows[at : at + 2]]
                raise sheet.refuse(
                    rows[at + 1],
                    f"step {now:g} follows step {before:g} of its episode. If "
                    f"{sheet.titles[step]} does not count steps, rename it.",
                )
    return episodes
