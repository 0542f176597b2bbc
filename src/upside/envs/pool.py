"""Lanes of plain Gymnasium environments in this process."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from upside.core.codec import Codec
from upside.core.reports import Episode
from upside.envs.lane import Lane, LaneGroup
from upside.envs.step_buffer import StepBuffer


class Lanes(Protocol):
    """Environments that do what their buffer asks."""

    buffer: StepBuffer
    independent: bool  # whether one lane can start an episode while others are in theirs

    @property
    def local(self) -> Sequence[Lane]:
        """The lanes in this process."""

    def restart(self) -> None:
        """Abandon every episode, so that each lane's next one comes from its `next_seed`."""

    def advance(self) -> list[Episode]:
        """Step or start each lane once, and return the episodes that finished, by lane."""

    def close(self) -> None: ...


class Pool:
    independent = True

    def __init__(self, lanes: int, codec: Codec, make: Callable[[], Any]) -> None:
        self.buffer = StepBuffer(codec.spec, lanes)
        group = LaneGroup(range(lanes), codec, self.buffer, make)
        self.local, self.advance, self.close = group.lanes, group.advance, group.close
        self.restart = self.buffer.clear
