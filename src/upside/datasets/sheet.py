"""The numbers of a table by column, and the line that each came from."""

from __future__ import annotations

import array
import collections
import math
from typing import Any

import numpy as np

from upside.core.errors import UsageError
from upside.datasets.dataset import require_room
from upside.datasets.table import Table, plain

# A number is held here and again in its episode, and a row has a few indices of its own.
_CELL_BYTES, _ROW_BYTES = 20, 120


class Sheet:
    """Columns go by their plain names. The first of `label_columns` is also kept as text."""

    def __init__(self, table: Table, label_columns: tuple[str, ...]) -> None:
        self.name, names = table.name, [plain(title) for title in table.columns]
        self.titles = dict(zip(names, table.columns, strict=True))
        for name, count in collections.Counter(filter(None, names)).items():
            if count > 1:
                raise UsageError(f"{self.name} has {count} columns named {self.titles[name]}")
        require_room(table.most_rows * (_CELL_BYTES * len(names) + _ROW_BYTES), self.name)
        label = next((names.index(name) for name in label_columns if name in names), None)
        values, lines, quick = array.array("d"), array.array("q"), table.quick_number
        self.labels: list[str] = []
        self.percentages: dict[str, tuple[int, str]] = {}  # a column's first such row and cell
        self._texts: dict[str, tuple[int, str]] = {}

        def slow(name: str, cell: str) -> float:
            if "%" in cell:
                self.percentages.setdefault(name, (len(lines), cell))
            try:
                return table.number(cell)
            except ValueError:
                self._texts.setdefault(name, (len(lines), cell))
                return math.nan

        for line, cells in table.rows():
            for name, cell in zip(names, cells, strict=True):
                try:
                    values.append(quick(cell))
                except ValueError:
                    values.append(slow(name, cell))
            lines.append(line)
            if label is not None:
                self.labels.append(" ".join(cells[label].casefold().split()))
        if not lines:
            raise UsageError(f"{self.name} has no rows under its header")
        self.lines = np.array(lines)
        matrix = np.frombuffer(values).reshape(len(lines), -1)
        for row in np.flatnonzero(np.isnan(matrix).all(axis=1))[:1]:
            raise self.refuse(row, "there is no number. Remove the line if it is not a step.")
        self.columns = dict(zip(names, matrix.T, strict=True))

    def refuse(self, row: Any, what: str) -> UsageError:
        return UsageError(f"{self.name}, line {self.lines[row]}: {what}")

    def require(self, name: str, rows: Any = False) -> np.ndarray:
        """Return a column that holds no text, and has a finite number in the flagged rows."""
        if name in self._texts:
            row, cell = self._texts[name]
            raise self.refuse(row, f"{self.titles[name]} is {cell!r:.40}, not a number")
        for row in np.flatnonzero(rows & ~np.isfinite(self.columns[name]))[:1].tolist():
            raise self.refuse(row, f"{self.titles[name]} is empty or not finite")
        return self.columns[name]

    def has_text(self, name: str) -> bool:
        return name in self._texts

    def has_flags(self, name: str) -> bool:
        """Whether there is such a column, with nothing but true and false in it."""
        numeric = name in self.columns and not self.has_text(name)
        return numeric and bool(np.isin(np.nan_to_num(self.columns[name]), (0, 1)).all())

    def flags(self, name: str | None) -> np.ndarray:
        """Return a column of true and false. Without a name, it is all false."""
        if name is None:
            return np.zeros(len(self.lines), bool)
        values = self.require(name)
        for row in np.flatnonzero(~np.isin(np.nan_to_num(values), (0, 1)))[:1]:
            raise self.refuse(row, f"{self.titles[name]} is {values[row]:g}, not true or false")
        return values == 1
