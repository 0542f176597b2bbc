"""Rebuilding the open episodes of Python environments from their seeds and actions."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from upside.core.actions import ActionCodec
from upside.envs.board import NO_SEED, arrays_of, fields_of, percept_of
from upside.envs.pool import Lanes


class Trail(NamedTuple):
    """How the lanes came to stand where a window left them. Its arrays are never written to."""

    numbers: np.ndarray  # of each lane's next episode
    board: np.ndarray  # its bytes; none where no episode is open
    carry: np.ndarray
    origins: np.ndarray  # the seed of each lane's latest seeded reset
    ages: np.ndarray  # steps since then
    actions: tuple[np.ndarray, ...]  # [time, lane, action] of the windows that reach back so far

    @classmethod
    def blank(cls, numbers: np.ndarray) -> Trail:
        none = np.zeros(len(numbers), np.int32)
        return cls(
            numbers.copy(), np.zeros(0, np.uint8), np.zeros((0, 0), np.float32), none, none, ()
        )

    def extended(
        self,
        log: np.ndarray,
        records: dict[str, np.ndarray],
        carry: np.ndarray,
        numbers: np.ndarray,
    ) -> Trail:
        """Add a window, from the log of its boards: one for each step, and the last."""
        seeded, length = records["seeded"] & (records["elapsed"] == 0), len(log) - 1
        since, began = seeded[::-1].argmax(0), seeded.any(0)
        ages = np.where(began, since, self.ages + length)
        origins = np.where(
            began, records["seed"][length - since, np.arange(len(ages))], self.origins
        )
        actions = (*self.actions, records["action"][1:].copy())
        needed = int(ages.max()) // length + 1
        return Trail(numbers.copy(), log[-1].copy(), carry, origins, ages, actions[-needed:])

    def to_arrays(self) -> dict[str, np.ndarray]:
        return self._asdict() | {"actions": np.array(self.actions, np.float32)}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Trail:
        return cls(**arrays | {"actions": tuple(arrays["actions"])})  # type: ignore[arg-type]


def retrace(trail: Trail, lanes: Lanes, codec: ActionCodec) -> int:
    """Play the trail again. Restart the lanes that do not end where it did, and say how many."""
    board, then = lanes.board, fields_of(trail.board, lanes.board.dtype)
    actions, lost = np.concatenate(trail.actions), np.zeros(board.lanes, bool)
    lanes.restart()
    # Each lane sets out so that all arrive together.
    for back in range(int(trail.ages.max()), -1, -1):
        if back < len(actions):
            board.action[:] = actions[-back - 1]
        for lane in np.flatnonzero(board.running):
            lost[lane] |= not codec.allows(board.percept.mask[lane], board.action[lane])
        board.running[lost] = False
        board.next_seed[:] = np.where((trail.ages >= back) & ~lost, trail.origins, NO_SEED)
        lanes.advance()
    for now, before in zip(arrays_of(board.percept), arrays_of(percept_of(then)), strict=True):
        lost |= (now != before).reshape(board.lanes, -1).any(1)
    if lost.any():
        board.clear()
        board.next_seed[lost] = then["seed"][lost]
        lanes.advance()
    board.running[:], board.seed[:], board.next_seed[:] = True, then["seed"], then["next_seed"]
    return int(lost.sum())
