"""Numbers and reports in words."""

from __future__ import annotations

from collections.abc import Sequence

from upside.core.reports import Evaluation, Progress, Started, Verdict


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
    return f"{run.algorithm} on {run.env}: {run.budget:,} steps, {settings}, {run.collector}"


def pace(run: Started, now: Progress, earlier: Progress | None) -> str:
    """Give the speed since `earlier`, which leaves out compiling, and the time left."""
    steps, seconds = now.steps, now.seconds
    if earlier and earlier.steps < now.steps:
        steps, seconds = steps - earlier.steps, seconds - earlier.seconds
    rate = steps / seconds
    return f"{rate:,.0f} steps/s, {duration(max(run.budget - now.steps, 0) / rate)} left"


def progress_line(run: Started, now: Progress, earlier: Progress | None) -> str:
    score = (
        "no episode has ended yet"
        if now.mean_return is None
        else f"return {number(now.mean_return)}"
    )
    share = min(now.steps / run.budget, 1)
    return f"{share:4.0%}  {now.steps:,} steps, {score}, {pace(run, now, earlier)}"


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
        for name, *rest in rows
    )
    return [line.rstrip() for line in lines]


def printable(text: str) -> str:
    """Keep a user's text from being read as terminal codes."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def scores(results: dict[str, Evaluation]) -> str:
    """Tabulate mean returns, then the first result's figures from `info`."""
    first = next(iter(results.values()))
    rows = [("", "mean return", "95% interval", "episodes")]
    for name, result in results.items():
        low, high = map(number, result.interval)
        interval = f"{low} to {high}" if len(result.returns) > 1 else ""
        rows.append((name, number(result.mean), interval, f"{len(result.returns):,}"))
    lines = _table(rows)
    if names := sorted({name.rpartition("/")[0] for name in first.figures}):
        kinds = ("sum", "mean", "last")
        figures = [(name, *(number(first.figures[f"{name}/{k}"]) for k in kinds)) for name in names]
        lines += ["", *_table([("info, per episode", *kinds), *figures])]
    return printable("\n".join(lines))


def verdict_text(verdict: Verdict) -> str:
    return "\n".join([scores({"agent": verdict.agent, **verdict.yardsticks}), "", *verdict.remarks])
