"""Deciding how many lanes run, and in which processes."""

from __future__ import annotations

import os

from upside.core.errors import UsageError
from upside.core.machine import cores
from upside.envs.pool import Lanes, Pool
from upside.envs.vector import VectorLanes
from upside.task.task import Task
from upside.workers.cluster import Actors, RemotePool
from upside.workers.group import WorkerGroup, WorkerPool

_ROUND_TRIP = 60e-6  # seconds that a worker adds to each vector step
_WORTH_STARTING = 0.5  # seconds of stepping
MOST_PROCESSES = 16  # unless more are asked for


class Placement:
    """Starts the processes for a number of lanes.

    Copies that share state get a process each, so their number may be lower than was wanted.
    Otherwise processes are a matter of speed, and start only if they pay.
    """

    def __init__(self, task: Task, wanted: int, steps: int, ray: str | None = None) -> None:
        self._task, self.lanes = task, task.fixed_lanes or wanted
        self._group: WorkerGroup | None = None
        self._actors: Actors | None = None
        self._checked = False
        self.isolated = task.traits.shared and self.lanes > 1  # a process for each lane
        given = task.options.workers
        if self.isolated:
            self.lanes = min(self.lanes, self.lanes if given is None else max(given, 1))
        elif task.traits.shared:
            task.fixed_lanes = 1
        if ray:
            self._start_actors(ray)
        elif self.isolated:
            self._isolate()
        elif not (task.fixed_lanes or task.compiled):
            count = worth_starting(task, wanted, steps) - 1 if given is None else given
            if refusal := self._start(min(count, self.lanes - 1)):
                self._go_on_alone(refusal)

    @property
    def in_words(self) -> str:
        if self._actors:
            processes = f"{len(self._actors.steppers)} processes on Ray"
        elif self._group:
            processes = f"{len(self._group.workers) + (not self.isolated)} processes"
        else:
            processes = "one process"
        return f"{self.lanes} lane{'s' * (self.lanes > 1)} in {processes}"

    def open(self) -> Lanes:
        """Open the lanes. Isolated ones can be opened only once."""
        task, codec = self._task, self._task.codec
        if self._group and not self._checked and (refusal := self._check()):
            self._go_on_alone(refusal)
        if task.vector is not None:
            return task.opened(VectorLanes(task.vector, codec))
        if self._actors:
            return task.opened(RemotePool(self.lanes, codec, self._actors))
        if self._group:
            here = None if self.isolated else task.make
            return task.opened(WorkerPool(self.lanes, codec, self._group, here))
        return task.opened(Pool(self.lanes, codec, task.make))

    def _start(self, count: int) -> str | None:
        """Start workers, or return why there can be none."""
        if count < 1 or os.name != "posix":
            return None
        try:
            self._group = WorkerGroup(count, self._task.parcel())
        except UsageError as error:
            return str(error)
        self._task.closing.callback(self._group.close)
        return None

    def _check(self) -> str | None:
        task, self._checked = self._task, True
        assert self._group
        refusal = self._group.check(task.probed_codec, task.codec, task.reference, self.isolated)
        with task.accounts.spending("probing"):
            task.accounts.add(self._group.steps_taken)
        if refusal:
            self._group.close()
            self._group = None
        return refusal

    def _go_on_alone(self, refusal: str) -> None:
        self._task.notes.append(f"One process steps {self._task.source.name}: {refusal}.")

    def _isolate(self) -> None:
        task = self._task
        refusal = self._start(self.lanes if self.lanes > 1 else 0)
        refusal = self._check() if self._group else refusal
        sharing = f"Copies of {task.source.name} share state"
        if self._group:
            task.notes.append(f"{sharing}, so each runs in a process of its own.")
        else:
            self.lanes, self.isolated = 1, False
            task.run_alone(f"{sharing}, so one runs alone{f': {refusal}' if refusal else ''}.")

    def _start_actors(self, address: str) -> None:
        task = self._task
        if task.fixed_lanes or not task.source.make:
            raise UsageError(
                "lanes on a Ray cluster need an id, a class or a function that makes copies"
            )
        each_its_own = self.isolated or (task.cost.mostly_waits and not task.options.workers)
        count = self.lanes if each_its_own else task.options.workers
        self._actors = Actors(address, task.parcel().with_files(), self.lanes, count)
        task.closing.callback(self._actors.close)


def worth_starting(task: Task, lanes: int, steps: int) -> int:
    """Return the number of processes, this one included, that pay for about this many steps."""
    wall = task.cost.wall
    if wall * steps <= _WORTH_STARTING:
        return 1
    most = MOST_PROCESSES if task.cost.mostly_waits else cores()
    return min(most, int(wall * lanes / (2 * _ROUND_TRIP)) + 1)
