"""Messages between the trainer and a worker that it started."""

from __future__ import annotations

import os
import pickle
import select
import socket
import time
from collections.abc import Callable
from typing import Any

_SPIN_SECONDS = 0.002
_CHECK_MILLISECONDS = 100
_FRAME = 32  # bytes, in which most messages fit with their length, and so take one read


class Channel:
    """One end of a socket pair. It spins before it sleeps, since waking costs several steps."""

    def __init__(self, end: socket.socket, peer_alive: Callable[[], bool] = lambda: True) -> None:
        self.socket, self._peer_alive = end, peer_alive
        self.spins = True  # which only takes time from others where processes outnumber cores
        self._poller = select.poll()
        self._poller.register(end, select.POLLIN)

    def send(self, message: Any) -> None:
        data = pickle.dumps(message)
        self.socket.sendall((len(data).to_bytes(8, "little") + data).ljust(_FRAME))

    def receive(self) -> Any:
        """Return the next message, or raise EOFError once the other side is gone."""
        deadline = time.perf_counter() + _SPIN_SECONDS * self.spins
        while not self._poller.poll(0):
            if time.perf_counter() < deadline:
                os.sched_yield()
            elif not (self._poller.poll(_CHECK_MILLISECONDS) or self._peer_alive()):
                raise EOFError  # a child of its own can keep the socket open
        frame = self._read(_FRAME)
        rest = 8 + int.from_bytes(frame[:8], "little") - _FRAME
        return pickle.loads(frame[8:] + self._read(rest))

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (more := self.socket.recv(min(size - len(data), 2**20))):
                raise EOFError
            data += more
        return data
