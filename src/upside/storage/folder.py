"""The folder of one run. docs/runs.md describes its files."""

from __future__ import annotations

import atexit
import contextlib
import importlib.metadata
import itertools
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from upside.core.errors import UsageError, import_extra
from upside.storage import files
from upside.storage.ownership import CHECKPOINT as CHECKPOINT
from upside.storage.ownership import FORMER_CHECKPOINT as FORMER_CHECKPOINT
from upside.storage.ownership import LAST_POLICY as LAST_POLICY
from upside.storage.ownership import METRICS, RUN, RUN_FILES, STUDY, WORKING_FILES, is_record
from upside.storage.ownership import POLICY as POLICY
from upside.storage.ownership import RESULT as RESULT

DRAWING = "network.svg"
FAILURE = "failure.txt"  # in a study, why the run has no result
_LIBRARIES = ("upside", "jax", "jaxlib", "equinox", "optax", "gymnasium", "numpy")
_claimed: list[Path] = []


def versions() -> dict[str, str]:
    libraries = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return {"python": platform.python_version()} | libraries


def unused_folder(env: str, algorithm: str) -> str:
    """Make a new folder under runs/, which no other process is given, and return its path."""
    stem = re.sub(r"[^\w.-]+", "-", f"{os.path.basename(env.rpartition(':')[2])}-{algorithm}")
    if files.claim_folder(runs := Path("runs").absolute()):
        _claimed.append(runs)
    names = (f"{stem}-{number}" for number in itertools.count(1))
    name = next(name for name in names if files.claim_folder(runs / name))
    _claimed.append(runs / name)
    return os.path.join("runs", name)


@atexit.register
def release_unused_folders() -> None:
    """Leave no empty folder behind a command that was refused."""
    while _claimed:
        files.release_folder(_claimed.pop())


def is_study(path: str | os.PathLike[str]) -> bool:
    return (Path(path).expanduser() / STUDY).exists()


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()  # an environment may change directory
        self.shown = os.fspath(path)
        self._tensorboard: Any = None

    def check_free(self) -> None:
        """Refuse a path that holds a run or a file that one would replace, or is not writable."""
        if is_record(self.path / RUN) or is_record(self.path / STUDY):
            raise UsageError(f"{self.shown} already holds a run. Choose another folder.")
        for name in WORKING_FILES:
            if os.path.lexists(self.path / name):
                raise UsageError(
                    f"{self.shown} already holds a file named {name}. Choose another folder."
                )
        existing = next(path for path in (self.path, *self.path.parents) if os.path.lexists(path))
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise UsageError(
                f"cannot write a run to {self.shown}: {existing} is not a writable folder"
            )

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Keep every other process from writing here."""
        with files.locked(self.path):
            for name in RUN_FILES:
                files.check_may_touch(self.path / name)
            try:
                yield
            finally:
                if self._tensorboard:
                    self._tensorboard.close()

    def describe(self, description: dict[str, Any]) -> None:
        files.write_json(self.path / RUN, description | {"versions": versions()})

    def description(self) -> dict[str, Any]:
        if not (self.path / RUN).exists():
            raise UsageError(f"there is no run at {self.shown}")
        return files.read_json(self.path / RUN)

    def rows(self) -> list[dict[str, float]]:
        return files.read_lines(self.path / METRICS)

    def start_log(self, rows: list[dict[str, float]], tensorboard: bool) -> None:
        """Bring the metrics back to these rows. A resumed run writes any later ones again."""
        files.write_lines(self.path / METRICS, rows)
        if tensorboard:
            stale = int(rows[-1]["steps"]) + 1 if rows else 0
            events = files.subfolder(self.path, "tensorboard")
            self._tensorboard = summary_writer()(str(events), purge_step=stale)

    def log(self, row: dict[str, float]) -> None:
        files.append_lines(self.path / METRICS, [row])
        for name in row.keys() - {"steps"} if self._tensorboard else ():
            self._tensorboard.add_scalar(name, row[name], row["steps"])


def summary_writer() -> Any:
    return import_extra("tensorboardX", "tensorboard", "Writing for TensorBoard").SummaryWriter
