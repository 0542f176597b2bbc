"""The rows of a run's metrics."""

from __future__ import annotations

import math

from upside.core.errors import Diverged
from upside.core.protocols import Metrics
from upside.core.reports import Tally

Row = dict[str, float]
_RECENT_EPISODES = 32


def new_row(steps: int, seconds: float, tally: Tally, metrics: Metrics) -> Row:
    """Describe the episodes since the last row, and the latest update."""
    learned = {name: float(value) for name, value in sorted(metrics.items())}
    if not all(map(math.isfinite, learned.values())):
        raise Diverged
    row = {"steps": steps, "seconds": seconds, "episodes": tally.episodes}
    if tally.episodes:
        row["return"] = tally.returns / tally.episodes
        row["length"] = tally.lengths / tally.episodes
    return row | learned | {f"info/{name}": value for name, value in tally.figure_means().items()}


def recent(rows: list[Row], name: str, until: float = math.inf) -> float | None:
    """Return the mean of a figure over the latest training episodes up to a step."""
    total = episodes = 0.0
    for row in (row for row in reversed(rows) if row["steps"] <= until):
        total, episodes = total + row.get(name, 0) * row["episodes"], episodes + row["episodes"]
        if episodes >= _RECENT_EPISODES:
            break
    return total / episodes if episodes else None
