"""Writing files so that a reader never sees half of one, and reading them with clear errors."""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from upside.core.errors import Damaged, UpsideError, UsageError

FORMAT = 1


def to_json(data: Any, indent: int | None = None) -> str:
    """Return strict JSON, in which a number that is not finite is null."""

    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [finite(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(data), indent=indent)


@contextlib.contextmanager
def replacing(path: Path, former: Path | None = None) -> Iterator[Path]:
    """Give a draft to write, which then takes the place of `path` in one step."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        if former and path.exists():
            path.replace(former)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def output_file(name: str | os.PathLike[str], *suffixes: str) -> Path:
    """Return a path to write, if its ending shows that no other kind of file would be replaced."""
    path = Path(name).expanduser()
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise UsageError(f"{name} must be a file that ends in {' or '.join(suffixes)}")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold a folder's lock. The system lets go of it however the process ends."""
    import filelock  # slow to import

    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder / ".lock", thread_local=False).acquire(timeout=0)
    except filelock.Timeout:
        raise UsageError(f"another process is writing to {folder}") from None
    with held:
        yield


def write_bytes(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.write_bytes(data)


def write_json(path: Path, data: dict[str, Any]) -> None:
    write_bytes(path, (to_json({"format": FORMAT} | data, indent=2) + "\n").encode())


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report whatever goes wrong while a file is being understood as damage to that file."""
    if not path.is_file():
        raise UsageError(f"there is no {path}")
    try:
        yield
    except (UpsideError, OSError):
        raise
    except Exception as error:
        raise Damaged(f"{path} is damaged ({type(error).__name__}: {error})") from None


def versioned(text: str, path: Path) -> dict[str, Any]:
    """Parse a document of ours, unless a later release wrote it."""
    data = json.loads(text)
    if data["format"] > FORMAT:
        raise UsageError(
            f"{path} has format {data['format']}, which is newer than this Upside's {FORMAT}. "
            "Upgrade Upside to open it."
        )
    return data


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        return versioned(path.read_text(), path)
