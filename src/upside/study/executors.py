"""Where the jobs of a study run: in processes here, on a Ray cluster, or in the caller's own."""

from __future__ import annotations

import contextlib
import math
import os
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from upside.core.errors import EnvironmentFault, UsageError
from upside.core.machine import cores
from upside.storage.files import remove, subfolder, write_bytes
from upside.storage.folder import FAILURE, FORMER_CHECKPOINT, RESULT, RUN
from upside.study import worker
from upside.study.conditions import Conditions
from upside.study.entrants import Entrant
from upside.study.jobs import Job, JobResult, perform
from upside.study.plan import spaces_of
from upside.task.probe import Traits
from upside.workers.cluster import connect_to_ray
from upside.workers.parcel import Parcel, remove_unpacked
from upside.workers.process import Worker

Say = Callable[[str], None]
Files = dict[str, bytes]
_TIME_TO_SAVE = 30.0  # seconds that an interrupted run is given
_TIME_TO_END = 2.0  # and a process that has no run
_SYNC_SECONDS = 60.0  # a remote run sends its checkpoint home this often
_RETRIES = 5  # of a call whose node died


class Executor(ABC):
    """Performs jobs on the task of a study."""

    slots = 1  # jobs at once

    def __init__(self, conditions: Conditions) -> None:
        self._conditions = conditions

    @abstractmethod
    def submit(self, job: Job) -> Future[JobResult]: ...

    @abstractmethod
    def _perform(self, job: Job) -> JobResult: ...

    def _result(self, job: Job) -> JobResult:
        result = self._perform(job)
        return result._replace(failure=result.failure and self._conditions.redacted(result.failure))


class InlineExecutor(Executor):
    """The caller's own process, for a task that no other can be given."""

    def submit(self, job: Job) -> Future[JobResult]:
        future = Future[JobResult]()
        future.set_result(self._result(job))
        return future

    def _perform(self, job: Job) -> JobResult:
        return perform(job, self._conditions.env, self._conditions.options.env_kwargs)


class ParallelExecutor(Executor):
    """Other processes, each waited for by a thread."""

    def __init__(self, conditions: Conditions, parcel: Parcel, cores: int, jobs: int) -> None:
        super().__init__(conditions)
        self.slots = 1 if conditions.task.traits.exclusive else max(min(cores, jobs), 1)
        self._parcel, self._threads = parcel, ThreadPoolExecutor(self.slots)
        self._stopped = threading.Event()

    def submit(self, job: Job) -> Future[JobResult]:
        return self._threads.submit(self._result, job)

    @abstractmethod
    def call(self, function: Callable[..., Any], argument: Any) -> Any:
        """Return `function(parcel, argument)` from another process, or raise EnvironmentFault."""

    def close(self) -> None:
        self._stopped.set()
        self._threads.shutdown(cancel_futures=True)

    def _on_one_core(self, job: Job) -> Job:
        """Start no workers, unless that would take lanes from the run, or they only wait."""
        task = self._conditions.task
        needed = job.options.workers is not None or task.traits.shared or task.cost.mostly_waits
        return job if needed else job.with_options(workers=0)


class ProcessExecutor(ParallelExecutor):
    """A process for each core. One is kept for the next job only if this one left no trace."""

    def __init__(self, conditions: Conditions, parcel: Parcel, jobs: int) -> None:
        super().__init__(conditions, parcel, cores(), jobs)
        self._lock, self._busy = threading.Lock(), list[Worker]()
        self._idle = [self._start() for _ in range(self.slots)]

    def _start(self) -> Worker:
        return Worker(worker.__name__, worker.ONE_THREAD)

    def call(self, function: Callable[..., Any], argument: Any) -> Any:
        with self._lock:
            if self._stopped.is_set():
                raise EnvironmentFault("the study was stopped")
            self._busy.append(process := self._idle.pop() if self._idle else self._start())
        try:
            process.send((function, self._parcel, argument))
            answer, unchanged = process.receive()
        except EnvironmentFault:
            self._release(process, reusable=False)
            raise
        self._release(process, unchanged and self._conditions.task.traits == Traits())
        return answer

    def _release(self, process: Worker, reusable: bool) -> None:
        with self._lock:
            if self._stopped.is_set():  # `close` has it
                return
            self._busy.remove(process)
            if reusable:
                self._idle.append(process)
                return
        process.hang_up()
        process.wait(_TIME_TO_END)

    def _perform(self, job: Job) -> JobResult:
        job = self._on_one_core(job) if 2 * self.slots > cores() else job
        try:
            return self.call(worker.perform_sent, worker.pickled(job))
        except EnvironmentFault as death:
            return JobResult(failure=str(death))

    def close(self) -> None:
        """Let the runs that are under way save and stop."""
        with self._lock:
            self._stopped.set()
        for process in self._busy:
            process.interrupt()
        for process in self._idle:
            process.hang_up()
        for process in (*self._busy, *self._idle):
            process.wait(_TIME_TO_SAVE if process in self._busy else _TIME_TO_END)
            process.hang_up()
        super().close()


