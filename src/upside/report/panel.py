"""The live view of a run."""

from __future__ import annotations

from rich.text import Text

from upside.core.reports import Progress
from upside.report.curve import curve
from upside.report.text import duration, number, pace

_HEIGHT, _MOST_POINTS = 8, 2000


class Panel:
    """Progress, speed, a curve of returns, and where the time goes."""

    def __init__(self) -> None:
        self._first: Progress | None = None
        self._now: Progress | None = None
        self._points: list[tuple[float, float]] = []

    def add(self, progress: Progress) -> None:
        self._first, self._now = self._first or progress, progress
        if progress.mean_return is not None:
            self._points.append((progress.steps, progress.mean_return))
            if len(self._points) > _MOST_POINTS:
                del self._points[1::2]

    def draw(self, width: int) -> Text:
        now, width = self._now, min(width, 88)
        if now is None:
            return Text("Compiling…", "dim")
        share, length = min(now.steps / now.budget, 1), max(width - 6, 1)
        done = round(share * length)
        text = Text.assemble(
            ("━" * done, "green"), ("─" * (length - done), "dim"), f" {share:4.0%}\n"
        )
        text.append(f"{now.steps:,} steps in {duration(now.seconds)}, {pace(now, self._first)}\n\n")
        if now.mean_return is None:
            text.append("No episode has ended yet.\n", "dim")
        else:
            text.append_text(
                Text.assemble("Training return ", (number(now.mean_return), "bold"), "\n")
            )
            # A budget in seconds changes as the speed becomes known.
            points = [(steps / now.budget, value) for steps, value in self._points]
            for label, dots in curve(points, width, _HEIGHT):
                text.append_text(Text.assemble((label, "dim"), (dots, "cyan"), "\n"))
        shares = (f"{name} {seconds / now.seconds:.0%}" for name, seconds in now.phases.items())
        return text.append(f"Time: {', '.join(shares)}", "dim")
