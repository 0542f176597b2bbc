"""Saving all that a run needs to go on exactly, and when to do so."""

from __future__ import annotations

import json
import time
from pathlib import Path
from typing import Any

import numpy as np

from upside.core.errors import Damaged
from upside.core.experience import Clock
from upside.core.protocols import Algorithm
from upside.core.reports import Tally
from upside.core.spec import Spec
from upside.storage.arrays import ArrayFile, open_arrays, save_arrays
from upside.storage.files import move, remove
from upside.storage.folder import CHECKPOINT, FORMER_CHECKPOINT, RunFolder
from upside.task.accounts import Accounts
from upside.training.loop import Loop, state_shapes
from upside.training.state import TrainerState

_SHORTEST_GAP = 5.0  # seconds
_TRAINING_PER_WRITING = 60  # so that checkpoints take under 2% of the time
_BYTES_A_SECOND = 2e8  # assumed until the first write has been timed


def has_checkpoint(folder: RunFolder) -> bool:
    return any((folder.path / name).exists() for name in (CHECKPOINT, FORMER_CHECKPOINT))


def read_state(path: Path, algorithm: Algorithm[Any], spec: Spec) -> Any:
    """Return only the algorithm's state from a checkpoint."""
    with open_arrays(path) as file:
        return file.tree(state_shapes(algorithm, spec, _progress(file)["sized_for"]), "state.")


def _progress(file: ArrayFile) -> dict[str, Any]:
    return json.loads(file.array("progress").tobytes())


class Checkpoints:
    """The latest checkpoint of a folder, and the one before it."""

    def __init__(self, folder: RunFolder, accounts: Accounts) -> None:
        self._accounts = accounts
        self._latest, self._former = folder.path / CHECKPOINT, folder.path / FORMER_CHECKPOINT
        self._written = time.perf_counter()
        self._cost: float | None = None

    def due(self, loop: Loop) -> bool:
        if self._cost is None:
            self._cost = sum(x.nbytes for x in loop.position.state.leaves) / _BYTES_A_SECOND
        gap = max(_SHORTEST_GAP, _TRAINING_PER_WRITING * self._cost)
        return time.perf_counter() > self._written + gap

    def save(self, loop: Loop, state: TrainerState) -> None:
        start = time.perf_counter()
        plain = {
            "standing": vars(state) | {"policies": list(state.policies)},
            "steps": loop.steps,
            "iteration": int(loop.position.clock.iteration),
            "sized_for": loop.sized_for,
            "tally": loop.tally.to_json(),
            "metrics": {name: float(value) for name, value in loop.metrics.items()},
            "phases": loop.phases,
            "endings": loop.position.guard and loop.position.guard.to_json(),
            "simulator_steps": self._accounts.totals(),
        }
        arrays = {
            "progress": np.frombuffer(json.dumps(plain).encode(), np.uint8),
            "state": loop.position.state.tree,
            "lanes": loop.lane_arrays(),
            "policies": state.policies,
        }
        save_arrays(self._latest, arrays, {"steps": loop.steps}, self._former)
        self._written = time.perf_counter()
        self._cost = self._written - start

    def keep_only_latest(self) -> None:
        remove(self._former)

    def restore(self, loop: Loop) -> tuple[TrainerState, list[str]]:
        """Put the loop where the latest sound checkpoint stands. Return also what went amiss."""
        failures: list[Damaged] = []
        for path in filter(lambda path: path.exists(), (self._latest, self._former)):
            try:
                with open_arrays(path) as file:
                    plain = _progress(file)
                    learner = file.tree(loop.shapes(plain["sized_for"]), "state.")
                    lanes, like = loop.read_lanes(file, "lanes."), loop.policy_shapes()
                    names = plain["standing"].pop("policies")
                    policies = {name: file.tree(like, f"policies.{name}.") for name in names}
                    state = TrainerState(**plain["standing"], policies=policies)
            except Damaged as failure:
                failures.append(failure)
                continue
            clock = Clock.at(plain["steps"], loop.budget, plain["iteration"])
            notes = loop.restore(learner, plain["sized_for"], lanes, clock)
            loop.guard_offset(plain.get("endings"))
            stepped = plain["steps"] * loop.codec.perception.action_repeat
            self._accounts.carry_over(plain.get("simulator_steps", {"training": stepped}))
            loop.tally, loop.metrics = Tally.from_json(plain["tally"]), plain["metrics"]
            loop.phases.update(plain["phases"])
            if failures:
                move(path, self._latest)  # or the next checkpoint would keep the damaged one
                notes.insert(0, f"{failures[0]}, so the checkpoint before it is used.")
            return state, notes
        raise failures[0]
