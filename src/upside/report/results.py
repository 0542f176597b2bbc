"""The results of a run or a study, as read from its folder."""

from __future__ import annotations

import ast
import contextlib
import csv
import functools
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from upside.core.secrets import redacted
from upside.report import statistics
from upside.report.text import duration, number, printable, table
from upside.storage.files import read_json
from upside.storage.folder import FAILURE, METRICS, RESULT, RUN, STUDY, RunFolder


def recorded_arguments(record: dict[str, Any]) -> dict[str, Any]:
    """Return the `env_kwargs` in a run.json or study.json. Release 0.2.0 stored their secrets."""
    with contextlib.suppress(KeyError, TypeError, ValueError, SyntaxError):
        kwargs = record["environment"]["env_kwargs"]
        return dict(ast.literal_eval(kwargs) if isinstance(kwargs, str) else kwargs)
    return {}


@dataclass(frozen=True)
class Run:
    seed: int
    folder: Path

    @functools.cached_property
    def result(self) -> dict[str, Any]:
        """The verdict, or nothing if the run has not finished."""
        return read_json(self.folder / RESULT) if (self.folder / RESULT).exists() else {}

    @property
    def description(self) -> dict[str, Any]:
        return RunFolder(self.folder).description() if (self.folder / RUN).exists() else {}

    @property
    def rows(self) -> list[dict[str, float]]:
        return RunFolder(self.folder).rows() if (self.folder / METRICS).exists() else []

    @property
    def problem(self) -> str | None:
        if "mean" in self.result:
            return None
        if self.result:
            return "it was trained without an environment"
        failure = self.folder / FAILURE
        if failure.is_symlink() or not failure.is_file():  # a link could lead to any private file
            return "it has not finished"
        return failure.read_text("utf-8", "replace").strip() or "it failed"


@dataclass(frozen=True)
class Entry:
    """One algorithm and its settings, trained on each seed."""

    label: str
    runs: list[Run]

    @property
    def scored(self) -> list[Run]:
        return [run for run in self.runs if not run.problem]

    @property
    def scores(self) -> np.ndarray:
        return np.array([run.result["mean"] for run in self.scored])

    @property
    def info_metrics(self) -> dict[str, float]:
        """The numbers from the environment's `info`, as means over the seeds."""
        tables = [run.result["figures"] for run in self.scored]
        values = {
            name: [t[name] for t in tables if t.get(name) is not None] for t in tables for name in t
        }
        return {name: float(np.mean(each)) for name, each in values.items() if each}

    def typical(self, key: str) -> float:
        """Return the median over the seeds."""
        return float(np.median([run.result[key] for run in self.scored]))


