"""Compiled code on disk, so that a second run skips compiling."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

import filelock
import jax
from jax.experimental.compilation_cache import compilation_cache

from upside.core.errors import UsageError
from upside.storage import files
from upside.storage.ownership import cache_folder

_MAX_BYTES = 2**30
_LOCK_SECONDS = 10
_TIMESTAMP_RESOLUTION = 2  # seconds, on the coarsest file systems


def use_compilation_cache() -> None:
    """Keep executables in the user's cache folder, unless JAX has been given one already."""
    if jax.config.values["jax_compilation_cache_dir"]:
        return
    folder = cache_folder()
    with contextlib.suppress(OSError, ImportError, UsageError):
        files.make_folder(folder, 0o700)
        remove_torn_entries(folder)
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _MAX_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)
        compilation_cache.reset_cache()


def remove_torn_entries(folder: Path) -> None:
    """Delete what a killed process or a full disk left half written.

    JAX writes in place and never replaces an entry, so it would warn and compile in every run.
    """
    stamp, start = folder / ".checked", time.time() - _TIMESTAMP_RESOLUTION
    checked = stamp.stat().st_mtime if stamp.exists() else 0
    for entry in folder.glob("*-cache"):
        if not _is_whole(entry, checked):
            # Another run may be writing it, and then holds this lock of JAX's.
            with filelock.FileLock(folder / ".lockfile", timeout=_LOCK_SECONDS):
                if not _is_whole(entry, checked):
                    files.remove(entry)
                    files.remove(_access_time_file(entry))
    files.write_bytes(stamp, b"")
    os.utime(stamp, (start, start))


def _is_whole(entry: Path, checked: float) -> bool:
    """Only an entry that has changed since the time `checked` is read."""
    # Private, so its loss must not break importing. It knows which compression JAX has chosen.
    from jax._src.compilation_cache import decompress_executable

    try:
        if entry.stat().st_ctime >= checked:
            decompress_executable(entry.read_bytes())
    except Exception:  # each compression library has errors of its own
        return False
    return _access_time_file(entry).exists()  # without it, JAX may add no further entry


def _access_time_file(entry: Path) -> Path:
    return entry.with_name(entry.name.removesuffix("-cache") + "-atime")
