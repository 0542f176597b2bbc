"""Gathering what a report shows of the agents themselves: clips, sweeps and networks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from upside.agent import Agent
from upside.core.options import EnvOptions, EvaluationOptions, WatchOptions
from upside.core.secrets import redacted
from upside.evaluation.saved import sweep
from upside.evaluation.watching import CannotRender, watch
from upside.report.page import Exhibit, check_extras, write_page
from upside.report.plots import sweep_png
from upside.report.results import Entry, Study
from upside.storage.files import beside, scratch_folder
from upside.storage.folder import DRAWING
from upside.study.plan import slug

Loader = Callable[[str, Path], Agent]  # given the label of an entry, and one of its runs
_CLIP_STEPS, _SWEEP_EPISODES = 500, 16


def _exhibits(
    entry: Entry, env: Any, opening: EnvOptions, load: Loader, clip: Path, omissions: list[str]
) -> Iterator[Exhibit]:
    """Show the entry's median seed, since its best would flatter it."""
    run = sorted(entry.scored, key=lambda run: run.result["mean"])[len(entry.scored) // 2]
    name = f"{entry.label}, seed {run.seed}"
    if (drawing := beside(run.folder / DRAWING)).exists():
        yield Exhibit(f"{name}: the network", "image/svg+xml", drawing.read_bytes())
    try:
        agent = load(entry.label, run.folder)
        scoring = EvaluationOptions(episodes=_SWEEP_EPISODES, **opening.values())
        for command in agent.ranges:
            plot = sweep_png(sweep(agent, env, scoring, command, None))
            file = f"sweep-{slug(entry.label)}-{slug(command)}.png"
            yield Exhibit(f"{name}: achieved against desired {command}", "image/png", plot, file)
        filming = WatchOptions(episodes=1, video=str(clip), **opening.values())
        watch(agent, env, filming, _CLIP_STEPS)
        yield Exhibit(f"{name}: an episode", "video/mp4", clip.read_bytes())
    except CannotRender:
        pass
    except Exception as error:  # the environment's renderer may raise anything
        reason = redacted(str(error), opening.env_kwargs or {})
        omissions.append(f"{name} could not be played for this page: {reason}")


def write_report(study: Study, out: Path, env: Any, opening: EnvOptions, load: Loader) -> Path:
    check_extras()
    omissions: list[str] = []
    with scratch_folder(out / "clips") as scratch:
        exhibits = [
            each
            for entry in study.ranked
            for each in _exhibits(entry, env, opening, load, scratch / "clip.mp4", omissions)
        ]
    exhibits.sort(key=lambda each: each.kind, reverse=True)
    return write_page(study, exhibits, omissions, out)
