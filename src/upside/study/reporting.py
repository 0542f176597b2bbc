"""Gathering what a report shows of the agents themselves: clips, sweeps and networks."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from upside.agent import load
from upside.core.options import EnvOptions, EvaluationOptions, WatchOptions
from upside.evaluation.saved import sweep
from upside.evaluation.watching import CannotRender, watch
from upside.report.page import Exhibit, check_extras, write_page
from upside.report.plots import sweep_png
from upside.report.results import Entry, Study
from upside.storage.folder import DRAWING
from upside.study.plan import slug

_CLIP_STEPS, _SWEEP_EPISODES = 500, 16


def _exhibits(
    entry: Entry, env: Any, opening: EnvOptions, omissions: list[str]
) -> Iterator[Exhibit]:
    """Show the entry's middle seed, since its best would flatter it."""
    run = sorted(entry.scored, key=lambda run: run.result["mean"])[len(entry.scored) // 2]
    name = f"{entry.label}, seed {run.seed}"
    if (run.folder / DRAWING).exists():
        yield Exhibit(f"{name}: the network", "image/svg+xml", (run.folder / DRAWING).read_bytes())
    try:
        agent = load(run.folder)
        for figure in agent.ranges:
            swept = sweep(
                agent,
                env,
                EvaluationOptions(episodes=_SWEEP_EPISODES, **opening.values()),
                figure,
                None,
            )
            file = f"sweep-{slug(entry.label)}-{slug(figure)}.png"
            yield Exhibit(f"{name}: asked against obtained", "image/png", sweep_png(swept), file)
        with tempfile.TemporaryDirectory() as scratch:
            clip = Path(scratch, "clip.mp4")
            watch(
                agent,
                env,
                WatchOptions(episodes=1, video=str(clip), **opening.values()),
                _CLIP_STEPS,
            )
            yield Exhibit(f"{name}: an episode", "video/mp4", clip.read_bytes())
    except CannotRender:
        pass
    except Exception as error:  # the environment's renderer may raise anything
        omissions.append(f"{name} is not shown in full: {error}")


def write_report(study: Study, out: Path, env: Any, opening: EnvOptions) -> Path:
    check_extras()
    omissions: list[str] = []
    exhibits = [
        each for entry in study.ranked for each in _exhibits(entry, env, opening, omissions)
    ]
    return write_page(
        study, sorted(exhibits, key=lambda each: each.kind, reverse=True), omissions, out
    )
