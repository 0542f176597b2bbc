"""Starting, watching and ending one worker process."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
from typing import Any

from upside.core.errors import EnvironmentFault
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
                stdin=subprocess.PIPE,  # see `end_with_parent`
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the trainer to handle
                env=_ONE_THREAD | dict(os.environ) | variables,
            )
        self.channel = Channel(ours, lambda: self.process.poll() is None)

    def send(self, message: Any, descriptor: int | None = None) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` reports the death
            self.channel.send(message)
            if descriptor is not None:
                socket.send_fds(self.channel.socket, [b"."], [descriptor])

    def receive(self) -> Any:
        try:
            reply = self.channel.receive()
        except EOFError, ConnectionError:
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
        self.channel.socket.close()

    def interrupt(self) -> None:
        self.process.send_signal(signal.SIGINT)

    def wait(self, patience: float) -> None:
        """Give the worker time to end, then end whatever is left of its process group."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(patience)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()
