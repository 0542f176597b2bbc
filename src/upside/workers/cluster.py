"""Stepping lanes on a Ray cluster."""

from __future__ import annotations

import functools
import itertools
import logging
import os
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from upside.core.codec import Codec
from upside.core.errors import EnvironmentFault, UsageError, import_extra
from upside.core.reports import Episode
from upside.envs.lane import Lane, LaneGroup
from upside.envs.step_buffer import StepBuffer
from upside.workers.group import shares
from upside.workers.parcel import Parcel, remove_unpacked

_REQUESTS = ("action", "running", "next_seed", "taken", "cut_at")


def connect_to_ray(address: str) -> Any:
    """Join a cluster that is already running, with Ray's usage reports off."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    ray = import_extra("ray", "ray", "--ray")
    if address == "local":
        raise UsageError(
            "give the address of a running cluster. Without --ray, all the cores here are used."
        )
    if not ray.is_initialized():
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise UsageError(f"cannot reach a Ray cluster at {address}: {error}") from None
    return ray


class _Stepper:
    """The actor. It keeps a whole buffer for each pool, and steps its own rows of it."""

    def __init__(self, parcel: Parcel) -> None:
        self._make = functools.cache(parcel.maker)
        self._groups: dict[int, tuple[StepBuffer, LaneGroup, slice]] = {}

    def ready(self) -> None:
        """Answer, to show that this process lives."""

    def open(self, number: int, codec: Codec, lanes: int, rows: range) -> None:
        make, buffer = self._make(), StepBuffer(codec.spec, lanes)
        self._groups[number] = (
            buffer,
            LaneGroup(rows, codec, buffer, make),
            slice(rows.start, rows.stop),
        )

    def advance(self, number: int, requests: bytes) -> bytes:
        """Plain bytes go both ways, since Ray takes longer over each array than a step may."""
        buffer, group, rows = self._groups[number]
        for name, values in zip(_REQUESTS, pickle.loads(requests), strict=True):
            getattr(buffer, name)[rows] = values
        try:
            finished = group.advance()
        except EnvironmentFault as failure:
            return pickle.dumps(failure)
        return pickle.dumps((finished, [array[rows].tobytes() for array in buffer.written]))

    def close(self) -> None:
        for _, group, _ in self._groups.values():
            group.close()
        remove_unpacked()


class Actors:
    """Processes spread over a cluster, which step the lanes of one run."""

    def __init__(self, address: str, parcel: Parcel, lanes: int, count: int | None) -> None:
        """Start `count` of them, or one for each of the cluster's cores."""
        self.ray = connect_to_ray(address)
        actor = self.ray.remote(num_cpus=0, scheduling_strategy="SPREAD", enable_task_events=False)(
            _Stepper
        )
        count = max(min(count or int(self.ray.cluster_resources().get("CPU", 1)), lanes), 1)

        def living(stepper: Any) -> Any:
            """Ray goes on placing actors on a dead node until it misses its heartbeats."""
            try:
                self.ray.get(stepper.ready.remote())
            except self.ray.exceptions.RayActorError:
                return actor.remote(parcel)
            return stepper

        self.steppers = list(map(living, [actor.remote(parcel) for _ in range(count)]))
        self.pools = itertools.count()

    def results(self, pending: list[Any]) -> list[Any]:
        try:
            return self.ray.get(pending)
        except self.ray.exceptions.RayError as error:
            raise EnvironmentFault(
                f"a process on the cluster that steps the environment failed: {error}"
            ) from None

    def close(self) -> None:
        closing = [stepper.close.remote() for stepper in self.steppers]  # killing tidies nothing
        self.ray.wait(closing, num_returns=len(closing), timeout=2)
        for stepper in self.steppers:
            self.ray.kill(stepper)


class RemotePool:
    """Lanes that actors step. Which one does has no effect on the results."""

    independent = True
    local: Sequence[Lane] = ()

    def __init__(self, lanes: int, codec: Codec, actors: Actors) -> None:
        self.buffer = StepBuffer(codec.spec, lanes)
        self._actors, self._number = actors, next(actors.pools)
        self._shares = [
            (stepper, slice(rows.start, rows.stop))
            for stepper, rows in zip(
                actors.steppers, shares(lanes, len(actors.steppers)), strict=True
            )
        ]
        actors.results(
            [
                each.open.remote(self._number, codec, lanes, range(lanes)[rows])
                for each, rows in self._shares
            ]
        )

    def restart(self) -> None:
        self.buffer.clear()

    def advance(self) -> list[Episode]:
        buffer, finished = self.buffer, []
        pending = [
            stepper.advance.remote(
                self._number,
                pickle.dumps([getattr(buffer, name)[rows].tolist() for name in _REQUESTS]),
            )
            for stepper, rows in self._shares
        ]
        for (_, rows), reply in zip(
            self._shares, map(pickle.loads, self._actors.results(pending)), strict=True
        ):
            if isinstance(reply, EnvironmentFault):
                raise reply
            finished += reply[0]
            for array, data in zip(buffer.written, reply[1], strict=True):
                array[rows] = np.frombuffer(data, array.dtype).reshape(array[rows].shape)
        return finished

    def close(self) -> None:
        """The actors outlive a pool, and end with their task."""
