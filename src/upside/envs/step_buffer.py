"""The arrays through which a collector and its lanes talk, in one block of memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from upside.core.experience import Tensor, TimeStep
from upside.core.spec import Spec

NO_SEED = -1


def _time_step_fields(spec: Spec, lanes: int) -> list[tuple[str, Any, tuple[int, ...]]]:
    return [
        ("vector", np.float32, (lanes, spec.vector_size)),
        *((f"image{i}", np.uint8, (lanes, *shape)) for i, shape in enumerate(spec.images)),
        ("mask", bool, (lanes, spec.discrete_values)),
        ("reward", np.float32, (lanes,)),
        ("elapsed", np.int32, (lanes,)),
        ("info_metrics", np.float32, (lanes, len(spec.info_metrics))),
    ]


def fields_of(memory: Tensor, layout: np.dtype) -> dict[str, Tensor]:
    """View the fields in the bytes of a record, or of records in rows, in NumPy or in JAX."""
    return {
        name: memory[..., start : start + kind.itemsize]
        .view(kind.base)
        .reshape(memory.shape[:-1] + kind.shape)
        for name, (kind, start, *_) in (layout.fields or {}).items()
    }


def arrays_of(time_step: TimeStep) -> tuple[np.ndarray, ...]:
    return time_step.vector, *time_step.images, *time_step[2:]


def time_step_of(fields: dict[str, Tensor]) -> TimeStep:
    images = tuple(array for name, array in fields.items() if name.startswith("image"))
    return TimeStep(fields["vector"], images, *(fields[name] for name in TimeStep._fields[2:]))


class StepBuffer:
    """One record whose fields have a row a lane, so that a step is logged by a single copy.

    The collector writes `action` and `next_seed`. A lane that is `running` takes its action; one
    that is not, or has just finished, begins the episode of its `next_seed` and clears that.
    """

    def __init__(self, spec: Spec, lanes: int, memory: Any = None) -> None:
        self.dtype, unlogged = self._dtypes(spec, lanes)
        memory = bytearray(self.size(spec, lanes)) if memory is None else memory
        self.lanes = lanes
        rest, self.bytes = np.split(np.frombuffer(memory, np.uint8), [unlogged.itemsize])
        record = fields_of(self.bytes, self.dtype)
        self.time_step = time_step_of(record)
        others = fields_of(rest, unlogged)
        self.final = time_step_of(others)  # each lane's last before its latest reset
        self.taken = others["taken"]  # calls of the environment's `step`
        self.cut_at = others["cut_at"]  # if not 0, takes the place of the codec's
        self.action, self.learning_reward = record["action"], record["learning_reward"]
        self.terminated, self.truncated = record["terminated"], record["truncated"]
        self.running, self.seed = record["running"], record["seed"]
        self.next_seed, self.member = record["next_seed"], record["member"]
        self.seeded = record["seeded"]  # false where the environment's own chance ran on instead

    @property
    def written(self) -> list[np.ndarray]:
        """The arrays that lanes write to."""
        time_steps = *arrays_of(self.time_step), *arrays_of(self.final)
        flags = self.terminated, self.truncated, self.running, self.seeded
        counts = self.seed, self.next_seed, self.taken, self.cut_at
        return [*time_steps, *flags, *counts, self.learning_reward]

    def clear(self) -> None:
        self.running[:], self.next_seed[:] = False, NO_SEED

    @classmethod
    def size(cls, spec: Spec, lanes: int) -> int:
        return sum(dtype.itemsize for dtype in cls._dtypes(spec, lanes))

    @staticmethod
    def _dtypes(spec: Spec, lanes: int) -> tuple[np.dtype, np.dtype]:
        fields = [
            *_time_step_fields(spec, lanes),
            ("action", np.float32, (lanes, spec.action_size)),
            ("learning_reward", np.float32, (lanes,)),
            *((name, np.int32, (lanes,)) for name in ("seed", "next_seed", "member")),
            *((name, bool, (lanes,)) for name in ("terminated", "truncated", "running", "seeded")),
        ]
        counts = [(name, np.int64, (lanes,)) for name in ("taken", "cut_at")]
        unlogged = [*counts, *_time_step_fields(spec, lanes)]
        return np.dtype(fields, align=True), np.dtype(unlogged, align=True)
