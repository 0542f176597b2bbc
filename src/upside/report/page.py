"""The report: one HTML page that holds all that it shows, with its figures and a CSV beside it."""

from __future__ import annotations

import base64
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from upside.core.errors import import_extra
from upside.report.results import Study
from upside.report.study_plots import curves_png, scores_png
from upside.report.text import number
from upside.storage.files import write_bytes

PAGE = "report.html"
_OF_SEEDS = (
    "A seed's score is its mean return on fresh episodes, the same for all. IQM is the "
    "mean without the best and worst quarter. Intervals are over seeds, by Student's t."
)
_OF_EPISODES = (
    "Intervals are over fresh episodes of one trained agent. Another seed may do otherwise."
)


class Exhibit(NamedTuple):
    caption: str
    kind: str  # a media type
    data: bytes
    file: str | None = None  # where it is also saved

    @property
    def uri(self) -> str:
        return f"data:{self.kind};base64,{base64.b64encode(self.data).decode()}"


def check_extras() -> None:
    for package in ("jinja2", "matplotlib"):
        import_extra(package, "plots", "A report")


def _yardsticks(result: dict[str, Any]) -> list[list[str]]:
    scored = {"agent": result} | {
        k: result[k] for k in ("random", "untrained", "baseline") if k in result
    }
    rows = [
        [
            name,
            number(each["mean"]),
            " to ".join(map(number, each["interval"])),
            f"{each['episodes']:,}",
        ]
        for name, each in scored.items()
    ]
    return [["", "mean return", "95% interval", "episodes"], *rows]


def _settings(description: dict[str, Any]) -> list[list[str]]:
    values = {"algorithm": description["algorithm"], "preset": description["preset"]}
    values |= {"env_kwargs": description["environment"]["env_kwargs"]}
    values |= description["options"] | description["settings"]
    return [
        ["setting", "value"],
        *([name, str(value)] for name, value in values.items() if name != "seed"),
    ]


def write_page(study: Study, exhibits: list[Exhibit], omissions: list[str], out: Path) -> Path:
    check_extras()
    runs = [run for entry in study.entries for run in entry.runs]
    plots = [
        Exhibit(
            f"Training return against {axis}",
            "image/png",
            curves_png(study, axis),
            f"curves-{axis}.png",
        )
        for axis in ("steps", "seconds")
    ]
    if len(runs) == 1:
        result, method = runs[0].result, _OF_EPISODES
        verdict, tables = " ".join(result.get("remarks", ["There is no score yet."])), []
        tables += [_yardsticks(result)] if "mean" in result else []
    else:
        verdict, method = study.verdict, _OF_SEEDS
        tables = [rows for rows in (study.summary(), study.chances()) if rows[1:]]
        plots += (
            [Exhibit("Final scores", "image/png", scores_png(study), "scores.png")]
            if tables
            else []
        )
    figures = {entry.label: entry.figures for entry in study.ranked}
    names = sorted({name for own in figures.values() for name in own})
    rows = [
        [name, *(number(own[name]) if name in own else "" for own in figures.values())]
        for name in names
    ]
    described = {
        entry.label: each
        for entry in study.entries
        for run in entry.runs
        if (each := run.description)
    }
    versions = {
        f"{name} {version}"
        for each in described.values()
        for name, version in each["versions"].items()
    }
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    page = (
        import_extra("jinja2", "plots", "A report")
        .Template(template, autoescape=True)
        .render(
            study=study,
            verdict=verdict,
            tables=tables,
            method=method,
            plots=plots,
            figures=[["", *figures], *rows],
            exhibits=exhibits,
            omissions=omissions,
            settings={label: _settings(each) for label, each in described.items()},
            versions=", ".join(sorted(versions)),
        )
    )
    out.mkdir(parents=True, exist_ok=True)
    for exhibit in (*plots, *exhibits):
        if exhibit.file:
            write_bytes(out / exhibit.file, exhibit.data)
    write_bytes(out / "results.csv", study.csv().encode())
    write_bytes(out / PAGE, page.encode())
    return out / PAGE
