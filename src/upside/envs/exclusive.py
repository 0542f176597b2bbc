"""Starting a copy of a simulator that serves one at a time."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Self

import gymnasium as gym

_PATIENCE, _PAUSE = 15.0, 0.2  # seconds


class Patient(gym.Wrapper):
    """A copy that follows one just closed, whose port or licence may take a moment to be free."""

    _started = False

    @classmethod
    def of(cls, make: Callable[[], Any]) -> Self:
        return cls(_retried(make))

    def reset(self, **arguments: Any) -> Any:
        if self._started:
            return self.env.reset(**arguments)
        self._started = True
        return _retried(lambda: self.env.reset(**arguments))


def _retried[Result](attempt: Callable[[], Result]) -> Result:
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        with contextlib.suppress(Exception):
            return attempt()
        time.sleep(_PAUSE)
    return attempt()


@contextlib.contextmanager
def impatience(seconds: float) -> Iterator[None]:
    """Interrupt code that waits too long, as a second copy does for a lock that the first holds.

    Only the main thread of a Unix process can be interrupted.
    """
    if not hasattr(signal, "setitimer") or threading.current_thread() != threading.main_thread():
        yield
        return

    def give_up(*_: Any) -> None:
        raise SystemExit("it hangs")  # which gets out of a loop that retries on any Exception

    handler = signal.signal(signal.SIGALRM, give_up)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)
