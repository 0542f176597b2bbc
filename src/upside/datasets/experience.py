"""Passing logged episodes through a lane, to be checked and encoded as live ones are."""

from __future__ import annotations

import dataclasses

import numpy as np

from upside.core.codec import Codec
from upside.core.errors import UsageError
from upside.core.experience import Trajectory
from upside.core.machine import require_memory
from upside.core.observations import BadValue
from upside.core.reports import Tally
from upside.core.spaces import row_of
from upside.datasets.actions import ExactEncoder
from upside.datasets.dataset import Dataset, LoggedEpisode
from upside.envs.lane import Lane
from upside.envs.step_buffer import StepBuffer, fields_of
from upside.envs.transitions import transitions

# A transition holds two time steps, and the learner gets a copy of its own.
_COPIES = 4


def experience_of(dataset: Dataset, codec: Codec) -> tuple[Trajectory, Tally]:
    """Return the episodes one after another in a single lane, and their sums."""
    buffer, tally = StepBuffer(codec.spec, 1), Tally()
    steps = sum(len(episode.rewards) for episode in dataset.episodes)
    rows = steps + len(dataset.episodes)
    shrink = ", or shrink the images with resize and grayscale" if codec.spec.images else ""
    require_memory(
        _COPIES * rows * len(buffer.bytes),
        f"the {steps:,} steps of {dataset.name}",
        f"Give fewer episodes{shrink}.",
    )
    # An episode ends where its log does, whatever the environment's time limit.
    lane = Lane(0, dataclasses.replace(codec, limit=rows), buffer)
    log, filled = np.zeros((rows, len(buffer.bytes)), np.uint8), 0
    encode = ExactEncoder(codec.actions)
    for episode in dataset.episodes:
        filled += _transcribe(episode, _encoded_actions(episode, encode), lane, log[filled:], tally)
    records = fields_of(log[:filled], buffer.dtype)
    before = np.flatnonzero(records["running"][:, 0])
    return transitions(records, np.zeros((filled, 1, 0), np.float32), before, before + 1), tally


def _encoded_actions(episode: LoggedEpisode, encode: ExactEncoder) -> list[np.ndarray]:
    actions: list[np.ndarray] = []
    try:
        for step in range(len(episode.rewards)):
            actions.append(encode(row_of(episode.actions, step)))
    except BadValue as error:
        raise UsageError(
            f"{episode.where(len(actions))} has {error}. Give actions in the units and bounds of "
            "the action space."
        ) from None
    return actions


def _transcribe(
    episode: LoggedEpisode, actions: list[np.ndarray], lane: Lane, log: np.ndarray, tally: Tally
) -> int:
    """Write a row of the step buffer for each state of an episode, and return how many."""
    buffer, row, finished = lane.buffer, 0, None
    try:
        lane.begin(0, *episode.state(0))
    except BadValue as error:
        raise UsageError(f"{episode.where(0)} has {error}") from None
    try:
        while finished is None:
            action = actions[lane.steps]
            # An action that was taken was legal, whatever the mask said.
            lane.sensor.mask[lane.codec.actions.mask_indices(action)] = True
            log[row], row = buffer.bytes, row + 1
            buffer.action[0] = action
            for repeat in range(lane.codec.perception.action_repeat):
                if repeat and (actions[lane.steps] != action).any():
                    break
                lane.steps += 1
                if lane.absorb(episode.step_result(lane.steps - 1)):
                    break
            finished = lane.publish()
    except BadValue as error:
        raise UsageError(f"{episode.where(lane.steps - 1)} leads to {error}") from None
    log[row] = buffer.bytes
    tally.add([finished])
    return row + 1
