"""Ctrl-C and SIGTERM: never lost, held back while state is half replaced, and final if repeated."""

from __future__ import annotations

import contextlib
import math
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

INTERRUPTED = 130  # the exit status
_SIGNALS: tuple[int, ...] = (signal.SIGINT, signal.SIGTERM)
_REMINDER = getattr(signal, "SIGURG", None)  # ignored by default, so a late one does no harm
# In seconds:
_TICK = 0.05
_ECHO = 0.02  # a launcher may pass on a Ctrl-C that the terminal has sent as well
_SLOW = 1.0  # a stop that takes longer is announced
_GRACE = 0.3  # for the stack to unwind after a second Ctrl-C


def exit_at_once(*_: Any) -> NoReturn:
    """End the process without cleaning up. Files are replaced in one step, so none is damaged."""
    show_cursor = "\x1b[?25h\n" if os.isatty(2) else ""
    _say(f"{show_cursor}Interrupted.")
    os._exit(INTERRUPTED)


def _say(line: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"{line}\n".encode())  # the main thread may hold the lock of sys.stderr


class _Stop:
    """A request to stop, which is raised again until it gets through.

    Python drops an exception that is raised in `__del__` or a callback of the garbage collector,
    and so does a bare `except` in an environment.
    """

    def __init__(self) -> None:
        self.exceptions: dict[int, Callable[[], BaseException]] = {}
        self.requested: Callable[[], BaseException] | None = None
        self.urgent = False  # whether Ctrl-C came twice
        self.handlers: dict[int, Any] = {}  # to put back
        self.unraisable_hook = sys.unraisablehook  # to put back
        self._repeated = False  # whether a further Ctrl-C has yet to be raised
        self._outer = sys.exception()

    def receive(self, number: int, frame: Any) -> None:
        if self.requested is None:
            self.requested = self.exceptions[number]
            if _REMINDER:
                self.handlers[_REMINDER] = signal.signal(_REMINDER, self.insist)
            raise self.requested()
        self.insist()

    def insist(self, *_: Any) -> None:
        """Raise the request again, unless an exception is on its way up or state is unsound."""
        unwinding = sys.exception() is not self._outer
        if self.requested and not DeferredSignals.holding() and (self._repeated or not unwinding):
            self._repeated = False
            raise self.requested()

    def report_unraisable(self, details: Any) -> None:
        if not (self.requested and isinstance(details.exc_value, KeyboardInterrupt | SystemExit)):
            self.unraisable_hook(details)

    def watch(self, signals: socket.socket) -> None:
        """Follow the signals from a thread, which runs while the main one is in compiled code."""
        first, deadline, announced = math.inf, math.inf, False
        while True:
            if select.select([signals], [], [], _TICK if first < math.inf else None)[0]:
                if not (numbers := signals.recv(64)):
                    return
                if self.exceptions.keys() & set(numbers):
                    first = min(first, now := time.monotonic())
                    if signal.SIGINT in numbers and now > first + _ECHO:
                        self.urgent = self._repeated = True
                        deadline = min(deadline, now + _GRACE)
            elif self.requested and _REMINDER:
                signal.pthread_kill(threading.main_thread().ident or 0, _REMINDER)
            if _is_interactive():  # ending the process would lose all of the user's session
                continue
            if time.monotonic() > deadline:
                exit_at_once()
            if time.monotonic() > first + _SLOW and not announced:
                announced = True
                _say("Stopping and saving. Press Ctrl-C again to quit at once.")


_stops: list[_Stop] = []  # the one in force, if any


def _is_interactive() -> bool:
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def orderly_termination() -> Iterator[None]:
    """Let Ctrl-C and SIGTERM unwind the program without fail, so that work is saved.

    A signal for which the program has a handler of its own is left to that.
    """
    if _stops or not _in_main_thread():
        yield
        return
    stop = _Stop()
    for number in _SIGNALS:
        if signal.getsignal(number) in (signal.default_int_handler, exit_at_once):
            stop.exceptions[number] = KeyboardInterrupt
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        stop.exceptions[signal.SIGTERM] = lambda: SystemExit(128 + signal.SIGTERM)
    with _watched(stop):
        try:
            _stops.append(stop)
            sys.unraisablehook = stop.report_unraisable
            for number in stop.exceptions:
                stop.handlers[number] = signal.signal(number, stop.receive)
            yield
        except Exception:
            if not stop.requested:  # or else a library has made the interrupt into its own error
                raise
        finally:
            requested, stop.requested = stop.requested, None
            _restore_handlers()
    if requested:
        raise requested()


@contextlib.contextmanager
def _watched(stop: _Stop) -> Iterator[None]:
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    earlier = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    if earlier != -1:  # an event loop needs it more
        signal.set_wakeup_fd(earlier)
    watcher = threading.Thread(target=stop.watch, args=(reader,), daemon=True)
    watcher.start()
    with reader, writer:
        try:
            yield
        finally:
            signal.set_wakeup_fd(earlier)
            writer.shutdown(socket.SHUT_WR)
            watcher.join()


def _restore_handlers() -> None:
    while _stops:
        sys.unraisablehook = _stops[-1].unraisable_hook
        for number, handler in _stops.pop().handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _leave_to_parent() -> None:
    """Keep the signals of a process that an environment forks from being taken for ours."""
    if _stops:
        signal.set_wakeup_fd(-1)
        _restore_handlers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)


class DeferredSignals:
    """In this block, Ctrl-C and SIGTERM wait until the end, or until it is `opened`."""

    _entered: list[DeferredSignals] = []  # noqa: RUF012

    def __init__(self) -> None:
        self._open = False
        self._waiting: tuple[int, Any] | None = None
        self._handlers: dict[int, Any] = {}

    @classmethod
    def holding(cls) -> bool:
        return any(not each._open for each in cls._entered)

    def __enter__(self) -> DeferredSignals:
        if _in_main_thread():
            if _stops and _stops[0].urgent:  # no time is spent on saving
                raise KeyboardInterrupt
            self._entered.append(self)
            for number in _SIGNALS:
                if callable(signal.getsignal(number)):
                    self._handlers[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *failure: Any) -> None:
        if self in self._entered:
            self._entered.remove(self)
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
        elif _stops and self._handlers:
            _stops[0].insist()
