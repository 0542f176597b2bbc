"""The program of a worker process. It steps lanes and never loads JAX."""

from __future__ import annotations

import contextlib
import mmap
import os
import signal
import socket
import sys
import traceback
from typing import NamedTuple

from upside.core.errors import EnvironmentFault, UpsideError
from upside.envs.lane import LaneGroup
from upside.envs.pool import Pool
from upside.envs.random_play import RandomPlay, unscaled
from upside.envs.step_buffer import StepBuffer
from upside.workers.channel import Channel
from upside.workers.lifetime import end_with_parent


class ProbePlay(NamedTuple):
    """Asks for a play of the probe's, up to a step. With no steps it ends that play."""

    first: int
    steps: int | None


def serve(channel: Channel) -> None:
    """Answer each message with a result or an `EnvironmentFault`, until the channel closes."""
    groups: list[LaneGroup] = []
    play: RandomPlay | None = None
    try:
        parcel, probed, codec, channel.spins = channel.receive()
        make = parcel.maker()
        while True:
            match channel.receive():
                case int(number):
                    channel.send(groups[number].advance())
                case ProbePlay(first, int(steps)):
                    play = play or RandomPlay(Pool(1, unscaled(probed), make), first)
                    channel.send(play.run(steps).checksums)
                case ProbePlay() if play:
                    play.lanes.close()
                    channel.send(int(play.lanes.buffer.taken.sum()))
                case lanes, rows:
                    _, (descriptor,), _, _ = socket.recv_fds(channel.socket, 1, 1)
                    buffer = StepBuffer(codec.spec, lanes, mmap.mmap(descriptor, 0))
                    groups.append(LaneGroup(rows, codec, buffer, make))
    except EOFError, ConnectionError:
        pass
    except Exception as error:
        ours = isinstance(error, UpsideError)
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