class RayExecutor(ParallelExecutor):
    """A new process for each stretch of a job. Files travel with it, so no disk is shared."""

    def __init__(self, conditions: Conditions, parcel: Parcel, jobs: int) -> None:
        self._ray = ray = connect_to_ray(conditions.options.ray or "")
        cpus = int(ray.cluster_resources().get("CPU", 1))
        super().__init__(conditions, parcel.with_files(), cpus, jobs)
        self._remote = ray.remote(
            num_cpus=1,
            max_calls=1,
            max_retries=_RETRIES,
            scheduling_strategy="SPREAD",
            runtime_env={"env_vars": worker.ONE_THREAD},
        )(_on_a_node)

    def call(self, function: Callable[..., Any], argument: Any) -> Any:
        pending = self._remote.remote(function, self._parcel, argument)
        while not self._ray.wait([pending], timeout=0.2)[0]:
            if self._stopped.is_set():
                self._ray.cancel(pending, force=True)
                raise EnvironmentFault("the study was stopped")
        try:
            return self._ray.get(pending)
        except self._ray.exceptions.RayError as error:
            raise EnvironmentFault(str(error)) from None

    def _perform(self, job: Job) -> JobResult:
        # Where a run cannot be resumed exactly, a pause by the clock would change its result.
        seconds = math.inf if self._conditions.task.traits.in_order else _SYNC_SECONDS
        sent = worker.pickled(self._on_one_core(job))
        while True:
            try:
                result, files = self.call(_stretch, (sent, _read(job.folder), seconds))
            except EnvironmentFault as error:
                return JobResult(failure=str(error))
            _write(job.folder, files)
            if result.finished:
                remove(job.folder / FORMER_CHECKPOINT)
            if result.finished or result.failure or result.share >= job.pause_at:
                return result


def _on_a_node(function: Callable[..., Any], parcel: Parcel, argument: Any) -> Any:
    try:
        return function(parcel, argument)
    finally:
        remove_unpacked()


def _stretch(parcel: Parcel, argument: tuple[bytes, Files, float]) -> tuple[JobResult, Files]:
    job, files, seconds = argument
    with tempfile.TemporaryDirectory() as scratch:
        _write(Path(scratch), files)
        result = worker.perform_sent(parcel, job, seconds, scratch)
        return result, {k: v for k, v in _read(Path(scratch)).items() if files.get(k) != v}


def _read(folder: Path) -> Files:
    paths = (path for path in folder.rglob("[!.]*") if path.is_file() and not path.is_symlink())
    return {str(p.relative_to(folder)): p.read_bytes() for p in paths if p.name != FAILURE}


def _write(folder: Path, files: Files) -> None:
    """The description makes a folder a run's, and the result marks the run as finished."""
    for name in sorted(files, key=lambda name: (name != RUN, name == RESULT)):
        subfolder(folder, Path(name).parent)
        write_bytes(folder / name, files[name])


@contextlib.contextmanager
def executor(
    conditions: Conditions, listed: Sequence[Entrant], jobs: int, say: Say
) -> Iterator[Executor]:
    """Give something to submit jobs to, once it has shown that it has the caller's task."""
    task, options, name = conditions.task, conditions.options, conditions.task.source.name
    try:
        parcel, expected = _packed(conditions, listed)
    except UsageError as error:
        refusal = str(error)
    else:
        kind = RayExecutor if options.ray else ProcessExecutor
        with contextlib.closing(kind(conditions, parcel, jobs)) as pool:
            try:
                refusal = pool.call(worker.check, expected)
            except EnvironmentFault as death:
                refusal = str(death)
            if not refusal:
                if task.traits.exclusive:
                    say(f"Only one copy of {name} can run at a time.")
                yield pool
                return
    reason = conditions.redacted(f"the runs on {name} cannot go to other processes: {refusal}.")
    if options.ray:
        raise UsageError(reason)
    if left := _left_behind(conditions):
        raise UsageError(f"{reason} In this one, each would inherit {left} from the one before.")
    say(f"T{reason[1:]} They stay in this one.")
    yield InlineExecutor(conditions)


def _packed(conditions: Conditions, listed: Sequence[Entrant]) -> tuple[Parcel, worker.Expectation]:
    task, options = conditions.task, conditions.options
    if isinstance(conditions.parcel, str):
        raise UsageError(conditions.parcel)
    if os.name != "posix" and not options.ray:
        raise UsageError("that needs Linux or macOS")
    values = [value for each in listed for value in (each.algorithm, *each.changes.values())]
    code = list(filter(callable, [*values, options.baseline]))
    parcel = worker.with_code(conditions.parcel, code)
    expected = worker.Expectation(
        spaces_of(task), task.identity, options.steps, worker.pickled(code)
    )
    return parcel, expected


def _left_behind(conditions: Conditions) -> str | None:
    """Name state that changes an environment's episodes, and that outlasts a run."""
    task = conditions.task
    if task.traits.seeded and task.traits.repeatable:
        return None
    made_anew = task.source.make and not task.fixed_lanes
    lasting = (n for n in task.traits.memory if not (made_anew and n.startswith("self.")))
    return next(lasting, None)
