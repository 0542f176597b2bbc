"""The folder of one run. docs/runs.md describes its files."""

from __future__ import annotations

import contextlib
import importlib.metadata
import itertools
import json
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from upside.core.errors import UsageError, import_extra
from upside.storage.files import locked, read_json, reading, to_json, write_bytes, write_json

RUN, METRICS, POLICY, RESULT = "run.json", "metrics.jsonl", "policy.safetensors", "result.json"
LAST_POLICY, DRAWING, STUDY = "last.safetensors", "network.svg", "study.json"
FAILURE = "failure.txt"  # in a study, why the run has no result
CHECKPOINT, FORMER_CHECKPOINT = "checkpoint.safetensors", "checkpoint-former.safetensors"
_LIBRARIES = ("upside", "jax", "jaxlib", "equinox", "optax", "gymnasium", "numpy")


def versions() -> dict[str, str]:
    libraries = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return {"python": platform.python_version()} | libraries


def unused_folder(env: str, algorithm: str) -> str:
    """Return a path under runs/ that does not exist yet."""
    stem = re.sub(r"[^\w.-]+", "-", f"{os.path.basename(env.rpartition(':')[2])}-{algorithm}")
    candidates = (os.path.join("runs", f"{stem}-{number}") for number in itertools.count(1))
    return next(path for path in candidates if not os.path.lexists(path))


def is_study(path: str | os.PathLike[str]) -> bool:
    return (Path(path).expanduser() / STUDY).exists()


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()  # an environment may change directory
        self.shown = os.fspath(path)
        self._board: Any = None

    def check_free(self) -> None:
        """Refuse a path that holds a run, or where none can be written."""
        if any(
            (self.path / name).exists()
            for name in (RUN, METRICS, POLICY, RESULT, CHECKPOINT, STUDY)
        ):
            raise UsageError(f"{self.shown} already holds a run. Choose another folder.")
        existing = next(path for path in (self.path, *self.path.parents) if path.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise UsageError(
                f"cannot write a run to {self.shown}: {existing} is not a writable folder"
            )

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Keep every other process from writing here."""
        with locked(self.path):
            for draft in self.path.glob(".*.draft"):  # of a process that was killed
                draft.unlink()
            try:
                yield
            finally:
                if self._board:
                    self._board.close()

    def describe(self, description: dict[str, Any]) -> None:
        write_json(self.path / RUN, description | {"versions": versions()})

    def description(self) -> dict[str, Any]:
        if not (self.path / RUN).exists():
            raise UsageError(f"there is no run at {self.shown}")
        return read_json(self.path / RUN)

    def rows(self) -> list[dict[str, float]]:
        """Read the metrics, but for a last line that is still being written."""
        with reading(self.path / METRICS):
            return list(map(json.loads, (self.path / METRICS).read_text().split("\n")[:-1]))

    def start_log(self, rows: list[dict[str, float]], tensorboard: bool) -> None:
        """Bring the metrics back to these rows. A resumed run writes any later ones again."""
        write_bytes(self.path / METRICS, "".join(to_json(row) + "\n" for row in rows).encode())
        if tensorboard:
            stale = int(rows[-1]["steps"]) + 1 if rows else 0
            self._board = summary_writer()(str(self.path / "tensorboard"), purge_step=stale)

    def log(self, row: dict[str, float]) -> None:
        with (self.path / METRICS).open("a") as file:
            file.write(to_json(row) + "\n")
        for name in row.keys() - {"steps"} if self._board else ():
            self._board.add_scalar(name, row[name], row["steps"])


def summary_writer() -> Any:
    return import_extra("tensorboardX", "tensorboard", "Writing for TensorBoard").SummaryWriter