@dataclass(frozen=True)
class Study:
    """What `compare` returns."""

    folder: Path
    env: str
    entries: list[Entry]

    @property
    def runs(self) -> list[Run]:
        return [run for entry in self.entries for run in entry.runs]

    @property
    def scores(self) -> dict[str, np.ndarray]:
        """Each seed's mean return, for each entry that has any, best first."""
        return {entry.label: entry.scores for entry in self.ranked}

    @property
    def ranked(self) -> list[Entry]:
        return sorted((e for e in self.entries if e.scored), key=lambda entry: -entry.scores.mean())

    @property
    def winner(self) -> str | None:
        return statistics.conclusion(self.scores)[0]

    @property
    def verdict(self) -> str:
        return statistics.conclusion(self.scores)[1]

    @property
    def problems(self) -> list[str]:
        return [
            f"{entry.label}, seed {run.seed}, has no score: {self.redacted(run.problem)}"
            for entry in self.entries
            for run in entry.runs
            if run.problem
        ]

    @property
    def remarks(self) -> list[str]:
        """Name the entries whose scores leave out the rest of some episodes."""
        return [
            f"{entry.label}: {cut:,} of {sum(run.result['episodes'] for run in entry.scored):,} "
            "scored episodes did not end, and were cut. max_episode_steps sets another limit."
            for entry in self.entries
            if (cut := sum(run.result.get("cut", 0) for run in entry.scored))
        ]

    def redacted(self, text: str) -> str:
        """Hide the secrets of the environment's arguments in a text that may quote them."""
        for record in (self.folder / STUDY, self.folder / RUN):
            if record.exists():
                text = redacted(text, recorded_arguments(read_json(record)))
        return text

    def improvement(self) -> dict[str, dict[str, float]]:
        """Return the probability that a run of one entry scores above a run of another."""
        scores = self.scores
        return {
            name: {
                other: statistics.probability_of_improvement(ours, scores[other])
                for other in scores
                if other != name
            }
            for name, ours in scores.items()
        }

    def to_json(self) -> dict[str, Any]:
        entries = {}
        for entry in self.ranked:
            mean, iqm = statistics.mean(entry.scores), statistics.interquartile_mean(entry.scores)
            entries[entry.label] = {
                "seeds": [run.seed for run in entry.scored],
                "scores": entry.scores.tolist(),
                "mean": mean.value,
                "mean_interval": mean[1:],
                "iqm": iqm.value,
                "iqm_interval": iqm[1:],
                **{key: [run.result[key] for run in entry.scored] for key in ("steps", "seconds")},
                "runs": [str(run.folder) for run in entry.scored],
                "figures": entry.info_metrics,
            }
        return {
            "study": str(self.folder),
            "entries": entries,
            "probability_of_improvement": self.improvement(),
            "winner": self.winner,
            "verdict": self.verdict,
            "problems": self.problems,
            "remarks": self.remarks,
        }

    def summary(self) -> list[list[str]]:
        """Return the scores as a table with a header."""
        estimates = ["mean return", "95% interval", "IQM", "95% interval"]
        rows = [["", *estimates, "steps", "time", "return by seed"]]
        for entry in self.ranked:
            row = [entry.label]
            for value, low, high in (
                statistics.mean(entry.scores),
                statistics.interquartile_mean(entry.scores),
            ):
                row += [
                    number(value),
                    f"{number(low)} to {number(high)}" if np.isfinite(low) else "",
                ]
            cost = f"{entry.typical('steps'):,.0f}", duration(entry.typical("seconds"))
            rows.append([*row, *cost, "; ".join(map(number, entry.scores))])
        return rows

    def improvement_table(self) -> list[list[str]]:
        """Return the probabilities of improvement as a table, or nothing for one entry."""
        pairs = self.improvement()
        rows = [
            [name, *(f"{own[other]:.0%}" if other in own else "" for other in pairs)]
            for name, own in pairs.items()
        ]
        header = ["probability of improvement", *(f"over {name}" for name in pairs)]
        return [header, *rows] if len(rows) > 1 else []

    def __str__(self) -> str:
        blocks = [table(rows) for rows in (self.summary(), self.improvement_table()) if rows[1:]]
        blocks.append([*self.problems, *self.remarks, *[self.verdict] * (len(self.entries) > 1)])
        return printable("\n\n".join("\n".join(lines) for lines in blocks if lines))

    def csv(self) -> str:
        """Return a row for each run."""
        names = sorted({name for entry in self.entries for name in entry.info_metrics})
        keys, text = ("mean", "std", "episodes", "steps", "seconds"), io.StringIO()
        rows: list[list[Any]] = [
            ["entry", "seed", *keys, *(f"info/{name}" for name in names), "problem"]
        ]
        for entry in self.entries:
            for run in entry.runs:
                metrics = map(run.result.get("figures", {}).get, names)
                problem = run.problem and self.redacted(run.problem)
                rows.append([entry.label, run.seed, *map(run.result.get, keys), *metrics, problem])
        csv.writer(text).writerows(map(_inert, row) for row in rows)
        return text.getvalue()


def _inert(cell: Any) -> Any:
    """Keep a spreadsheet from running text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell
