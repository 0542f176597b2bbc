"""Info metrics: the numbers in `info`, summed up for each episode."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from upside.core.codec import MASK_KEY
from upside.core.nesting import MAX_DEPTH
from upside.core.observations import BadValue, as_number, not_finite

# Most of what `info` holds, and always convertible. A Python int may be too large for a float.
_PLAIN = {float, bool, np.float64, np.float32, np.int64}
_IGNORED = {str, list, tuple, type(None)}  # a list that happens to have one entry is no metric


class InfoMetrics:
    """The sum, count and last value of each number in one episode's `info`s."""

    def __init__(self) -> None:
        self._entries: dict[Any, list[float]] = {}

    def add(self, info: Mapping[Any, Any], prefix: str = "", parents: tuple[int, ...] = ()) -> None:
        """Take in one step's numbers, also from nested dicts. Anything else is ignored."""
        for key, value in info.items():
            if key == MASK_KEY:
                continue
            kind = type(value)
            if kind in _PLAIN or (kind is int and value.bit_length() < 64):
                number: float | None = float(value)
            elif kind in _IGNORED or (kind is np.ndarray and value.size != 1):
                continue
            elif isinstance(value, dict):
                path = (*parents, id(info))
                if id(value) not in path and len(path) < MAX_DEPTH:
                    self.add(value, f"{prefix}{key}.", path)
                continue
            else:
                number = as_number(value)
            if number is None:
                continue
            name = f"{prefix}{key}" if prefix else key
            if (entry := self._entries.get(name)) is None:
                self._entries[name] = [number, 1, number]
            else:
                entry[0], entry[1], entry[2] = entry[0] + number, entry[1] + 1, number

    def so_far(self, metrics: tuple[str, ...], over: bool = False) -> list[float]:
        """Return where these metrics stand. One that has not come yet is 0 until the end."""
        values = []
        for metric in metrics:
            name, _, kind = metric.rpartition("/")
            if over and name not in self._entries:
                known = ", ".join(map(str, self._entries)) or "none"
                raise BadValue(
                    f"no number {name!r} in info during a whole episode (it had: {known})"
                )
            total, count, last = self._entries.get(name, (0.0, 1, 0.0))
            values.append(total if kind == "sum" else total / count if kind == "mean" else last)
            if not math.isfinite(values[-1]):
                raise BadValue(f"{not_finite(values[-1])} info[{name!r}]")
        return values

    def summary(self) -> dict[str, float]:
        summary: dict[str, float] = {}
        for name, (total, count, last) in self._entries.items():
            summary |= {f"{name}/sum": total, f"{name}/mean": total / count, f"{name}/last": last}
        return summary
