"""Writing files so that a reader never sees half of one, and reading them with clear errors."""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from upside.core.errors import UpsideError, UsageError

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
def replacing(path: Path) -> Iterator[Path]:
    """Give a draft to write, which then takes the place of `path` in one step."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, data: dict[str, Any]) -> None:
    with replacing(path) as draft:
        draft.write_text(to_json({"format": FORMAT} | data, indent=2) + "\n")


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
        raise UsageError(f"{path} is damaged ({type(error).__name__}: {error})") from None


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
