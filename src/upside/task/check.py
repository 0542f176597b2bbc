"""Looking an environment over without training on it."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from upside.core.codec import ENDLESS
from upside.core.options import EnvOptions
from upside.core.protocols import Perception
from upside.core.reports import Evaluation
from upside.envs.random_play import RandomPlay, unscaled
from upside.envs.source import resolve
from upside.envs.vector import VectorLanes
from upside.task.probe import Traits
from upside.task.task import Task

_PROBE_STEPS, _EPISODES, _STEPS = 100, 100, 2_000
_SECONDS, _SECONDS_FOR_ONE_EPISODE = 5.0, 20.0


class Finding(NamedTuple):
    name: str  # its key in the JSON
    label: str
    value: Any
    text: str


def inspect_environment(env: Any, perception: Perception, options: EnvOptions) -> Iterator[Finding]:
    """Yield findings as they are made. A fault is raised as training would raise it."""
    with Task(resolve(env, options), perception, options) as task:
        codec = task.codec
        for name in ("observation_space", "action_space"):
            space = str(getattr(codec, name))
            yield Finding(name, name.replace("_", " "), space, space)
        undeclared = f"none declared, so an episode that does not end is cut at {ENDLESS:,} steps"
        limit = f"{codec.limit:,} steps" if codec.limited else undeclared
        yield Finding("time_limit", "time limit", codec.cut_at, limit)

        task.codec = codec = task.probe(_PROBE_STEPS, spare_seconds=_SECONDS / 2)
        mask = f"from {codec.mask_source}" if codec.mask_source else "none"
        yield Finding("mask", "mask", codec.mask_source, mask)
        cost = task.cost.wall / (task.fixed_lanes or 1)
        pace = f"{cost * 1e6:,.0f} µs, or {1 / cost:,.0f} steps a second"
        yield Finding("step_seconds", "step cost", cost, pace)
        if task.vector is None:
            yield from _traits(task.traits)
        yield from _random_play(task)
        yield Finding("faults", "faults", [], "none")


def _traits(traits: Traits) -> Iterator[Finding]:
    fixed = traits.seeded and traits.repeatable
    text = "yes, given the seed" if fixed else "no: one seed gave two outcomes"
    if traits.memory:
        text += f". Reset does not restore {', '.join(traits.memory[:3])}"
    if traits.in_order:
        text += ". Scores come from one new instance, episode after episode"
    yield Finding("deterministic", "deterministic", fixed, text)
    copies = "exclusive" if traits.exclusive else "shared" if traits.shared else "independent"
    texts = {
        "exclusive": "only one can run at a time",
        "shared": "they share state, so each needs a process of its own",
        "independent": "they do not disturb each other",
    }
    yield Finding("copies", "copies", copies, texts[copies])


def _random_play(task: Task) -> Iterator[Finding]:
    codec = unscaled(task.codec)
    lanes = task.single(codec) if task.vector is None else VectorLanes(task.vector, codec)
    play, start, outside = RandomPlay(lanes), time.perf_counter(), 0
    while time.perf_counter() - start < (_SECONDS if play.episodes else _SECONDS_FOR_ONE_EPISODE):
        steps = len(play.steps)
        if steps >= _STEPS and len(play.episodes) >= _EPISODES:
            break
        play.run(steps + 1)
        if steps < _STEPS and not codec.perception.drop_keys:
            outside += not codec.observation_space.contains(lanes.local[0].observation)
    if play.episodes:
        result = Evaluation.of(play.episodes)
        played = f"{len(play.episodes):,} episodes of {result.lengths.mean():,.0f} steps on average"
        played += f", of which {result.cut:,} did not end" * bool(result.cut)
        text = f"{result.mean:,.6g} ± {result.std:,.3g} over {played}"
        yield Finding("random_return", "random return", result.mean, text)
        names = sorted({name.rpartition("/")[0] for name in result.figures})
        yield Finding("figures", "info metrics", names, ", ".join(names) or "no numbers in info")
    else:
        text = f"no episode ended in {len(play.steps):,} steps"
        yield Finding("random_return", "random return", None, text)
    if outside:
        text = f"{outside:,} observations lay outside their space, which training allows"
        yield Finding("outside_space", "outside space", outside, text)
