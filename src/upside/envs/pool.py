"""Lanes of plain Gymnasium environments, shared between this process and its workers."""

from __future__ import annotations

import itertools
import mmap
import tempfile
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from upside.core.codec import Codec
from upside.core.reports import Episode
from upside.envs.lane import Lane, LaneGroup
from upside.envs.step_buffer import StepBuffer

if TYPE_CHECKING:
    from upside.workers.group import WorkerGroup


def shares(lanes: int, processes: int) -> list[range]:
    """Split lanes between processes as evenly as can be."""
    edges = [lanes * share // processes for share in range(processes + 1)]
    return list(itertools.starmap(range, itertools.pairwise(edges)))


class Lanes(Protocol):
    """Environments that do what their buffer asks."""

    buffer: StepBuffer
    independent: bool  # whether one lane can start an episode while others are in theirs

    @property
    def local(self) -> Sequence[Lane]:
        """The lanes in this process."""

    def restart(self) -> None:
        """Abandon every episode, so that each lane's next one comes from its `next_seed`."""

    def advance(self) -> list[Episode]:
        """Step or start each lane once, and return the episodes that finished, by lane."""

    def close(self) -> None: ...


class Pool:
    """Each process steps a share of the lanes. Which one does has no effect on the results."""

    independent = True

    def __init__(
        self, lanes: int, codec: Codec, make: Callable[[], Any], group: WorkerGroup | None = None
    ) -> None:
        self._workers = group.ready(codec) if group else []
        ours, *theirs = shares(lanes, len(self._workers) + 1)
        memory = None
        if group and self._workers:
            self._number, group.buffers = group.buffers, group.buffers + 1
            # The file has no name, so nothing is left behind however the run ends.
            with tempfile.TemporaryFile() as file:
                file.truncate(StepBuffer.size(codec.spec, lanes))
                memory = mmap.mmap(file.fileno(), 0)
                for worker, rows in zip(self._workers, theirs, strict=True):
                    worker.send((lanes, rows), file.fileno())
        self.buffer = StepBuffer(codec.spec, lanes, memory)
        self._group = LaneGroup(ours, codec, self.buffer, make)
        self.local = self._group.lanes

    def restart(self) -> None:
        self.buffer.clear()

    def advance(self) -> list[Episode]:
        for worker in self._workers:
            worker.send(self._number)
        finished = self._group.advance()
        for worker in self._workers:
            finished += worker.receive()
        return finished

    def close(self) -> None:
        self._group.close()
