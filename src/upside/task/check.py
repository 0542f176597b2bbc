"""Looking an environment over without training on it."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from upside.core.codec import DEFAULT_LIMIT
from upside.core.options import EnvOptions
from upside.core.protocols import Perception
from upside.core.reports import Episode, Evaluation
from upside.envs.copies import Borrowed
from upside.envs.probe import fingerprint, random_play
from upside.envs.source import resolve
from upside.task.task import Task

_EPISODES, _STEPS, _SECONDS = 100, 2_000, 5.0


class Finding(NamedTuple):
    name: str
    value: Any
    text: str


def inspect_environment(env: Any, perception: Perception, options: EnvOptions) -> Iterator[Finding]:
    """Yield findings as they are made. A fault is raised as training would raise it."""
    with Task(resolve(env, options), perception, options) as task:
        codec = task.codec
        for name in ("observation_space", "action_space"):
            yield Finding(name, str(getattr(codec, name)), str(getattr(codec, name)))
        undeclared = f"none declared, so episodes are cut at {DEFAULT_LIMIT:,} steps"
        yield Finding(
            "time_limit",
            codec.limit,
            undeclared if codec.limit == DEFAULT_LIMIT else f"{codec.limit:,} steps",
        )
        with task.calibrating():
            pass
        codec = task.codec

        episodes: list[Episode] = []
        steps = outside = 0
        with contextlib.closing(task.lanes(1)) as lanes:
            play, lane = random_play(lanes, codec), lanes.local[0]
            next(play)
            seconds, deadline = 0.0, time.perf_counter() + _SECONDS
            while not episodes or (
                time.perf_counter() < deadline and (len(episodes) < _EPISODES or steps < _STEPS)
            ):
                start = time.perf_counter()
                episodes += next(play)
                seconds, steps = seconds + time.perf_counter() - start, steps + lanes.buffer.lanes
                if steps <= _STEPS and not perception.drop_keys:
                    outside += not codec.observation_space.contains(lane.observation)
        yield Finding(
            "mask", lane.mask_source, f"from {lane.mask_source}" if lane.mask_source else "none"
        )
        cost = task.cost.wall / lanes.buffer.lanes or seconds / steps
        yield Finding(
            "step_seconds", cost, f"{cost * 1e6:,.0f} µs, or {1 / cost:,.0f} steps a second"
        )
        if not task.is_vector:
            with contextlib.closing(task.make()) as one:
                again = functools.partial(Borrowed, one)
                same = (
                    len({fingerprint(make, codec, 200) for make in (again, again, task.make)}) == 1
                )
            advice = "no: one seed gave two outcomes. Draw all chance from self.np_random"
            yield Finding("deterministic", same, "yes, given the seed" if same else advice)
        result = Evaluation.of(episodes)
        played = f"{len(episodes):,} episodes of {result.lengths.mean():,.0f} steps on average"
        yield Finding(
            "random_return", result.mean, f"{result.mean:,.6g} ± {result.std:,.3g} over {played}"
        )
        names = sorted({name.rpartition("/")[0] for name in result.figures})
        yield Finding("figures", names, ", ".join(names) or "no numbers in info")
        if outside:
            text = f"{outside:,} observations lay outside their space, which training allows"
            yield Finding("outside_space", outside, text)
        yield Finding("faults", [], "none")
