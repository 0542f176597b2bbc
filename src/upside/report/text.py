"""Numbers and reports in words."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from upside.core.reports import Evaluation, Progress, Started, Sweep, Verdict

_PLOT_WIDTH = 36


def number(value: float) -> str:
    """Show about four significant digits, with separators in place of an exponent."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def heading(run: Started) -> str:
    settings = f"the {run.preset} preset" if run.preset else "no preset"
    budget = duration(run.seconds) if run.seconds else f"{run.budget:,} steps"
    return f"{run.algorithm} on {run.env}: {budget}, {settings}, {run.collector}"


def pace(now: Progress, earlier: Progress | None) -> str:
    """Give the speed since `earlier`, which leaves out compiling, and the time left."""
    steps, seconds = now.steps, now.seconds
    if earlier and earlier.steps < now.steps:
        steps, seconds = steps - earlier.steps, seconds - earlier.seconds
    rate = steps / seconds
    return f"{rate:,.0f} steps/s, {duration(max(now.budget - now.steps, 0) / rate)} left"


def progress_line(now: Progress, earlier: Progress | None) -> str:
    score = (
        "no episode has ended yet"
        if now.mean_return is None
        else f"return {number(now.mean_return)}"
    )
    share = min(now.steps / now.budget, 1)
    return f"{share:4.0%}  {now.steps:,} steps, {score}, {pace(now, earlier)}"


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:], strict=False)])
        for name, *rest in rows
    )
    return [line.rstrip() for line in lines]


def printable(text: str) -> str:
    """Keep a user's text from being read as terminal codes."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def scores(results: dict[str, Evaluation]) -> str:
    """Tabulate mean returns, then the first result's info metrics."""
    first = next(iter(results.values()))
    rows = [("", "mean return", "95% interval", "episodes")]
    for name, result in results.items():
        low, high = map(number, result.interval)
        interval = f"{low} to {high}" if len(result.returns) > 1 else ""
        rows.append((name, number(result.mean), interval, f"{len(result.returns):,}"))
    lines = table(rows)
    if names := sorted({name.rpartition("/")[0] for name in first.figures}):
        kinds = ("sum", "mean", "last")
        metrics = [(name, *(number(first.figures[f"{name}/{k}"]) for k in kinds)) for name in names]
        lines += ["", *table([("info, per episode", *kinds), *metrics])]
    return printable("\n".join(lines))


def sweep_text(sweep: Sweep) -> str:
    """Tabulate asked against obtained, and draw the spread of each on one scale."""
    obtained, data = sweep.obtained, sweep.to_json()
    spreads = np.percentile(obtained, [10, 90], axis=1).T
    low, high = (f([*sweep.asked, *spreads.ravel(), *data["means"]]) for f in (min, max))

    def drawn(asked: float, mean: float, spread: np.ndarray) -> str:
        first, last, aim, middle = (
            round((x - low) / ((high - low) or 1) * (_PLOT_WIDTH - 1))
            for x in (*spread, asked, mean)
        )
        cells = ["─" if first <= place <= last else " " for place in range(_PLOT_WIDTH)]
        cells[aim], cells[middle] = "│", "◆" if aim == middle else "●"
        return "".join(cells)

    rows = [
        [
            "asked",
            "mean",
            "10%",
            "90%",
            "median miss",
            "return",
            "│ asked  ● mean  ◆ both  ─ 10 to 90%",
        ]
    ]
    for asked, mean, spread, miss, total in zip(
        sweep.asked,
        data["means"],
        spreads,
        data["median_misses"],
        data["mean_returns"],
        strict=True,
    ):
        rows.append([*map(number, (asked, mean, *spread, miss, total)), drawn(asked, mean, spread)])
    for row in rows if sweep.name == "return" else ():
        del row[5]
    name, miss = sweep.name.removesuffix("/last"), number(data["mean_miss"])
    summary = (
        f"The mean {name} misses by {miss} on average, with {obtained.shape[1]:,} episodes each."
    )
    return printable("\n".join([*table(rows), "", summary]))


def verdict_text(verdict: Verdict | None) -> str:
    if verdict is None:
        return "With no environment, the agent has no score."
    scored = scores({"agent": verdict.agent, **verdict.yardsticks})
    return "\n".join([scored, "", *verdict.remarks, steps_text(verdict.simulator_steps)])


def steps_text(steps: dict[str, int]) -> str:
    parts = ", ".join(f"{purpose} {count:,}" for purpose, count in steps.items() if count)
    return f"Simulator steps: {sum(steps.values()):,} ({parts})."
