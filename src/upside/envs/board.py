"""The arrays through which a collector and its lanes talk, in one block of memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from upside.core.experience import Percept
from upside.core.spec import Spec

NO_SEED = -1


def _percept_fields(spec: Spec, lanes: int) -> list[tuple[str, Any, tuple[int, ...]]]:
    return [
        ("vector", np.float32, (lanes, spec.vector_size)),
        *((f"image{i}", np.uint8, (lanes, *shape)) for i, shape in enumerate(spec.images)),
        ("mask", bool, (lanes, spec.options)),
        ("reward", np.float32, (lanes,)),
        ("elapsed", np.int32, (lanes,)),
    ]


def percept_of(record: np.ndarray) -> Percept:
    """View the percept in a record, or in an array of records."""
    images = tuple(record[name] for name in record.dtype.names or () if name.startswith("image"))
    return Percept(record["vector"], images, record["mask"], record["reward"], record["elapsed"])


class Board:
    """One record whose fields have a row a lane, so that a step is logged by a single copy.

    The collector writes `action` and `next_seed`. A lane that is `running` takes its action; one
    that is not, or has just finished, begins the episode of its `next_seed` and clears that.
    """

    def __init__(self, spec: Spec, lanes: int, memory: Any = None) -> None:
        self.dtype, final = self._dtypes(spec, lanes)
        memory = bytearray(self.size(spec, lanes)) if memory is None else memory
        self.lanes = lanes
        self.bytes = np.frombuffer(memory, np.uint8, self.dtype.itemsize)
        record = np.ndarray((), self.dtype, memory)
        self.percept = percept_of(record)
        self.final = percept_of(
            np.ndarray((), final, memory, self.dtype.itemsize)
        )  # before a reset
        self.action, self.learning_reward = record["action"], record["learning_reward"]
        self.terminated, self.truncated = record["terminated"], record["truncated"]
        self.running, self.seed = record["running"], record["seed"]
        self.next_seed = record["next_seed"]

    def clear(self) -> None:
        self.running[:], self.next_seed[:] = False, NO_SEED

    @classmethod
    def size(cls, spec: Spec, lanes: int) -> int:
        return sum(dtype.itemsize for dtype in cls._dtypes(spec, lanes))

    @staticmethod
    def _dtypes(spec: Spec, lanes: int) -> tuple[np.dtype, np.dtype]:
        fields = [
            *_percept_fields(spec, lanes),
            ("action", np.float32, (lanes, spec.action_size)),
            ("learning_reward", np.float32, (lanes,)),
            *((name, np.int32, (lanes,)) for name in ("seed", "next_seed")),
            *((name, bool, (lanes,)) for name in ("terminated", "truncated", "running")),
        ]
        return np.dtype(fields, align=True), np.dtype(_percept_fields(spec, lanes), align=True)
