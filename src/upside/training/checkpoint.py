"""Saving all that a run needs to go on exactly, and when to do so."""

from __future__ import annotations

import dataclasses
import json
import time
from dataclasses import dataclass, field

import numpy as np

from upside.core.errors import Damaged
from upside.core.experience import Clock
from upside.core.protocols import Policy
from upside.core.reports import Tally
from upside.storage.arrays import open_arrays, save_arrays
from upside.storage.files import move, remove
from upside.storage.folder import CHECKPOINT, FORMER_CHECKPOINT, RunFolder
from upside.training.loop import Loop

_SHORTEST_GAP = 5.0  # seconds
_TRAINING_PER_WRITING = 60  # so that checkpoints take under 2% of the time
_BYTES_A_SECOND = 2e8  # assumed until the first write has been timed


@dataclass
class TrainerState:
    """What the trainer knows about a run, besides the loop's own state."""

    budget: int
    seconds: float = 0.0
    rows: list[dict[str, float]] = field(default_factory=list)  # of the metrics
    next_check: int = 0  # the step after which `until` is next tested
    reached: bool = False  # whether that ended the run
    peak: int | None = None  # the step at which the training return was highest
    candidates: list[int] = field(default_factory=list)  # the steps of others that may be the best
    policies: dict[str, Policy] = field(default_factory=dict)  # of those steps, and "untrained"


class Checkpoints:
    """The latest checkpoint of a folder, and the one before it."""

    def __init__(self, folder: RunFolder) -> None:
        self._latest, self._former = folder.path / CHECKPOINT, folder.path / FORMER_CHECKPOINT
        self._written = time.perf_counter()
        self._cost: float | None = None

    def due(self, loop: Loop) -> bool:
        if self._cost is None:
            self._cost = sum(x.nbytes for x in loop.position.state.leaves) / _BYTES_A_SECOND
        gap = max(_SHORTEST_GAP, _TRAINING_PER_WRITING * self._cost)
        return time.perf_counter() > self._written + gap

    def save(self, loop: Loop, trainer_state: TrainerState) -> None:
        start = time.perf_counter()
        plain = {
            "standing": vars(trainer_state) | {"policies": list(trainer_state.policies)},
            "steps": loop.steps,
            "iteration": int(loop.position.clock.iteration),
            "sized_for": loop.sized_for,
            "tally": dataclasses.asdict(loop.tally),
            "metrics": {name: float(value) for name, value in loop.metrics.items()},
            "phases": loop.phases,
        }
        arrays = {
            "progress": np.frombuffer(json.dumps(plain).encode(), np.uint8),
            "state": loop.position.state.tree,
            "lanes": loop.lane_arrays(),
            "policies": trainer_state.policies,
        }
        save_arrays(self._latest, arrays, {"steps": loop.steps}, self._former)
        self._written = time.perf_counter()
        self._cost = self._written - start

    def keep_only_latest(self) -> None:
        remove(self._former)

    def restore(self, loop: Loop) -> tuple[TrainerState | None, list[str]]:
        """Put the loop where the latest sound checkpoint stands. Return also what went amiss."""
        failures: list[Damaged] = []
        for path in filter(lambda path: path.exists(), (self._latest, self._former)):
            try:
                with open_arrays(path) as file:
                    plain = json.loads(file.array("progress").tobytes())
                    state = file.tree(loop.shapes(plain["sized_for"]), "state.")
                    lanes, like = loop.read_lanes(file, "lanes."), loop.policy_shapes()
                    names = plain["standing"].pop("policies")
                    policies = {name: file.tree(like, f"policies.{name}.") for name in names}
                    trainer_state = TrainerState(**plain["standing"], policies=policies)
            except Damaged as failure:
                failures.append(failure)
                continue
            clock = Clock.at(plain["steps"], loop.budget, plain["iteration"])
            notes = loop.restore(state, plain["sized_for"], lanes, clock)
            loop.tally, loop.metrics = Tally(**plain["tally"]), plain["metrics"]
            loop.phases.update(plain["phases"])
            if failures:
                move(path, self._latest)  # or the next checkpoint would keep the damaged one
                notes.insert(0, f"{failures[0]}, so the checkpoint before it is used.")
            return trainer_state, notes
        if failures:
            raise failures[0]
        return None, []
