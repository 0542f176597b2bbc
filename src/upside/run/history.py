"""The rows of a run's metrics."""

from __future__ import annotations

import math

from upside.core.errors import Diverged
from upside.core.protocols import Metrics
from upside.core.reports import Tally

_RECENT_EPISODES = 32


class History:
    def __init__(self) -> None:
        self.rows: list[dict[str, float]] = []

    def add(self, steps: int, seconds: float, tally: Tally, metrics: Metrics) -> dict[str, float]:
        """Append and return the row for the episodes and the latest update since the last one."""
        learned = {name: float(value) for name, value in metrics.items()}
        if not all(map(math.isfinite, learned.values())):
            raise Diverged
        row = {"steps": steps, "seconds": seconds, "episodes": tally.episodes}
        if tally.episodes:
            row["return"] = tally.returns / tally.episodes
            row["length"] = tally.lengths / tally.episodes
        row |= learned | {f"info/{name}": value for name, value in tally.figure_means().items()}
        self.rows.append(row)
        return row

    def recent(self, name: str) -> float | None:
        """Return the mean of a figure over the latest training episodes."""
        total = episodes = 0.0
        for row in reversed(self.rows):
            total, episodes = total + row.get(name, 0) * row["episodes"], episodes + row["episodes"]
            if episodes >= _RECENT_EPISODES:
                break
        return total / episodes if episodes else None
