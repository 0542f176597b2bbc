"""The user's own figures: the numbers in `info`, summed up for each episode."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from upside.core.codec import MASK_KEY

_NUMBERS = (float, int, np.floating, np.integer, np.bool_)


class Figures:
    """The sum, count and last value of each number in one episode's `info`s."""

    def __init__(self) -> None:
        self._entries: dict[Any, list[float]] = {}

    def add(self, info: Mapping[Any, Any], prefix: str = "") -> None:
        for key, value in info.items():
            if not isinstance(value, _NUMBERS):
                if isinstance(value, dict):
                    self.add(value, f"{prefix}{key}.")
                scalar = isinstance(value, np.ndarray) and value.size == 1 and key != MASK_KEY
                if not (scalar and value.dtype.kind in "fiub"):
                    continue
                value = value.item()
            name, number = f"{prefix}{key}" if prefix else key, float(value)
            if (entry := self._entries.get(name)) is None:
                self._entries[name] = [number, 1, number]
            else:
                entry[:] = entry[0] + number, entry[1] + 1, number

    def summary(self) -> dict[str, float]:
        summary: dict[str, float] = {}
        for name, (total, count, last) in self._entries.items():
            summary |= {f"{name}/sum": total, f"{name}/mean": total / count, f"{name}/last": last}
        return summary
