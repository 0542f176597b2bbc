"""Making a worker end with the process that started it, however that ends."""

from __future__ import annotations

import os
import select
import signal
import stat
import sys
import threading
import time

_PATIENCE = 0.5  # seconds between looks at the parent


def end_with_parent() -> None:
    """Kill this process and its children once the parent is gone. Call it first in a worker.

    The parent must start it with `stdin=PIPE` and `start_new_session=True`, and never write to that
    pipe. The worker's own standard input is then empty.
    """
    threading.Thread(target=_follow, args=(os.getppid(),), daemon=True).start()
    if stat.S_ISFIFO(os.fstat(0).st_mode):
        lifeline = os.dup(0)
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        _kill_on_closing(lifeline)


def _kill_on_closing(pipe: int) -> None:
    """Have the kernel do it, since no thread runs while C code holds the GIL.

    PR_SET_PDEATHSIG would spare the children, and fire when the parent's *thread* ends.
    """
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(pipe, fcntl.F_SETOWN, _family())
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([pipe], [], [], 0)[0]:  # the parent died while this process was starting
        os.kill(_family(), signal.SIGKILL)


def _follow(parent: int) -> None:
    """Serve other systems, and a parent whose forked children keep the pipe open."""
    while os.getppid() == parent:
        time.sleep(_PATIENCE)
    os.kill(_family(), signal.SIGKILL)


def _family() -> int:
    """Name this process's group, or only itself if the group is someone else's."""
    return -os.getpid() if os.getpgrp() == os.getpid() else os.getpid()
