"""Showing reports as they come: live in a terminal or a notebook, and otherwise as plain lines."""

from __future__ import annotations

import html
import os
import sys
import time
from typing import Any

from upside.core.reports import Finished, Note, Progress, Report, Started
from upside.report.text import heading, printable, progress_line


class View:
    """Shows nothing. Subclasses fill in how to say a line and how to show progress."""

    def show(self, report: Report) -> None:
        match report:
            case Started():
                self.say(printable(heading(report)))
                self.open()
            case Note():
                self.say(printable(report.text))
            case Progress():
                self.update(report)
            case Finished():
                self.close()

    def say(self, line: str) -> None: ...
    def open(self) -> None: ...
    def update(self, progress: Progress) -> None: ...
    def close(self) -> None: ...


class Lines(View):
    """A line for each tenth of the run, and at least one a minute."""

    def open(self) -> None:
        self._first: Progress | None = None
        self._tenths, self._seconds = 0, 0.0

    def say(self, line: str) -> None:
        print(line, file=sys.stderr, flush=True)

    def update(self, progress: Progress) -> None:
        tenths = 10 * progress.steps // progress.budget
        if tenths > self._tenths or progress.seconds > self._seconds + 60:
            self._tenths, self._seconds = tenths, progress.seconds
            self.say(progress_line(progress, self._first))
        self._first = self._first or progress


class _Redrawn(View):
    """Redraws a panel a few times a second, from the training thread."""

    _panel: Any = None

    def open(self) -> None:
        from upside.report.panel import Panel  # Rich is slow to import

        self._panel, self._drawn = Panel(), 0.0
        self.redraw()

    def update(self, progress: Progress) -> None:
        self._panel.add(progress)
        if time.perf_counter() > self._drawn + 0.25 or progress.steps >= progress.budget:
            self._drawn = time.perf_counter()
            self.redraw()

    def close(self) -> None:
        if self._panel:
            self.redraw()
            self._panel = None

    def redraw(self) -> None: ...


class Terminal(_Redrawn):
    def __init__(self) -> None:
        from rich.console import Console
        from rich.live import Live

        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._live = Live(
            console=self._console, auto_refresh=False, redirect_stdout=sys.stdout.isatty()
        )

    def say(self, line: str) -> None:
        self._console.print(line)

    def redraw(self) -> None:
        self._live.start()
        self._live.update(self._panel.draw(self._console.width), refresh=True)

    def close(self) -> None:
        super().close()
        self._live.stop()


class Notebook(_Redrawn):
    _handle: Any = None

    def say(self, line: str) -> None:
        print(line)

    def redraw(self) -> None:
        from IPython.display import display

        text = self._panel.draw(80).plain
        bundle = {
            "text/plain": text,
            "text/html": f'<pre style="line-height:1.1">{html.escape(text)}</pre>',
        }
        if self._handle is None:
            self._handle = display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)


def best_view() -> View:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if hasattr(shell, "kernel"):
        return Notebook()
    return Terminal() if sys.stderr.isatty() and os.environ.get("TERM") != "dumb" else Lines()
