"""What makes two tasks the same: their code, and their behaviour on fixed seeds and actions."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from upside.envs.random_play import RandomPlay
from upside.inspection.contents import digest
from upside.task.code import Code
from upside.task.probe import FEWEST_STEPS, MOST_STEPS

_TOLERANCE = 1e-6  # machines round differently


class Identity(NamedTuple):
    code: Code
    behaviour: dict[str, Any] | None  # None where a seed does not fix it

    @classmethod
    def from_json(cls, data: dict[str, Any] | None) -> Identity | None:
        return None if data is None else cls(data["code"], data["behaviour"])

    def behaves_like(self, other: Identity) -> bool:
        """Whether nothing tells their behaviour apart, over the steps that both have recorded."""
        ours, theirs = self.behaviour, other.behaviour
        if ours is None or theirs is None or ours["perception"] != theirs["perception"]:
            return True
        for steps in ours["sums"].keys() & theirs["sums"].keys():
            first, second = (np.array(each["sums"][steps], float) for each in (ours, theirs))
            if (abs(first - second) > _TOLERANCE * np.maximum(first[-1], second[-1])).any():
                return False
        return True


def behaviour_of(play: RandomPlay) -> dict[str, Any]:
    """Sum up a play's rewards, observations and endings, for several lengths of it."""
    steps = play.steps
    weights = 1.5 + np.cos(np.arange(len(steps[0].numbers)))
    columns = np.array([(s.reward, s.numbers @ weights, s.rest, s.over) for s in steps])
    weighted = columns * (1.5 + np.sin(np.arange(len(steps))))[:, None]  # so that order matters
    sums = {
        str(length): [weighted[:length].sum(0).tolist(), abs(weighted[:length]).sum(0).tolist()]
        for length in range(FEWEST_STEPS, len(steps) + 1)
        if length % FEWEST_STEPS == 0 or length == MOST_STEPS
    }
    codec = play.lanes.local[0].codec
    perception = codec.perception.values(), play.lanes.buffer.lanes
    return {"perception": digest(repr(perception)), "sums": sums}
