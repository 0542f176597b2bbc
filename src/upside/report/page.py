"""The report: one HTML page that holds all that it shows, with its plots and a CSV beside it."""

from __future__ import annotations

import base64
import itertools
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from upside.core.errors import import_extra
from upside.core.secrets import without_secrets
from upside.report.results import Study, recorded_arguments
from upside.report.study_plots import AXES, curves_png, scores_png
from upside.report.text import number
from upside.storage import files

PAGE, TABLE = "report.html", "results.csv"
_OF_SEEDS = (
    "Each seed is scored by its mean return on the same evaluation episodes. The interquartile "
    "mean (IQM) leaves out the best and the worst quarter of the seeds. Intervals are over seeds, "
    "by Student's t. The probability of improvement is the share of pairs of seeds in which the "
    "row scores above the column."
)
_OF_EPISODES = (
    "Intervals are over the evaluation episodes of one trained agent. "
    "Training with another seed may give another result."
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


def _scores(result: dict[str, Any]) -> list[list[str]]:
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
    values |= {"env_kwargs": recorded_arguments(description) or None}
    values |= description["options"] | description["settings"]
    rows = ([name, str(value)] for name, value in without_secrets(values).items() if name != "seed")
    return [["setting", "value"], *rows]


def _info_metrics(study: Study) -> list[list[str]]:
    columns = {entry.label: entry.info_metrics for entry in study.ranked}
    rows = [
        [name, *(number(own[name]) if name in own else "" for own in columns.values())]
        for name in sorted({name for own in columns.values() for name in own})
    ]
    return [["", *columns], *rows]


def _plots(study: Study) -> list[Exhibit]:
    plots = [
        Exhibit(
            f"Training return against {words}",
            "image/png",
            curves_png(study, axis),
            f"curves-{axis}.png",
        )
        for axis, words in AXES.items()
    ]
    if len(study.runs) > 1 and study.ranked:
        plots.append(Exhibit("Final scores", "image/png", scores_png(study), "scores.png"))
    return plots


def _html(study: Study, plots: list[Exhibit], exhibits: list[Exhibit], omissions: list[str]) -> str:
    if len(study.runs) == 1:
        result, method = study.runs[0].result, _OF_EPISODES
        verdict = " ".join(result.get("remarks", ["There is no score yet."]))
        tables = [_scores(result)] if "mean" in result else []
    else:
        verdict, method = " ".join([study.verdict, *study.remarks]), _OF_SEEDS
        tables = [rows for rows in (study.summary(), study.improvement_table()) if rows[1:]]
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
    jinja2 = import_extra("jinja2", "plots", "A report")
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    return jinja2.Template(template, autoescape=True).render(
        env=study.redacted(study.env),
        verdict=study.redacted(verdict),
        problems=study.problems,
        tables=tables,
        method=method,
        plots=plots,
        info_metrics=_info_metrics(study),
        exhibits=exhibits,
        omissions=list(map(study.redacted, omissions)),
        settings={label: _settings(each) for label, each in described.items()},
        versions=", ".join(sorted(versions)),
    )


def write_page(study: Study, exhibits: list[Exhibit], omissions: list[str], out: Path) -> Path:
    """Write into `out`, or into a folder below it if a file of the user's is in the way."""
    check_extras()
    plots = _plots(study)
    texts = {TABLE: study.csv(), PAGE: _html(study, plots, exhibits, omissions)}
    contents = {each.file: each.data for each in (*plots, *exhibits) if each.file}
    contents |= {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
    below = (f for f in files.numbered(out / "report") if not (f.is_symlink() or f.is_file()))
    folder = next(
        folder
        for folder in itertools.chain([out], below)
        if all(files.accepts(folder / name, data) for name, data in contents.items())
    )
    for name, data in contents.items():
        files.write_bytes(folder / name, data)
    return folder / PAGE
