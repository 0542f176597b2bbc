"""Plots, drawn with Matplotlib."""

from __future__ import annotations

import io
from typing import Any

import numpy as np

from upside.core.errors import import_extra
from upside.core.reports import Sweep
from upside.report.text import printable

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")


def literal(text: str) -> str:
    """Keep a user's text from being read as mathematics, or as a label to hide."""
    return "\u200b" + printable(text).replace("$", r"\$")


def new_axes(xlabel: str, ylabel: str, size: tuple[float, float] = (5.6, 3.8)) -> Any:
    figure = import_extra("matplotlib.figure", "plots", "Drawing a plot").Figure(
        size, layout="constrained"
    )
    axes = figure.subplots()
    axes.set(xlabel=literal(xlabel), ylabel=literal(ylabel))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e8e8e8")
    axes.set_axisbelow(True)
    return axes


def png(axes: Any) -> bytes:
    data = io.BytesIO()
    axes.figure.savefig(data, format="png", dpi=150)
    return data.getvalue()


def sweep_png(sweep: Sweep) -> bytes:
    name = sweep.name.removesuffix("/last")
    axes = new_axes(f"desired {name}", f"achieved {name}", (5.2, 4.4))
    order = np.argsort(sweep.asked)
    asked, obtained = np.array(sweep.asked)[order], sweep.obtained[order]
    for share, alpha in ((80, 0.15), (50, 0.3)):
        band = np.percentile(obtained, [50 - share / 2, 50 + share / 2], axis=1)
        axes.fill_between(
            asked, *band, color=COLOURS[0], alpha=alpha, lw=0, label=f"middle {share}% of episodes"
        )
    axes.plot(asked, asked, color="#555555", ls="--", lw=1, label="achieved = desired")
    axes.plot(asked, obtained.mean(1), "o-", color=COLOURS[0], label="mean")
    axes.legend(frameon=False, loc="upper left")
    return png(axes)
