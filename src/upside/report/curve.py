"""A line chart in Braille characters."""

from __future__ import annotations

import numpy as np

from upside.report.text import number

_DOTS = np.array([[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]])


def curve(points: list[tuple[float, float]], width: int, height: int) -> list[tuple[str, str]]:
    """Return an axis label and a row of dots for each line. Each x runs from 0 to 1."""
    xs, ys = np.array(points).T
    low, high = ys.min(), ys.max()
    labels = [number(high), *[""] * (height - 2), number(low)]
    margin = max(8, *map(len, labels))
    width = max(width - margin - 2, 4)
    dots = np.zeros((4 * height, 2 * width), int)
    columns = np.arange(
        *(np.clip(xs[[0, -1]], 0, 1) * (2 * width - 1)).astype(int) + np.array([0, 1])
    )
    heights = (high - np.interp(columns / (2 * width - 1), xs, ys)) / ((high - low) or 1)
    rows = (heights * (4 * height - 1)).round().astype(int)
    for column, row, previous in zip(columns, rows, [rows[0], *rows], strict=False):
        dots[min(row, previous) : max(row, previous) + 1, column] = 1
    codes = np.einsum("rycx,yx->rc", dots.reshape(height, 4, width, 2), _DOTS) + 0x2800
    return [
        (f"{label:>{margin}} {'┤' if label else '│'}", "".join(map(chr, row)))
        for label, row in zip(labels, codes, strict=True)
    ]
