"""A table of text as spreadsheets save it: its header, separator and decimal mark."""

from __future__ import annotations

import csv
import itertools
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from upside.core.errors import UsageError
from upside.datasets.dataset import require_room

_SEPARATORS = ",;\t|"
_TITLE_LINES = 1_000
_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_BLANKS = ("", "na", "n/a", "nan", "null", "none", "-")
_SIGN, _GROUPS = "[-+−]?", r"[1-9]\d{0,2}"
_FULL_WIDTH = str.maketrans("．，－＋％", ".,-+%")
_CURRENCY = str.maketrans({"−": "-"} | dict.fromkeys("$€£'’ \u00a0\u202f"))


def plain(name: str) -> str:
    """Reduce a column's name to lower-case words and numbers joined by "_", without its unit.

    Punctuation that sets a column apart becomes a word: x' is x_prime, and x[t+1] is x_tp1.
    """
    name = re.sub(r"(?<![\w\])])['‘]([^'’]*)['’]", r"\1", name.casefold())
    name = re.sub(r"(?<=[\w\])])['’′`](?!\s*[^\W\d_])", " prime ", name)
    name = re.sub(r"(?:(?<![^\W_])[tkni]\s*)?\+\s*1(?!\d)", " tp1 ", name)
    return "_".join(re.findall(r"[^\W_]+", re.sub(r"\s\((?!next)\D*\)\s*$", "", name)))


def _count_numbers(cells: list[str]) -> int:
    return sum(bool(re.fullmatch(rf"{_SIGN}[.,]?\d[-+.,\deE]*", cell.strip())) for cell in cells)


def _cells(line: str, separator: str) -> list[str]:
    return [
        cell.strip()
        for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    ]


class Table:
    """The header is the last line above the numbers that names the `key` column."""

    def __init__(self, path: Path, key: str) -> None:
        self.name, self._path = str(path), path
        require_room(3 * path.stat().st_size, self.name)
        try:
            with path.open(encoding="utf-8-sig") as file:
                top = list(itertools.islice(file, _TITLE_LINES))
                self._header_line, self._separator, self.columns = self._find_header(top, key)
                body = "".join(top[self._header_line :]) + file.read()
        except UnicodeDecodeError as error:
            raise UsageError(
                f"{path} is not UTF-8 text ({error.reason}). Save it as CSV UTF-8."
            ) from None
        except csv.Error as error:
            raise UsageError(f"{path} is not CSV: {error}") from None
        self.most_rows = body.count("\n") + 1
        self._decimal = self._decimal_mark(body)

    def _find_header(self, lines: list[str], key: str) -> tuple[int, str, list[str]]:
        """Return the header's line number, its separator and its cells."""
        found: dict[tuple[str, ...], tuple[int, str]] = {}
        for number, line in enumerate(lines, 1):
            if any(_count_numbers(_cells(line, used)) > 1 for _, used in found.values()):
                break
            for separator in (separator for separator in _SEPARATORS if separator in line):
                cells = _cells(line, separator) if key in line.casefold() else []
                if len(cells) > 2 and key in map(plain, cells):
                    found.setdefault(tuple(cells), (number, separator))
        if not found:
            raise UsageError(f"{self.name} has no header line with a column named {key}")
        header = max(reversed(found), key=lambda cells: not cells[0].startswith("#"))
        header_line, separator = found[header]
        for number, line in enumerate(lines[: header_line - 1], 1):
            cells = _cells(line, separator)
            if len(cells) == len(header) and _count_numbers(cells) > len(cells) / 2:
                raise UsageError(
                    f"{self.name}, line {number} has data above the header on line {header_line}"
                )
        return header_line, separator, list(header)

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each row's line number and cells. Only lines that hold no data are left out."""
        width, end = len(self.columns), self._header_line
        with self._path.open(encoding="utf-8-sig") as file:
            body = itertools.islice(file, self._header_line, None)
            reader = csv.reader(body, delimiter=self._separator, skipinitialspace=True)
            try:
                for cells in reader:
                    line, end = end + 1, self._header_line + reader.line_num
                    if end > line and any(self._holds_a_row(cell) for cell in cells):
                        raise UsageError(f"{self.name}, line {line} has a quote that is not closed")
                    if self._holds_no_data(cells):
                        continue
                    if len(cells) > width and any(map(str.strip, cells[width:])):
                        raise UsageError(
                            f"{self.name}, line {line} has {len(cells)} cells for {width} columns"
                        )
                    yield line, cells[:width] + [""] * (width - len(cells))
            except csv.Error as error:
                raise UsageError(f"{self.name}, line {end + 1}: {error}") from None

    def _holds_a_row(self, cell: str) -> bool:
        return "\n" in cell and _count_numbers(re.split(f"[\n{self._separator}]", cell)) > 2

    def _holds_no_data(self, cells: list[str]) -> bool:
        """Whether a row is empty, repeats the header, or is a comment. "#7" may name an episode."""
        if not any(map(str.strip, cells)) or cells == self.columns:
            return True
        first, *rest = cells
        if not first.startswith("#") or (len(cells) == len(self.columns) and any(rest)):
            return False
        return not any(map(self._is_number, rest))

    def _is_number(self, cell: str) -> bool:
        try:
            return not math.isnan(self.number(cell))
        except ValueError:
            return False

    def _decimal_mark(self, text: str) -> str:
        """Tell 1,234.5 from 1.234,5 by the numbers that can be read only one way."""
        edge = re.escape(self._separator)

        def first(number: str, padding: str = "[ $€£%\u00a0]*") -> str | None:
            quoted = self._separator == "," and "," in number.replace("{0,2}", "")
            before, after = ('"', '"') if quoted else (rf'(?:^|[{edge}"])', rf'(?:$|[{edge}"])')
            found = re.search(
                rf"{before}{padding}({_SIGN}{number}){padding}{after}",
                text,
                re.MULTILINE,
            )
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
        number = not (point or comma) and first(rf"{_GROUPS}{unclear}\d{{3}}", "[-() $€£%\u00a0]*")
        if number:
            raise UsageError(
                f"in {self.name}, {number} could have decimals or a thousands mark. Save it with "
                "commas between cells and no thousands marks."
            )
        return "," if comma else "."

    def number(self, cell: str) -> float:
        """Read a cell. An empty one is NaN, and text raises ValueError."""
        text = cell.strip().casefold().translate(_FULL_WIDTH)
        if text in _BLANKS or text in _WORDS:
            return _WORDS.get(text, math.nan)
        text, scale = text.translate(_CURRENCY).removesuffix("%"), 100 if text.endswith("%") else 1
        if negative := re.fullmatch(r"\(([\d.,]+)\)|([\d.,]+)-", text):  # as accounts write it
            text = f"-{negative[1] or negative[2]}"
        group = "," if self._decimal == "." else "."
        if group in text and not re.match(
            rf"{_SIGN}{_GROUPS}(?:[{group}]\d{{3}})+(?![\d{group}])", text
        ):
            raise ValueError(cell)
        return float(text.replace(group, "").replace(",", ".")) / scale

    @property
    def quick_number(self) -> Callable[[str], float]:
        """Agrees with `number` wherever it does not raise."""
        return float if self._decimal == "." else _with_decimal_comma


def _with_decimal_comma(cell: str) -> float:
    return float(cell.replace(".", "?").replace(",", "."))
