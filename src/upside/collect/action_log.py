"""Rebuilding the open episodes of Python environments from their seeds and actions."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from upside.core.actions import ActionCodec
from upside.core.stored import stored
from upside.envs.pool import Lanes
from upside.envs.step_buffer import NO_SEED, arrays_of, fields_of, time_step_of


@stored("numbers", "carry", "origins", "ages", "actions", buffer="board")
class ActionLog(NamedTuple):
    """How the lanes came to stand where a window left them. Its arrays are never written to."""

    numbers: np.ndarray  # of each lane's next episode
    buffer: np.ndarray  # its bytes; none where no episode is open
    carry: np.ndarray
    origins: np.ndarray  # the seed of each lane's latest seeded reset
    ages: np.ndarray  # steps since then
    actions: tuple[np.ndarray, ...]  # [time, lane, action] of the windows that reach back so far

    @classmethod
    def blank(cls, numbers: np.ndarray) -> ActionLog:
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
    ) -> ActionLog:
        """Add a window, from the log of its buffers: one for each step, and the last."""
        seeded, length = records["seeded"] & (records["elapsed"] == 0), len(log) - 1
        since, began = seeded[::-1].argmax(0), seeded.any(0)
        ages = np.where(began, since, self.ages + length)
        origins = np.where(
            began, records["seed"][length - since, np.arange(len(ages))], self.origins
        )
        actions = (*self.actions, records["action"][1:].copy())
        needed = int(ages.max()) // length + 1
        return ActionLog(numbers.copy(), log[-1].copy(), carry, origins, ages, actions[-needed:])

    def stacked(self) -> ActionLog:
        """Return the log as it is stored, with the windows of actions in one array."""
        return self._replace(actions=np.array(self.actions, np.float32))  # type: ignore[arg-type]

    def unstacked(self) -> ActionLog:
        return self._replace(actions=tuple(self.actions))


def retrace(action_log: ActionLog, lanes: Lanes, codec: ActionCodec) -> int:
    """Play the log again. Restart the lanes that do not end where it did, and say how many."""
    buffer, then = lanes.buffer, fields_of(action_log.buffer, lanes.buffer.dtype)
    actions, lost = np.concatenate(action_log.actions), np.zeros(buffer.lanes, bool)
    lanes.restart()
    # Each lane sets out so that all arrive together.
    for back in range(int(action_log.ages.max()), -1, -1):
        if back < len(actions):
            buffer.action[:] = actions[-back - 1]
        for lane in np.flatnonzero(buffer.running):
            lost[lane] |= not codec.allows(buffer.time_step.mask[lane], buffer.action[lane])
        buffer.running[lost] = False
        buffer.next_seed[:] = np.where(
            (action_log.ages >= back) & ~lost, action_log.origins, NO_SEED
        )
        lanes.advance()
    for now, before in zip(arrays_of(buffer.time_step), arrays_of(time_step_of(then)), strict=True):
        lost |= (now != before).reshape(buffer.lanes, -1).any(1)
    if lost.any():
        buffer.clear()
        buffer.next_seed[lost] = then["seed"][lost]
        lanes.advance()
    buffer.running[:], buffer.seed[:], buffer.next_seed[:] = True, then["seed"], then["next_seed"]
    return int(lost.sum())
