"""The plots of a run or a study."""

from __future__ import annotations

import itertools
import textwrap
from typing import Any

import numpy as np

from upside.report import statistics
from upside.report.plots import COLOURS, literal, new_axes, png
from upside.report.results import Run, Study

AXES = {"steps": "environment steps", "seconds": "wall-clock seconds"}


def _curve(run: Run, against: str) -> np.ndarray:
    rows = [row for row in run.rows if row.get("return") is not None]
    unit = run.description["settings"]["action_repeat"] if rows and against == "steps" else 1
    return np.array([(unit * row[against], row["return"]) for row in rows]).T


def curves_png(study: Study, against: str) -> bytes:
    """Draw each seed's training return thinly, and each entry's mean boldly."""
    axes = new_axes(AXES[against], "training return")
    lows = []
    for entry, colour in zip(study.entries, itertools.cycle(COLOURS), strict=False):
        curves = [_curve(run, against) for run in entry.runs]
        curves = [curve for curve in curves if curve.size]
        for curve in curves if len(curves) > 1 else ():
            axes.plot(*curve, color=colour, alpha=0.3, lw=0.7)
        if curves:
            grid = np.linspace(max(c[0, 0] for c in curves), min(c[0, -1] for c in curves), 200)
            mean = np.mean([np.interp(grid, *curve) for curve in curves], axis=0)
            axes.plot(grid, mean, color=colour, lw=2, label=literal(entry.label))
            lows.append(mean.min())
    if lows:
        bottom, top = axes.get_ylim()
        axes.set_ylim(max(bottom, min(lows) - 0.1 * (top - min(lows))), top)
        axes.figure.legend(frameon=False, loc="outside upper center", ncols=2)
    _readable(axes.xaxis, axes.yaxis)
    return png(axes)


def scores_png(study: Study) -> bytes:
    """Draw each seed's score, and each entry's mean with its interval."""
    axes = new_axes(
        "return by seed (dots), mean and 95% interval",
        "",
        (5.6, 1.2 + 0.5 * len(study.ranked)),
    )
    colours = dict(
        zip((entry.label for entry in study.entries), itertools.cycle(COLOURS), strict=False)
    )
    for row, (label, scores) in enumerate(study.scores.items()):
        value, low, high = statistics.mean(scores)
        axes.plot(
            [low, high], [row] * 2, color=colours[label], lw=7, alpha=0.25, solid_capstyle="butt"
        )
        axes.plot(value, row, "|", color=colours[label], ms=18, mew=2)
        axes.plot(scores, [row] * len(scores), "o", color=colours[label], ms=4)
    labels = [literal(textwrap.fill(label, 24)) for label in study.scores]
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    _readable(axes.xaxis)
    return png(axes)


def _readable(*axes: Any) -> None:
    for axis in axes:
        axis.get_major_locator().set_params(nbins=5)
        axis.set_major_formatter(lambda value, _: f"{value:,.10g}".replace("-", "−"))
