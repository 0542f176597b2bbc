"""Worker processes that step lanes, once they have shown that they step the same environment."""

from __future__ import annotations

import itertools
import mmap
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

from upside.core.codec import Codec
from upside.core.errors import EnvironmentFault
from upside.core.machine import cores
from upside.core.reports import Episode
from upside.envs.lane import LaneGroup
from upside.envs.random_play import MAIN, SIDE, SIDE_STEPS, Reference
from upside.envs.step_buffer import StepBuffer
from upside.workers.main import ProbePlay
from upside.workers.parcel import Parcel
from upside.workers.process import Worker


def shares(lanes: int, processes: int) -> list[range]:
    """Split lanes between processes as evenly as can be."""
    edges = [lanes * share // processes for share in range(processes + 1)]
    return list(itertools.starmap(range, itertools.pairwise(edges)))


class WorkerGroup:
    def __init__(self, count: int, parcel: Parcel) -> None:
        self.workers = [
            Worker("upside.workers.main", {"JAX_PLATFORMS": "cpu"}) for _ in range(count)
        ]
        self.pools = itertools.count()
        self.steps_taken = 0  # in the check
        self._parcel, self._started = parcel, False

    def check(
        self, probed: Codec, codec: Codec, reference: Reference | None, in_company: bool
    ) -> str | None:
        """Wait for the workers, and return any reason not to use them.

        The first repeats a play of the probe's, which is given if it can be repeated.
        With `in_company` the second plays something else between its steps. `probed` is the codec
        of that play, and `codec` that of the lanes.
        """
        self._started, spins = True, len(self.workers) < cores()
        for worker in self.workers:
            worker.channel.spins = spins
            worker.send((self._parcel, probed, codec, spins))
        first, wanted = reference or (SIDE, [])
        other = MAIN if first == SIDE else SIDE
        try:
            self._ask([ProbePlay(first, 0), *[ProbePlay(other, 0)] * (len(self.workers) - 1)])
            for steps in itertools.count(1):
                played, *_ = self._ask(
                    [ProbePlay(first, steps), *[ProbePlay(other, steps)] * in_company]
                )
                if steps >= SIDE_STEPS and len(played) >= len(wanted):
                    break
            self.steps_taken = sum(self._ask([ProbePlay(MAIN, None)] * len(self.workers)))
        except EnvironmentFault as error:
            return f"it fails in another process ({error})"
        same = played[: len(wanted)] == wanted
        return None if same else "it behaves differently in another process"

    def _ask(self, messages: Sequence[Any]) -> list[Any]:
        asked = list(zip(self.workers, messages, strict=False))
        for worker, message in asked:
            worker.send(message)
        return [worker.receive() for worker, _ in asked]

    def close(self) -> None:
        """Let the workers close their environments, all at once, and then end what is left."""
        for worker in self.workers:
            worker.hang_up()
        while self.workers:
            self.workers.pop().wait(patience=2.0 * self._started)


class WorkerPool:
    """Each process steps a share of the lanes. Which one does has no effect on the results."""

    independent = True

    def __init__(
        self, lanes: int, codec: Codec, group: WorkerGroup, make: Callable[[], Any] | None
    ) -> None:
        """With `make`, this process takes a share too."""
        self._workers, self._number = group.workers, next(group.pools)
        theirs = shares(lanes, len(self._workers) + bool(make))
        ours = theirs.pop(0) if make else range(0)
        # The file has no name, so nothing is left behind however the run ends.
        with tempfile.TemporaryFile() as file:
            file.truncate(StepBuffer.size(codec.spec, lanes))
            self.buffer = StepBuffer(codec.spec, lanes, mmap.mmap(file.fileno(), 0))
            for worker, rows in zip(self._workers, theirs, strict=True):
                worker.send((lanes, rows), file.fileno())
        self._group = make and LaneGroup(ours, codec, self.buffer, make)
        self.local = self._group.lanes if self._group else []

    def restart(self) -> None:
        self.buffer.clear()

    def advance(self) -> list[Episode]:
        for worker in self._workers:
            worker.send(self._number)
        finished = self._group.advance() if self._group else []
        for worker in self._workers:
            finished += worker.receive()
        return finished

    def close(self) -> None:
        if self._group:
            self._group.close()
