"""A table of text as spreadsheets save it: its header, separator and decimal mark."""

from __future__ import annotations

import csv
import itertools
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from upside.core.errors import UsageError

_SEPARATORS = ",;\t|"
_TITLE_LINES = 50
_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_BLANKS = ("", "na", "n/a", "nan", "null", "none", "-")
_SIGN, _GROUPS = "[-+−]?", r"[1-9]\d{0,2}"
_CURRENCY = str.maketrans({"−": "-"} | dict.fromkeys("$€£'’ \u00a0\u202f"))


def plain(name: str) -> str:
    """Reduce a column's name to lower-case words and numbers joined by "_", without its unit."""
    return "_".join(re.findall(r"[^\W_]+", re.sub(r"\s\(\D*\)\s*$", "", name).casefold()))


class Table:
    """The header is the first line that names the `key` column."""

    def __init__(self, path: Path, key: str) -> None:
        self.name = str(path)
        try:
            self._lines = path.read_text("utf-8-sig").splitlines(keepends=True)
        except UnicodeDecodeError as error:
            raise UsageError(
                f"{path} is not UTF-8 text ({error.reason}). Save it as CSV UTF-8."
            ) from None
        candidates = itertools.product(enumerate(self._lines[:_TITLE_LINES]), _SEPARATORS)
        for (self._header_line, line), self._separator in candidates:
            self.columns = [cell.strip() for cell in next(self._reader([line]), [])]
            if len(self.columns) > 2 and key in map(plain, self.columns):
                break
        else:
            raise UsageError(f"{path} has no header line with a column named {key}")
        self._decimal = self._decimal_mark()

    def _reader(self, lines: list[str]) -> Iterator[list[str]]:
        try:
            yield from csv.reader(lines, delimiter=self._separator, skipinitialspace=True)
        except csv.Error as error:
            raise UsageError(f"{self.name} is not CSV: {error}") from None

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each row's line number and cells, but for empty rows and repeated headers."""
        first, width = self._header_line + 1, len(self.columns)
        reader = csv.reader(self._lines[first:], delimiter=self._separator, skipinitialspace=True)
        try:
            for cells in reader:
                line = first + reader.line_num
                if not any(map(str.strip, cells)) or cells == self.columns or cells[0][:1] == "#":
                    continue
                if len(cells) > width and any(map(str.strip, cells[width:])):
                    raise UsageError(
                        f"{self.name}, line {line} has {len(cells)} cells for {width} columns"
                    )
                yield line, cells + [""] * (width - len(cells))
        except csv.Error as error:
            raise UsageError(f"{self.name}, line {first + reader.line_num}: {error}") from None

    def _decimal_mark(self) -> str:
        """Tell 1,234.5 from 1.234,5 by the numbers that can be read only one way."""
        text, edge = "".join(self._lines[self._header_line + 1 :]), re.escape(self._separator)

        def first(number: str) -> str | None:
            quoted = self._separator == "," and "," in number.replace("{0,2}", "")
            before, after = ('"', '"') if quoted else (rf'(?:^|[{edge}"])', rf'(?:$|[{edge}"\r])')
            found = re.search(rf"{before} *({_SIGN}{number}) *{after}", text, re.MULTILINE)
            return found and found[1]

        def decimal(mark: str, group: str) -> str | None:
            if mark not in text or (mark == self._separator and '"' not in text):
                return None
            unlike_groups = rf"(?:0?{mark}\d+|\d{{4}}\d*{mark}\d+|\d+{mark}(?:\d\d?|\d{{4}}\d*))"
            grouped = rf"{_GROUPS}(?:{group}\d{{3}})+{mark}\d+"
            return first(unlike_groups.replace(".", r"\.")) or first(grouped.replace(".", r"\."))

        point, comma = decimal(".", ","), decimal(",", ".")
        if point and comma:
            raise UsageError(f"{self.name} mixes decimal marks, as in {point} and {comma}")
        unclear = "[.,]" if self._separator == ";" else ","
        if not (point or comma) and (number := first(rf"{_GROUPS}{unclear}\d{{3}}")):
            raise UsageError(
                f"in {self.name}, {number} could have decimals or a thousands mark. Save it with "
                "commas between cells and no thousands marks."
            )
        return "," if comma else "."

    def number(self, cell: str) -> float:
        """Read a cell. An empty one is NaN, and text raises ValueError."""
        text = cell.strip().casefold()
        if text in _BLANKS or text in _WORDS:
            return _WORDS.get(text, math.nan)
        text, scale = text.translate(_CURRENCY).removesuffix("%"), 100 if text.endswith("%") else 1
        group = "," if self._decimal == "." else "."
        if group in text and not re.match(
            rf"{_SIGN}{_GROUPS}(?:[{group}]\d{{3}})+(?![\d{group}])", text
        ):
            raise ValueError(cell)
        return float(text.replace(group, "").replace(",", ".")) / scale

    @property
    def quick_number(self) -> Callable[[str], float]:
        """Agrees with `number` wherever it does not raise."""
        return float if self._decimal == "." else self.number
