"""Which files Upside made, and so may replace or delete. This module only reads.

A run's or a study's working files are known by their names, and drafts and the cache by their
folders. Any other file has a receipt with its checksum, and becomes the user's once they edit it.
"""

from __future__ import annotations

import base64
import hashlib
import json
import os
import re
from pathlib import Path

import platformdirs

RUN, METRICS, RESULT = "run.json", "metrics.jsonl", "result.json"
POLICY, LAST_POLICY = "policy.safetensors", "last.safetensors"
CHECKPOINT, FORMER_CHECKPOINT = "checkpoint.safetensors", "checkpoint-former.safetensors"
STUDY, JOURNAL = "study.json", "trials.log"
RUN_FILES = (RUN, METRICS, RESULT, POLICY, LAST_POLICY, CHECKPOINT, FORMER_CHECKPOINT)
# Each working file, and the record that marks its folder as Upside's.
WORKING_FILES = dict.fromkeys(RUN_FILES, RUN) | dict.fromkeys((STUDY, JOURNAL), STUDY)
LOCK = ".lock"
DRAFT = re.compile(r"\.(?P<name>.*)\.(?P<process>\d{1,9})\.\w+\.upside-draft", re.DOTALL)
_ONNX_HEADER = b"\x08\x09\x12\x06upside"  # the fields ir_version and producer_name
_REPORT_SECONDS = 1.0  # within which release 0.2.0 wrote a report's table and then its page


def may_touch(path: Path) -> bool:
    """Whether a path may be written or deleted: nothing is there, or Upside's own unedited file."""
    if path.is_symlink():
        return False
    if not path.exists() or in_draft(path):
        return True
    if not path.is_file():
        return False
    if in_cache(path):
        return True
    if path.name == LOCK:
        return not path.stat().st_size
    if path.name in WORKING_FILES:
        return is_record(path.with_name(WORKING_FILES[path.name]))
    if (receipt := receipt_of(path)).is_file():
        return checksum(path).encode() in receipt.read_bytes().split()
    return _from_before_receipts(path)


def is_record(path: Path) -> bool:
    """Whether this is the run.json of a run, or the study.json of a study."""
    try:
        return path.is_file() and {"format", "environment"} <= json.loads(path.read_bytes()).keys()
    except OSError, ValueError, AttributeError:
        return False


def in_draft(path: Path) -> bool:
    return any(DRAFT.fullmatch(part) for part in path.parts)


def cache_folder() -> Path:
    return platformdirs.user_cache_path("upside") / "jax"


def in_cache(path: Path) -> bool:
    return path.parent == cache_folder()


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def receipt_of(path: Path) -> Path:
    """Return a place that travels with a run or a study, but never litters the user's folders."""
    path = Path(os.path.realpath(path.parent), path.name)
    if any(is_record(folder / name) for folder in path.parents[:3] for name in (RUN, STUDY)):
        return path.with_name(f".{path.name}.upside-receipt")
    key = hashlib.sha256(os.fsencode(path)).hexdigest()
    return platformdirs.user_state_path("upside") / "receipts" / f"{key}.upside-receipt"


def _from_before_receipts(path: Path) -> bool:
    """Recognise what release 0.2.0 wrote by its contents."""
    if path.name == "network.svg":
        return _is_framed(path, b"<svg", b">Signals run left to right.", b"</svg>")
    if path.suffix.lower() == ".onnx":
        return _head(path).startswith(_ONNX_HEADER)
    if path.name in (f".{name}.draft" for name in WORKING_FILES):
        return True
    if re.fullmatch(r"\.tmp[A-Za-z0-9]{6}", path.name):  # safetensors' own temporary file
        return _head(path)[8:].startswith(b'{"__metadata__":{"upside":')
    page, table = path.with_name("report.html"), path.with_name("results.csv")
    if not _is_framed(page, b"<!doctype html>", b": Upside report</title>", b"</p>\n</html>"):
        return False
    if path.suffix == ".png":
        return b";base64," + base64.b64encode(path.read_bytes()) + b'"' in page.read_bytes()
    gap = page.stat().st_mtime - table.stat().st_mtime if table.is_file() else 0.0
    if path == table:
        return gap >= 0 and _is_framed(table, b"entry,seed,mean,std,", b",problem\r\n", b"")
    return path == page and gap < _REPORT_SECONDS


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)


def _is_framed(path: Path, start: bytes, middle: bytes, end: bytes) -> bool:
    data = path.read_bytes().strip() if path.is_file() else b""
    return data.startswith(start) and middle in data and data.endswith(end)
