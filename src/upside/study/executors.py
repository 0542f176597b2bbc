"""Places where the jobs of a study run: processes here, or a Ray cluster."""

from __future__ import annotations

import contextlib
import queue
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import cloudpickle

from upside.core.errors import EnvironmentFault, UsageError
from upside.storage.files import read_json, remove, write_bytes, write_json
from upside.storage.folder import FORMER_CHECKPOINT, RESULT, RUN
from upside.study.jobs import ONE_THREAD, Job, Outcome, perform
from upside.task.task import cores
from upside.workers.cluster import Parcel, connect_to_ray
from upside.workers.group import Worker

_TIME_TO_SAVE = 30.0  # seconds that an interrupted run is given
_LEG_SECONDS = 60.0  # a remote run sends its checkpoint home this often
_RETRIES = 5  # of a leg whose node died


class Place(Protocol):
    slots: int  # jobs at once

    def perform(self, job: Job) -> Outcome: ...

    def stop(self) -> None: ...


class Here:
    """A process for each core, each kept for the next job."""

    def __init__(self, jobs: int) -> None:
        self.slots = min(cores(), jobs)
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        self._all: list[Worker] = []

    def perform(self, job: Job) -> Outcome:
        if job.options.workers is None and 2 * self.slots > cores():
            job = job._replace(options=job.options.replace(workers=0))
        try:
            worker = self._idle.get_nowait()
        except queue.Empty:
            self._all.append(worker := Worker("upside.study.jobs", ONE_THREAD))
        worker.send(cloudpickle.dumps(job))
        try:
            outcome = worker.receive()
        except EnvironmentFault as death:
            return Outcome(failure=str(death))
        self._idle.put(worker)
        return outcome

    def stop(self) -> None:
        for worker in self._all:
            worker.interrupt()
        for worker in self._all:
            worker.wait(_TIME_TO_SAVE)


def _files(folder: Path) -> dict[str, bytes]:
    paths = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("."))
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def _remote_leg(
    job: Job, parcel: Parcel, files: dict[str, bytes]
) -> tuple[Outcome, dict[str, bytes]]:
    with tempfile.TemporaryDirectory() as scratch:
        for name, data in files.items():
            write_bytes(Path(scratch, name), data)
        options = job.options.replace(out=scratch, workers=0)
        return perform(job._replace(env=parcel.unpack(), options=options), _LEG_SECONDS), _files(
            Path(scratch)
        )


class Cluster:
    """A task for each leg of a job. Files travel with it both ways, so no disk is shared."""

    def __init__(self, address: str, env: Any, environment: dict[str, Any], jobs: int) -> None:
        self._ray = connect_to_ray(address)
        self._parcel, self._environment = Parcel.of(env), environment
        self.slots = max(min(int(self._ray.cluster_resources().get("CPU", 1)), jobs), 1)
        where = {
            "num_cpus": 1,
            "scheduling_strategy": "SPREAD",
            "runtime_env": {"env_vars": ONE_THREAD},
        }
        self._task = self._ray.remote(max_retries=_RETRIES, **where)(_remote_leg)
        self._stopped = threading.Event()

    def perform(self, job: Job) -> Outcome:
        while True:
            leg = self._task.remote(job._replace(env=None), self._parcel, _files(job.folder))
            while not self._ray.wait([leg], timeout=0.2)[0]:
                if self._stopped.is_set():
                    self._ray.cancel(leg, force=True)
                    return Outcome()
            try:
                outcome, files = self._ray.get(leg)
            except self._ray.exceptions.RayError as error:
                return Outcome(failure=str(error))
            # The result comes last, since it marks the run as finished.
            for name in sorted(files, key=lambda name: name == RESULT):
                write_bytes(job.folder / name, files[name])
                if name == RUN:
                    write_json(
                        job.folder / RUN,
                        read_json(job.folder / RUN) | {"environment": self._environment},
                    )
            if outcome.finished:
                remove(job.folder / FORMER_CHECKPOINT)
            if outcome.finished or outcome.failure or outcome.share >= job.pause_at:
                return outcome

    def stop(self) -> None:
        self._stopped.set()


class Executor:
    def __init__(self, place: Place, threads: ThreadPoolExecutor) -> None:
        self._place, self._threads, self.slots = place, threads, place.slots

    def submit(self, job: Job) -> Future[Outcome]:
        return self._threads.submit(self._place.perform, job)


@contextlib.contextmanager
def executor(
    address: str | None, env: Any, environment: dict[str, Any], jobs: int
) -> Iterator[Executor]:
    """Give something to submit jobs to. On leaving, those under way here save and stop."""
    try:
        cloudpickle.dumps(env)
    except Exception as error:
        raise UsageError(
            f"the environment cannot be sent to another process ({error}). Give it as file.py:Name."
        ) from None
    place: Place = Cluster(address, env, environment, jobs) if address else Here(jobs)
    with ThreadPoolExecutor(place.slots) as threads:
        try:
            yield Executor(place, threads)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            place.stop()
