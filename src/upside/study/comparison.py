"""Training several algorithms on several seeds, with one budget."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import Any

from upside import algorithms
from upside.core.errors import Damaged, UsageError
from upside.core.options import Options, ResumeOptions
from upside.evaluation.evaluator import EPISODES
from upside.report.results import Study
from upside.report.text import duration, number
from upside.storage import trust
from upside.storage.files import read_json, reading, remove, subfolder, write_beside
from upside.storage.folder import FAILURE, RESULT, RUN, STUDY, RunFolder
from upside.study.conditions import Conditions
from upside.study.entrants import Entrant, Entrants, Kind, OwnCode, entrants, one_from_each_family
from upside.study.executors import Executor, Say, executor
from upside.study.jobs import Job, JobResult
from upside.study.plan import Plan, holding, read_study, recorded_options, run_folder
from upside.task.record import reopening, with_recorded_arguments
from upside.training.presets import Auto
from upside.training.warm_start import WarmStart


def new_study(
    env: Any, given: Entrants | None, changes: Mapping[str, Any], options: Options, say: Say
) -> tuple[Conditions, list[Entrant]]:
    """Probe the environment, and settle the entries and the budget."""
    if given is None and options.start_from:
        given = WarmStart.open(options.start_from, None, changes).agent.algorithm.name
    listed = [each.over(changes) for each in entrants("ppo" if given is None else given)]
    conditions = Conditions.of(env, listed[0], options, any(e.algorithm is Auto for e in listed))
    if given is None:
        listed = [each.over(changes) for each in one_from_each_family(conditions.task.codec.spec)]
    if len(listed) == 1:  # auto weighs the cost of a step only while the budget is open
        return conditions.budgeted(listed[0]), [conditions.decided(listed[0], say)]
    conditions = conditions.budgeted(None)
    return conditions, [conditions.decided(each, say) for each in listed]


def recorded_study(
    out: str, env: Any, given: ResumeOptions, own: OwnCode
) -> tuple[Conditions, list[Entrant], Plan]:
    """Reopen the environment and the entries of a comparison or a search."""
    folder = RunFolder(out).path
    plan = read_json(folder / STUDY)
    if given.steps:
        raise UsageError(
            "a study keeps its budget. Extend one of its runs, or start another study."
        )
    with reading(folder / STUDY):
        if plan["kind"] == "tune" and "entries" in plan:
            raise Damaged(f"{folder / STUDY} is damaged (a search has no entries)")
        entries = {"defaults": plan} if plan["kind"] == "tune" else plan["entries"]
        first, *others = itertools.starmap(own.entrant, entries.items())
        if env is None:
            env, given = reopening(plan["environment"], folder, given)
        else:
            given = with_recorded_arguments(plan["environment"], env, given)
        options = Options(**recorded_options(folder, plan) | given.for_runs()).replace(out=out)
    return Conditions.of(env, first, options, plan["kind"] == "tune"), [first, *others], plan


def run_study(conditions: Conditions, listed: list[Entrant], seeds: list[int], say: Say) -> Study:
    """Perform every run that the study's folder does not hold yet."""
    options, root = conditions.options, RunFolder(conditions.options.out or "").path
    # An entry that holds its actions for longer gets fewer of them, and as many environment steps.
    repeats = {e.label: conditions.choice(*e[1:]).algorithm.action_repeat for e in listed}
    budgeted = {
        label: conditions.with_options(
            steps=options.steps and -(-options.steps * min(repeats.values()) // own)
        )
        for label, own in repeats.items()
    }
    entries = {each.label: each.to_json() for each in listed}
    wanted = {"kind": "compare", "entries": entries, "seeds": seeds}
    with holding(conditions.task, options, wanted) as plan:
        jobs, episodes = {}, options.eval_episodes or EPISODES
        for seed, (label, kind, changes) in itertools.product(plan["seeds"], listed):
            folder = subfolder(root, run_folder(root, label, seed).relative_to(root))
            if not (folder / RESULT).exists():
                job = budgeted[label].job(
                    kind, changes | _as_before(kind, folder.parent), seed, folder, episodes
                )
                jobs[f"{label}, seed {seed}"] = job
                trust.remember(job.record)
        if jobs:
            with executor(conditions, listed, len(jobs), say) as pool:
                budget = (
                    duration(options.seconds) if options.seconds else f"{options.steps:,} steps"
                )
                runs = f"{len(jobs)} run{'s' * (len(jobs) > 1)}"
                say(f"{runs} of {budget} on {conditions.task.source.name}, {pool.slots} at a time")
                _perform(pool, jobs, say)
    return read_study(root)


def _as_before(kind: Kind, entry: Path) -> dict[str, Any]:
    """Return the settings of an entry's earlier runs, whatever the defaults have become since."""
    for run in [] if algorithms.is_own(kind) else sorted(entry.glob(f"seed-*/{RUN}")):
        with contextlib.suppress(Damaged), reading(run):
            return {k: v for k, v in read_json(run)["settings"].items() if k != "encoder"}
    return {}


def _perform(pool: Executor, jobs: dict[str, Job], say: Say) -> None:
    waiting, running, done = iter(jobs), dict[Future[JobResult], str](), 0
    while done < len(jobs):
        for name in itertools.islice(waiting, pool.slots - len(running)):
            running[pool.submit(jobs[name])] = name
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            name, result, done = running.pop(future), future.result(), done + 1
            remove(jobs[name].folder / FAILURE)
            if result.failure:
                write_beside(jobs[name].folder / FAILURE, result.failure.encode(errors="replace"))
            text = f"failed: {result.failure}" if result.failure else number(result.score or 0)
            cut = f", with {result.cut} of its episodes cut" * bool(result.cut)
            say(f"{done:>{len(str(len(jobs)))}}/{len(jobs)}  {name}: {text}{cut}")
