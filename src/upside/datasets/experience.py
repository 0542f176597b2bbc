"""Passing logged episodes through a lane, to be checked and perceived as live ones are."""

from __future__ import annotations

import numpy as np
import psutil

from upside.core.codec import Codec
from upside.core.errors import UsageError
from upside.core.experience import Trajectory
from upside.core.observations import BadValue
from upside.core.reports import Tally
from upside.core.spaces import row_of
from upside.datasets.dataset import Dataset, Logged
from upside.envs.lane import Lane
from upside.envs.step_buffer import StepBuffer, fields_of
from upside.envs.transitions import transitions


def experience_of(dataset: Dataset, codec: Codec) -> tuple[Trajectory, Tally]:
    """Return the episodes one after another in a single lane, and their sums."""
    buffer, tally = StepBuffer(codec.spec, 1), Tally()
    rows = sum(len(episode.rewards) + 1 for episode in dataset.episodes)
    if 4 * rows * len(buffer.bytes) > psutil.virtual_memory().available:
        raise UsageError(
            f"the {rows:,} steps of {dataset.name} do not fit in memory. Give fewer episodes, or "
            "shrink the images with resize and grayscale."
        )
    lane, log, filled = Lane(0, codec, buffer), np.zeros((rows, len(buffer.bytes)), np.uint8), 0
    for episode in dataset.episodes:
        filled += _transcribe(episode, lane, log[filled:], tally)
    records = fields_of(log[:filled], buffer.dtype)
    before = np.flatnonzero(records["running"][:, 0])
    return transitions(records, np.zeros((filled, 1, 0), np.float32), before, before + 1), tally


def _transcribe(episode: Logged, lane: Lane, log: np.ndarray, tally: Tally) -> int:
    """Write a row of the buffer for each state of an episode, and return how many."""
    buffer, actions = lane.buffer, lane.codec.actions
    row, finished, step = 0, None, 0

    def action_at(step: int) -> np.ndarray:
        return actions.encode(row_of(episode.actions, step))

    try:
        lane.begin(0, *episode.seen(0))
        while finished is None:
            step = lane.steps
            action = action_at(step)
            # What was done was possible, whatever the mask said.
            lane.sensor.mask[actions.options_of(action)] = True
            log[row], row = buffer.bytes, row + 1
            buffer.action[0] = action
            for repeat in range(lane.codec.perception.action_repeat):
                if repeat and (action_at(lane.steps) != action).any():
                    break
                step, lane.steps = lane.steps, lane.steps + 1
                if lane.absorb(episode.outcome(step)):
                    break
            finished = lane.publish()
    except BadValue as error:
        raise UsageError(f"{episode.where(step)} has {error}") from None
    log[row] = buffer.bytes
    tally.add([finished])
    return row + 1
