"""The one gate for writing and deleting files, and reading them with clear errors.

It touches only what `ownership.may_touch` allows, and a reader never sees half of a file.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from upside.core.errors import Damaged, UpsideError, UsageError
from upside.storage.migrations import FORMAT, migrated
from upside.storage.ownership import (
    DRAFT,
    LOCK,
    WORKING_FILES,
    checksum,
    in_cache,
    in_draft,
    may_touch,
    receipt_of,
)

_LONGEST_STEM = 40  # of a draft's name, which the file system limits


def to_json(data: Any, indent: int | None = None) -> str:
    """Return strict JSON, in which a number that is not finite is null."""

    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [finite(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(data), indent=indent)


def check_may_touch(path: Path) -> None:
    if path.is_symlink():
        raise UsageError(f"{path} is a link, and Upside does not write through links")
    if not may_touch(path):
        raise UsageError(
            f"{path} was not written by Upside, or has been edited since. "
            "Move it away, or write somewhere else."
        )


def output_file(name: str | os.PathLike[str], *suffixes: str) -> Path:
    """Return the path of a file that the user asked for, or refuse it before any work is done."""
    path = Path(name).expanduser().absolute()  # an environment may change directory
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise UsageError(f"{name} must be a file that ends in {' or '.join(suffixes)}")
    check_may_touch(path)
    make_folder(path.parent)
    return path


def numbered(path: Path) -> Iterator[Path]:
    """Yield a.txt, a-2.txt, a-3.txt and so on."""
    yield path
    yield from (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))


def accepts(path: Path, data: bytes | None = None) -> bool:
    """Whether writing here would lose nothing: it may be touched, or holds this data already."""
    return may_touch(path) or (
        data is not None and path.is_file() and not path.is_symlink() and path.read_bytes() == data
    )


def beside(path: Path, data: bytes | None = None) -> Path:
    """Return the path, or a numbered one beside it if the user's own file is there."""
    return next(each for each in numbered(path) if accepts(each, data))


def make_folder(folder: Path, mode: int = 0o777) -> None:
    folder.mkdir(mode, parents=True, exist_ok=True)


def subfolder(root: Path, relative: str | Path) -> Path:
    """Return a folder below `root` whose name Upside chose, unless the way there is a link."""
    for part in Path(relative).parts:
        root /= part
        if root.is_symlink() or root.is_file():
            check_may_touch(root)
    return root


def claim_folder(folder: Path) -> bool:
    """Make a folder unless it exists. Of several processes that try at once, one succeeds."""
    try:
        folder.mkdir(parents=True)
    except FileExistsError:
        if not os.path.lexists(folder):  # a file is in the place of a parent
            raise
        return False
    return True


def release_folder(folder: Path) -> None:
    """Give up a folder from `claim_folder`, if nothing has been put in it."""
    with contextlib.suppress(OSError):
        folder.rmdir()


@contextlib.contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """Give a hidden folder beside `path`. If this process is killed, the next one deletes it."""
    make_folder((path := path.absolute()).parent)
    stem = path.name[:_LONGEST_STEM]
    for draft, name, process in _drafts(path.parent):
        if name == stem and not _is_running(process):
            remove(draft)
    folder = Path(tempfile.mkdtemp(".upside-draft", f".{stem}.{os.getpid()}.", path.parent))
    try:
        yield folder
    finally:
        remove(folder)


@contextlib.contextmanager
def replacing(path: Path, former: Path | None = None) -> Iterator[Path]:
    """Give a draft to write, which then takes the place of `path` in one step."""
    check_may_touch(path)
    # A folder of its own also catches the temporary files of whatever library writes the draft.
    with scratch_folder(path) as scratch:
        draft = scratch / path.name
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        check_may_touch(path)  # a video takes minutes
        _write_receipt(path, draft)
        if former and path.exists():
            move(path, former)
        draft.replace(path)


@contextlib.contextmanager
def creating_folder(path: Path) -> Iterator[Path]:
    """Give a folder to fill, which then appears at `path` in one step."""
    with scratch_folder(path) as scratch:
        make_folder(draft := scratch / path.name)  # with the usual permissions, unlike `scratch`
        yield draft
        move(draft, path)


def _write_receipt(path: Path, draft: Path) -> None:
    """Vouch for the old contents as well, in case the process dies before it replaces them."""
    if path.name in WORKING_FILES or in_draft(path) or in_cache(path):
        return
    checksums, receipt = [checksum(p) for p in (path, draft) if p.exists()], receipt_of(path)
    # With no home folder there is no receipt, and the file counts as the user's.
    with contextlib.suppress(OSError), scratch_folder(receipt) as scratch:
        (scratch / "receipt").write_text("\n".join(checksums))
        (scratch / "receipt").replace(receipt)


def move(source: Path, target: Path) -> None:
    check_may_touch(source)
    check_may_touch(target)
    source.replace(target)


def remove(path: Path) -> None:
    """Delete a file of Upside's, or a folder in a scratch folder. Leave anything else."""
    if not may_touch(path):
        return
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            receipt_of(path).unlink()


def _drafts(folder: Path) -> Iterator[tuple[Path, str, int]]:
    for name in os.listdir(folder):
        if found := DRAFT.fullmatch(name):
            yield folder / name, found["name"], int(found["process"])


def _is_running(process: int) -> bool:
    import psutil  # slow to import, and seldom needed

    return psutil.pid_exists(process)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold a folder's lock, and clear away what a killed process left there.

    The system lets go of the lock however the process ends.
    """
    import filelock  # slow to import

    make_folder(folder)
    check_may_touch(folder / LOCK)
    try:
        held = filelock.FileLock(folder / LOCK, thread_local=False).acquire(timeout=0)
    except filelock.Timeout:
        raise UsageError(f"another process is writing to {folder}") from None
    with held:
        for draft, name, process in _drafts(folder):
            if name in WORKING_FILES or not _is_running(process):
                remove(draft)
        for leftover in (*folder.glob(".*.draft"), *folder.glob(".tmp??????")):  # of release 0.2.0
            remove(leftover)
        yield


def write_bytes(path: Path, data: bytes) -> None:
    if may_touch(path) or not accepts(path, data):
        with replacing(path) as draft:
            draft.write_bytes(data)


def write_beside(path: Path, data: bytes) -> Path:
    """Write a file whose name Upside chose, and return where it went."""
    write_bytes(path := beside(path, data), data)
    return path


def write_lines(path: Path, records: Iterable[Any]) -> None:
    """Start a log of JSON lines."""
    write_bytes(path, "".join(to_json(record) + "\n" for record in records).encode())


def append_lines(path: Path, records: Iterable[Any]) -> None:
    check_may_touch(path)
    with path.open("a", encoding="utf-8") as file:
        file.write("".join(to_json(record) + "\n" for record in records))


def write_json(path: Path, data: dict[str, Any]) -> None:
    write_bytes(path, (to_json({"format": FORMAT} | data, indent=2) + "\n").encode())


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report whatever goes wrong while a file is being understood as damage to that file."""
    if not path.is_file():
        raise UsageError(f"there is no {path}")
    try:
        yield
    except UpsideError, OSError:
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
    return migrated(data)


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        return versioned(path.read_text(), path)


def read_lines(path: Path) -> list[Any]:
    """Read a log of JSON lines, up to any that is torn or still being written."""
    records = []
    with reading(path), contextlib.suppress(ValueError):
        for line in path.read_bytes().split(b"\n")[:-1]:
            records.append(json.loads(line))
    return records
