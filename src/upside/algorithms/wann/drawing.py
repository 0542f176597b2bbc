"""A graph policy as an SVG picture."""

from __future__ import annotations

import html
import itertools
from collections.abc import Callable

import numpy as np

from upside.algorithms.wann.graphs import ACTIVATIONS, GraphPolicy
from upside.core.spec import Spec

_COLUMN, _ROW, _RADIUS, _TOP = 105, 58, 22, 70
_POSITIVE, _NEGATIVE, _LETTER = "#2166ac", "#d6604d", 7.5
_PAGE = """\
<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height:.0f}"
 font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
<text x="15" y="26" font-size="15" font-weight="bold">{caption}</text>
<text x="15" y="46" fill="#555">Signals run left to right. Blue is positive, red negative.</text>
{shapes}
</svg>
"""


def _input_names(spec: Spec, name_of: Callable[[int], str], count: int) -> list[str]:
    numbers = [name_of(i) for i in range(spec.numbers)]
    one_hots = [
        f"{name_of(spec.numbers + i)} is #{value}"
        for i, values in enumerate(spec.categories)
        for value in range(values)
    ]
    ages = ["" if not back else f", {back} back" for back in reversed(range(spec.frames))]
    names = [name + age for group in (numbers, one_hots) for age in ages for name in group]
    return names if len(names) == count else [f"feature[{i}]" for i in range(count)]


def _output_names(spec: Spec) -> list[str]:
    several = len(spec.discrete_sizes) > 1
    discrete = [
        f"component {i} is #{value}" if several else f"action #{value}"
        for i, values in enumerate(spec.discrete_sizes)
        for value in range(values)
    ]
    return discrete + [f"action[{i}]" for i in range(spec.continuous_dims)]


def draw_network(policy: GraphPolicy, name_of: Callable[[int], str]) -> str:
    """Draw inputs on the left and outputs on the right, leaving out what reaches no output."""
    weights, hidden = np.asarray(policy.weights), len(policy.activations)
    first = len(weights) - hidden
    kinds = [ACTIVATIONS[kind] for kind in policy.activations.tolist()]
    spec = policy.encoder.spec
    names = [*_input_names(spec, name_of, first - 1), "bias", *kinds, *_output_names(spec)]
    outputs = range(first + hidden, len(names))
    links = {
        (int(s), int(t) + first): float(weights[s, t])
        for s, t in np.argwhere(np.asarray(policy.links))
    }

    shown = set(outputs)
    for source, target in sorted(links, reverse=True):
        if target in shown:
            shown.add(source)
    links = {ends: weight for ends, weight in links.items() if ends[1] in shown}
    depth = {node: int(node >= first) for node in sorted(shown)}
    for source, target in sorted(links):
        depth[target] = max(depth[target], depth[source] + 1)
    depth |= dict.fromkeys(outputs, max(depth.values()))

    # A long connection takes a place in each column that it crosses, so that it avoids the nodes.
    routes = {(s, t): [s, *((s, d) for d in range(depth[s] + 1, depth[t])), t] for s, t in links}
    columns: list[list] = [
        [n for n in depth if depth[n] == d] for d in range(max(depth.values()) + 1)
    ]
    feeders: dict = {}
    for route in routes.values():
        for before, after in itertools.pairwise(route):
            feeders.setdefault(after, []).append(before)
    for stop in feeders:
        if isinstance(stop, tuple):
            columns[stop[1]].append(stop)

    def room(stop: object) -> float:
        return _ROW / 4 if isinstance(stop, tuple) else _ROW

    tall = max(sum(map(room, column)) for column in columns)
    left, right = (
        _LETTER * max((len(names[n]) for n in columns[i]), default=0) + 35 for i in (0, -1)
    )
    places: dict = {}
    for number, column in enumerate(columns):
        if 0 < number < len(columns) - 1:
            column.sort(
                key=lambda stop: np.mean([places[s][1] for s in feeders.get(stop, [])] or [0])
            )
        sizes = np.array([room(stop) for stop in column])
        heights = _TOP + (sizes.cumsum() - sizes / 2) * tall / max(sizes.sum(), 1)
        places |= {
            stop: (left + number * _COLUMN, round(y))
            for stop, y in zip(column, heights, strict=True)
        }

    largest = max(map(abs, links.values()), default=1)
    shapes = [
        _path([places[stop] for stop in routes[ends]], w, largest) for ends, w in links.items()
    ]
    for node in depth:
        side = -1 if node < first else 1 if node in outputs else 0
        shapes.append(_node(places[node], names[node], side))
    shared = float(policy.shared_weight)
    how = (
        f"all of weight {shared:g}" if set(links.values()) <= {shared} else f"tuned from {shared:g}"
    )
    nodes = sum(first <= node < first + hidden for node in shown)
    caption = f"{nodes} hidden nodes and {len(links)} connections, {how}"
    if added := np.count_nonzero(weights[~np.asarray(policy.links)]):
        caption += f" ({added} more from tuning are not drawn)"
    width = max(left + (len(columns) - 1) * _COLUMN + right, 520, 9.5 * len(caption))
    return _PAGE.format(
        width=width, height=_TOP + tall + 15, caption=caption, shapes="\n".join(shapes)
    )


def _path(points: list[tuple[float, float]], weight: float, largest: float) -> str:
    bends = (
        f"C{(x0 + x1) / 2:g},{y0} {(x0 + x1) / 2:g},{y1} {x1:g},{y1}"
        for (x0, y0), (x1, y1) in itertools.pairwise(points)
    )
    return (
        f'<path d="M{points[0][0]:g},{points[0][1]} {" ".join(bends)}" fill="none" '
        f'stroke="{_POSITIVE if weight > 0 else _NEGATIVE}" '
        f'stroke-width="{0.6 + 1.4 * abs(weight) / largest:.1f}">'
        f"<title>{weight:.3g}</title></path>"
    )


def _node(place: tuple[float, float], name: str, side: int) -> str:
    """Draw a hidden node with its name inside, or an input or output with its name beside it."""
    x, y = place
    radius, fill = (7, "#333") if side else (_RADIUS, "#f4f4f4")
    anchor, size = ("end", "middle", "start")[side + 1], 13 if side else 11
    return (
        f'<circle cx="{x:g}" cy="{y}" r="{radius}" fill="{fill}" stroke="#333"/>'
        f'<text x="{x + 14 * side:g}" y="{y + 4}" text-anchor="{anchor}" font-size="{size}">'
        f"{html.escape(name)}</text>"
    )
