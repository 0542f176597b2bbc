"""Holding back Ctrl-C while the training state is half replaced."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class DeferredSignals:
    """Inside `with DeferredSignals()`, Ctrl-C and SIGTERM wait until the end, or until it is `opened`."""

    def __init__(self) -> None:
        self._open = False
        self._waiting: tuple[int, Any] | None = None
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> DeferredSignals:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if callable(signal.getsignal(number)):
                    self._handlers[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *failure: Any) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        self._deliver()

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        self._open = True
        try:
            self._deliver()
            yield
        finally:
            self._open = False

    def _receive(self, number: int, frame: Any) -> None:
        self._waiting = number, frame
        if self._open:
            self._deliver()

    def _deliver(self) -> None:
        if self._waiting:
            (number, frame), self._waiting = self._waiting, None
            self._handlers[number](number, frame)
