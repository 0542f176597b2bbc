"""Counting every step of the simulator, by what it was taken for."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import numpy as np

from upside.envs.pool import Lanes

PURPOSES = ("training", "probing", "replaying", "until", "selection", "scoring")


class Accounts:
    """Steps count as training, except within `spending`."""

    def __init__(self) -> None:
        self._purpose = "training"
        self._steps = dict.fromkeys(PURPOSES, 0)
        self._counters: list[np.ndarray] = []

    def watch[Counted: Lanes](self, lanes: Counted) -> Counted:
        self._counters.append(lanes.buffer.taken)
        return lanes

    def add(self, steps: int) -> None:
        """Count steps that no watched lanes took."""
        self._steps[self._purpose] += steps

    def carry_over(self, earlier: Mapping[str, int]) -> None:
        for purpose, steps in earlier.items():
            self._steps[purpose] += steps

    @contextlib.contextmanager
    def spending(self, purpose: str) -> Iterator[None]:
        self._settle()
        before, self._purpose = self._purpose, purpose
        try:
            yield
        finally:
            self._settle()
            self._purpose = before

    def totals(self) -> dict[str, int]:
        self._settle()
        return dict(self._steps)

    def _settle(self) -> None:
        for counter in self._counters:
            self.add(int(counter.sum()))
            counter[:] = 0
