"""The folder of one run. docs/runs.md describes its files."""

from __future__ import annotations

import importlib.metadata
import itertools
import os
import platform
import re
from pathlib import Path
from typing import Any

from upside.core.errors import UsageError, import_extra
from upside.store.files import read_json, to_json, write_json

RUN, METRICS, POLICY, RESULT = "run.json", "metrics.jsonl", "policy.safetensors", "result.json"
LAST_POLICY, DRAWING = "last.safetensors", "network.svg"
_LIBRARIES = ("upside", "jax", "jaxlib", "equinox", "optax", "gymnasium", "numpy")


def versions() -> dict[str, str]:
    libraries = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return {"python": platform.python_version()} | libraries


def unused_folder(env: str, algorithm: str) -> str:
    """Return a path under runs/ that does not exist yet."""
    stem = re.sub(r"[^\w.-]+", "-", f"{env.rpartition(':')[2]}-{algorithm}")
    candidates = (os.path.join("runs", f"{stem}-{number}") for number in itertools.count(1))
    return next(path for path in candidates if not os.path.lexists(path))


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()  # an environment may change directory
        self._shown = os.fspath(path)
        self._board: Any = None

    def check_free(self) -> None:
        """Refuse a path that holds a run, or where none can be written."""
        if any((self.path / name).exists() for name in (RUN, METRICS, POLICY, RESULT)):
            raise UsageError(f"{self._shown} already holds a run. Choose another folder.")
        existing = next(path for path in (self.path, *self.path.parents) if path.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise UsageError(
                f"cannot write a run to {self._shown}: {existing} is not a writable folder"
            )

    def create(self, description: dict[str, Any]) -> None:
        self.check_free()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            (self.path / METRICS).touch(exist_ok=False)  # of two at once, only one gets this far
        except FileExistsError:
            raise UsageError(f"{self._shown} already holds a run. Choose another folder.") from None
        write_json(self.path / RUN, description | {"versions": versions()})

    def description(self) -> dict[str, Any]:
        return read_json(self.path / RUN)

    def log(self, row: dict[str, float], tensorboard: bool = False) -> None:
        with (self.path / METRICS).open("a") as file:
            file.write(to_json(row) + "\n")
        if tensorboard:
            self._board = self._board or summary_writer()(str(self.path / "tensorboard"))
            for name, value in row.items():
                if name != "steps":
                    self._board.add_scalar(name, value, row["steps"])

    def close(self) -> None:
        if self._board:
            self._board.close()


def summary_writer() -> Any:
    return import_extra("tensorboardX", "tensorboard", "Writing for TensorBoard").SummaryWriter
