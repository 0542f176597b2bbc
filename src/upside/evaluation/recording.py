"""Storing episodes of an agent or a rule as a Minari dataset."""

from __future__ import annotations

import contextlib
from pathlib import Path

import numpy as np

from upside.core.options import PlayOptions
from upside.core.reports import Episode, Evaluation
from upside.core.seeds import Purpose, SeedStream
from upside.datasets.minari_files import MinariWriter
from upside.datasets.recorder import EpisodeRecorder
from upside.evaluation.playing import Player, moments
from upside.task.task import Task


def record(task: Task, player: Player, name: str, out: Path, options: PlayOptions) -> Evaluation:
    """Play episodes that evaluation never uses, write them to `out`, and return their scores."""
    seeds = SeedStream.of(options.seed, Purpose.TRAINING).at(np.arange(options.episodes))
    recorder = EpisodeRecorder(task.codec)
    played: list[Episode] = []
    with (
        MinariWriter(out, recorder.spaces, name) as writer,
        contextlib.closing(moments(task, player, seeds)) as steps,
    ):
        for lane, info, action, finished in steps:
            recorder.add(action, lane.observation, lane.reward, info)
            if finished:
                writer.add(recorder.finish(lane.terminated), int(seeds[len(played)]))
                played.append(finished)
    return Evaluation.of(played)
