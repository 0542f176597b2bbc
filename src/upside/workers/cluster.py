"""Sending an environment to a Ray cluster, and stepping lanes there."""

from __future__ import annotations

import hashlib
import itertools
import logging
import os
import pickle
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from upside.core.codec import Codec
from upside.core.errors import EnvironmentFault, UsageError, import_extra
from upside.core.options import EnvOptions
from upside.core.reports import Episode
from upside.envs.lane import Lane, LaneGroup
from upside.envs.pool import shares
from upside.envs.source import load_module, resolve, split
from upside.envs.step_buffer import StepBuffer

_ORDERS = ("action", "running", "next_seed")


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


class Parcel(NamedTuple):
    """An environment, with the source of the user's own modules that it is made from."""

    env: bytes
    files: dict[str, bytes]
    in_file: bool  # whether `env` is "file.py:Name", relative to the files

    @classmethod
    def of(cls, env: Any) -> Parcel:
        place, name = split(env) if isinstance(env, str) else ("", "")
        own = (
            load_module(place)
            if place
            else sys.modules.get(getattr(getattr(env, "func", env), "__module__", ""))
        )
        in_file = place.endswith(".py")
        root = Path(place).parent if in_file else Path.cwd()
        if own and getattr(own, "__file__", None) and "." not in own.__name__ and not in_file:
            root = Path(str(own.__file__)).resolve().parent
        files = {os.path.basename(place): Path(place).read_bytes()} if in_file else {}
        for module_name, module in list(sys.modules.items()):
            path = (
                Path(vars(module).get("__file__") or "/")
                if hasattr(module, "__dict__")
                else Path("/")
            )
            stem = root.joinpath(*module_name.split("."))
            ours = module_name.partition(".")[0] == "upside" or "site-packages" in path.parts
            if not ours and path in (stem.with_suffix(".py"), stem / "__init__.py"):
                files[str(path.relative_to(root))] = path.read_bytes()
        return cls(
            cloudpickle.dumps(f"{os.path.basename(place)}:{name}" if in_file else env),
            files,
            in_file,
        )

    def unpack(self) -> Any:
        """Write the files where this process can import them, and return the environment."""
        digest = hashlib.sha256(pickle.dumps(self.files)).hexdigest()
        if digest not in _unpacked:
            _unpacked[digest] = tempfile.TemporaryDirectory(prefix="upside-")
            for name, source in self.files.items():
                path = Path(_unpacked[digest].name, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(source)
            sys.path.insert(0, _unpacked[digest].name)
        env = pickle.loads(self.env)
        return os.path.join(_unpacked[digest].name, env) if self.in_file else env


_unpacked: dict[str, tempfile.TemporaryDirectory[str]] = {}


class _Stepper:
    """The actor. It keeps a whole buffer for each pool, and steps its own rows of it."""

    def __init__(self, parcel: Parcel, options: EnvOptions) -> None:
        self._parcel, self._options = parcel, options
        self._groups: dict[int, tuple[StepBuffer, LaneGroup, slice]] = {}

    def ready(self) -> None:
        """Answer, to show that this process lives."""

    def open(self, number: int, codec: Codec, lanes: int, rows: range) -> None:
        make, buffer = (
            resolve(self._parcel.unpack(), self._options).make,
            StepBuffer(codec.spec, lanes),
        )
        assert make is not None
        self._groups[number] = (
            buffer,
            LaneGroup(rows, codec, buffer, make),
            slice(rows.start, rows.stop),
        )

    def advance(self, number: int, orders: bytes) -> bytes:
        """Plain bytes go both ways, since Ray takes longer over each array than a step may."""
        buffer, group, rows = self._groups[number]
        for name, values in zip(_ORDERS, pickle.loads(orders), strict=True):
            getattr(buffer, name)[rows] = values
        try:
            finished = group.advance()
        except EnvironmentFault as failure:
            return pickle.dumps(failure)
        return pickle.dumps((finished, [array[rows].tobytes() for array in buffer.written]))

    def close(self) -> None:
        for _, group, _ in self._groups.values():
            group.close()
        while _unpacked:
            _unpacked.popitem()[1].cleanup()


class Actors:
    """Processes spread over a cluster, which step the lanes of one run."""

    def __init__(
        self, address: str, env: Any, options: EnvOptions, lanes: int, mostly_waits: bool
    ) -> None:
        self.ray, parcel = connect_to_ray(address), Parcel.of(env)
        paying = lanes if mostly_waits else int(self.ray.cluster_resources().get("CPU", 1))
        opening = EnvOptions(
            env_kwargs=options.env_kwargs, max_episode_steps=options.max_episode_steps
        )
        actor = self.ray.remote(num_cpus=0, scheduling_strategy="SPREAD", enable_task_events=False)(
            _Stepper
        )
        count = max(min(options.workers or paying, lanes), 1)

        def living(stepper: Any) -> Any:
            """Ray goes on placing actors on a dead node until it misses its heartbeats."""
            try:
                self.ray.get(stepper.ready.remote())
            except self.ray.exceptions.RayActorError:
                return actor.remote(parcel, opening)
            return stepper

        self.steppers = list(map(living, [actor.remote(parcel, opening) for _ in range(count)]))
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
                pickle.dumps([getattr(buffer, name)[rows].tolist() for name in _ORDERS]),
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
