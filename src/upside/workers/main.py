"""The program of a worker process. It steps lanes and never loads JAX."""

from __future__ import annotations

import contextlib
import mmap
import os
import pickle
import signal
import socket
import sys
import traceback

from upside.core.errors import EnvironmentFault
from upside.envs.lane import LaneGroup
from upside.envs.probe import fingerprint
from upside.envs.step_buffer import StepBuffer
from upside.workers.channel import Channel
from upside.workers.lifetime import end_with_parent


def serve(channel: Channel) -> None:
    """Answer each message with a result or an `EnvironmentFault`, until the channel closes."""
    groups: list[LaneGroup] = []
    try:
        (make, _), codec = map(pickle.loads, channel.receive())  # the second is a `PortableId`
        channel.send(fingerprint(make, codec))
        while True:
            match channel.receive():
                case int(number):
                    channel.send(groups[number].advance())
                case lanes, rows:
                    _, (descriptor,), _, _ = socket.recv_fds(channel.socket, 1, 1)
                    buffer = StepBuffer(codec.spec, lanes, mmap.mmap(descriptor, 0))
                    groups.append(LaneGroup(rows, codec, buffer, make))
    except (EOFError, ConnectionError):
        pass
    except Exception as error:
        ours = isinstance(error, EnvironmentFault)
        failure = EnvironmentFault(str(error) if ours else f"a worker raised {error!r}")
        if cause := error.__cause__ if ours else error:
            failure.add_note("".join(traceback.format_exception(cause)).rstrip())
        with contextlib.suppress(OSError):
            channel.send(failure)
    finally:
        for group in groups:
            group.close()


def connect() -> Channel:
    """Return the channel to the process that started this one, and arrange to end with it."""
    end_with_parent()
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return Channel(socket.socket(fileno=descriptor))


def main() -> None:
    serve(connect())
