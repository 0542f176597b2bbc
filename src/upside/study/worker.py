"""Sending a study's task and jobs to another process, and what that process does with them."""

from __future__ import annotations

import contextlib
import math
import os
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle

from upside.core.errors import UpsideError, UsageError
from upside.core.protocols import Perception
from upside.core.settings import Settings, field_types
from upside.envs.source import resolve
from upside.inspection.variables import Variables, align, is_users
from upside.study.jobs import JobResult, perform, probe
from upside.study.plan import spaces_of
from upside.task.identity import Identity
from upside.task.task import Task
from upside.training.interrupts import orderly_termination
from upside.workers.main import connect
from upside.workers.parcel import Parcel

# One thread a run: results then do not depend on the cores of the machine that makes them.
ONE_THREAD = {"PJRT_NPROC": "1", "NPROC": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


class Expectation(NamedTuple):
    """What another process must find, before it is given any job."""

    spaces: dict[str, Any]
    identity: Identity
    budget: int | None
    code: bytes  # the algorithms, encoders and baseline, which it must be able to load


def with_code(parcel: Parcel, code: Sequence[Any]) -> Parcel:
    """Add the variables that the user's algorithms, encoders and baseline read."""
    variables = Variables()
    variables.follow(list(code))
    for kind in code:
        if isinstance(kind, type) and issubclass(kind, Settings):
            _evaluate_annotations(kind)
    return parcel._replace(originals=variables.originals | parcel.originals)


def _evaluate_annotations(kind: type[Settings]) -> None:
    """A script's class travels without its module, in which annotations as text are looked up."""
    for base in kind.__mro__:
        if is_users(base.__module__) and (names := vars(base).get("__annotations__")):
            base.__annotations__ = {name: field_types(base)[name] for name in names}


def pickled(value: Any) -> bytes:
    """Pack what can be loaded only after the parcel has been unpacked."""
    try:
        return cloudpickle.dumps(value)
    except Exception as error:  # pickling runs the user's code, which may raise anything
        raise UsageError(f"an algorithm, encoder or baseline cannot be sent ({error})") from None


def check(parcel: Parcel, expected: Expectation) -> str | None:
    """Return how the task differs here from the sender's, if it does."""
    try:
        env, options = parcel.unpack()
        pickle.loads(expected.code)
        perception = Perception(**expected.spaces["perception"])
        with (
            contextlib.chdir(os.getcwd()),
            Task(resolve(env, options), perception, options) as task,
        ):
            if spaces_of(task) != expected.spaces:
                return "it has other spaces there"
            probe(task, expected.budget)
    except Exception as error:
        return _in_words(error)
    return None if expected.identity.behaves_like(task.identity) else "it behaves otherwise there"


def perform_sent(
    parcel: Parcel, job: bytes, seconds: float = math.inf, out: str | None = None
) -> JobResult:
    """Perform a pickled job, in the folder `out` if its own is on another machine."""
    try:
        (env, options), loaded = parcel.unpack(), pickle.loads(job)
    except Exception as error:
        return JobResult(failure=f"the job could not be sent to its process: {_in_words(error)}")
    return perform(
        loaded.with_options(out=out) if out else loaded, env, options.env_kwargs, seconds
    )


def _in_words(error: Exception) -> str:
    return str(error) if isinstance(error, UpsideError) else f"{type(error).__name__}: {error}"


def main() -> None:
    """Answer each call, and say whether the parcel's variables are still as they came."""
    channel = connect()
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt), orderly_termination():
        while True:
            function, parcel, argument = channel.receive()
            answer = function(parcel, argument)
            digests = {name: each._replace(pickled=None) for name, each in parcel.originals.items()}
            channel.send((answer, align(digests) is None))
