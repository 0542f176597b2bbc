"""The user's own info_metrics: the numbers in `info`, summed up for each episode."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from upside.core.codec import MASK_KEY
from upside.core.observations import BadValue, not_finite

_NUMBERS = (float, int, np.floating, np.integer, np.bool_)


class InfoMetrics:
    """The sum, count and last value of each number in one episode's `info`s."""

    def __init__(self) -> None:
        self._entries: dict[Any, list[float]] = {}

    def add(self, info: Mapping[Any, Any], prefix: str = "") -> None:
        for key, value in info.items():
            if key == MASK_KEY:
                continue
            if not isinstance(value, _NUMBERS):
                if isinstance(value, dict):
                    self.add(value, f"{prefix}{key}.")
                scalar = isinstance(value, np.ndarray) and value.size == 1
                if not (scalar and value.dtype.kind in "fiub"):
                    continue
                value = value.item()
            name, number = f"{prefix}{key}" if prefix else key, float(value)
            if (entry := self._entries.get(name)) is None:
                self._entries[name] = [number, 1, number]
            else:
                entry[0], entry[1], entry[2] = entry[0] + number, entry[1] + 1, number

    def so_far(self, info_metrics: tuple[str, ...], over: bool = False) -> list[float]:
        """Return where these info_metrics stand. One that has not come yet is 0 until the end."""
        values = []
        for figure in info_metrics:
            name, _, kind = figure.rpartition("/")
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
