"""Which files the user's code reads, and what is in them."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from upside.inspection.contents import digest
from upside.inspection.variables import is_users

_MOST_FILES = 100
_BLOCK, _MOST_BLOCKS = 2**20, 64  # a larger file is sampled
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/")
_MACHINERY = ("importlib", "linecache", "jax", "upside")  # what these read is not the user's data


class DataFiles:
    """The files that the user's code has read and has not written, while it was watched."""

    def __init__(self) -> None:
        self._is_input: dict[str, bool] = {}

    def __iter__(self) -> Iterator[str]:
        return (path for path, is_input in self._is_input.items() if is_input)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        _listen()
        token = _watcher.set(self)
        try:
            yield
        finally:
            _watcher.reset(token)

    def opened(self, path: str, flags: int) -> None:
        if flags & (os.O_WRONLY | os.O_RDWR):
            self._is_input[path] = False
        elif len(self._is_input) < _MOST_FILES and not path.startswith(_SYSTEM):
            self._is_input.setdefault(path, os.path.isfile(path))


_watcher: ContextVar[DataFiles | None] = ContextVar("watcher", default=None)


@functools.cache
def _listen() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and (watcher := _watcher.get()) is not None:
        path, _, flags = arguments
        with contextlib.suppress(OSError, TypeError):  # a descriptor has no path
            if _called_by_user():
                watcher.opened(os.path.abspath(os.fsdecode(path)), flags)


def _called_by_user() -> bool:
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] in _MACHINERY:
            return False
        if is_users(module):
            return True
    return False


def file_digest(file: str) -> str | None:
    with contextlib.suppress(OSError), open(file, "rb") as stream:
        size, blocks = os.path.getsize(file), []
        for start in range(0, size, max(_BLOCK, size // _MOST_BLOCKS)):
            stream.seek(start)
            blocks.append(digest(stream.read(_BLOCK)))
        return digest(repr((size, blocks)))
    return None
