"""Starting, watching and ending worker processes."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle

from upside.core.codec import Codec
from upside.core.errors import EnvironmentFault
from upside.envs.probe import fingerprint
from upside.envs.source import PortableId
from upside.workers.channel import Channel

# A fresh interpreter: forking is unsafe once JAX runs, and `multiprocessing` would run the user's
# script again.
_PROGRAM = "import sys; sys.path[:] = sys.argv[2:]; from {} import main; main()"
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class Worker:
    def __init__(self, module: str, variables: dict[str, str]) -> None:
        """Start `main` of a module, with these additions to its environment variables."""
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = [str(theirs.fileno()), *map(str, sys.path)]
            self.process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM.format(module), *arguments],
                stdin=subprocess.PIPE,  # for `end_with_parent`
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the trainer to handle
                env=_ONE_THREAD | dict(os.environ) | variables,
            )
        self._channel = Channel(ours, lambda: self.process.poll() is None)

    def send(self, message: Any, descriptor: int | None = None) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` reports the death
            self._channel.send(message)
            if descriptor is not None:
                socket.send_fds(self._channel.socket, [b"."], [descriptor])

    def receive(self) -> Any:
        try:
            reply = self._channel.receive()
        except (EOFError, ConnectionError):
            code = self.process.wait()
            how = (
                f"was killed by {signal.Signals(-code).name}"
                if code < 0
                else f"exited with code {code}"
            )
            raise EnvironmentFault(
                f"a worker process that was stepping the environment died: it {how}."
            ) from None
        if isinstance(reply, EnvironmentFault):
            raise reply
        return reply

    def hang_up(self) -> None:
        self._channel.socket.close()

    def interrupt(self) -> None:
        self.process.send_signal(signal.SIGINT)

    def wait(self, patience: float) -> None:
        """Give the worker time to end, then end whatever is left of its process group."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(patience)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()


class WorkerGroup:
    """Workers that are used only if they can build the same environment as this process does."""

    def __init__(
        self, count: int, make: Callable[[], Any], registration: PortableId | None
    ) -> None:
        self._make = make
        self._workers: list[Worker] = []
        self._checked = False
        self.refusal: str | None = None  # why no workers are used after all
        self.buffers = 0
        if count:
            try:
                self._job = cloudpickle.dumps((make, registration))
            except Exception as error:
                self.refusal = f"it cannot be sent to another process ({error})"
            else:
                self._workers = [
                    Worker("upside.workers.main", {"JAX_PLATFORMS": "cpu"}) for _ in range(count)
                ]

    def __len__(self) -> int:
        return len(self._workers)

    def ready(self, codec: Codec) -> list[Worker]:
        """Wait for the workers to start, and return them."""
        if self._workers and not self._checked:
            self._checked = True
            for worker in self._workers:
                worker.send((self._job, cloudpickle.dumps(codec)))
            ours = fingerprint(self._make, codec)
            try:
                differs = any(worker.receive() != ours for worker in self._workers)
            except EnvironmentFault as error:
                self.refusal = f"it fails in another process ({error})"
            else:
                if differs and fingerprint(self._make, codec) == ours:
                    self.refusal = "it behaves differently in another process"
            if self.refusal:
                self.close()
        return self._workers

    def close(self) -> None:
        """Let the workers close their environments, all at once, and then end what is left."""
        for worker in self._workers:
            worker.hang_up()
        while self._workers:
            self._workers.pop().wait(patience=2.0 * self._checked)
