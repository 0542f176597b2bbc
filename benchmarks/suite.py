"""The no-flags suite: each task is given as a function and a budget, and nothing else.

    python benchmarks/suite.py --keep runs/suite                # all rows; goes on where it stopped
    python benchmarks/suite.py Pendulum Taxi --seeds 10         # some rows, one seed

Beside the extras box2d and mujoco, it needs shimmy, dm_control, popgym, minigrid and minatar.
Each run has one core, and as many run at once as there are cores. Settings were tuned on seeds from
100 up, so those are never reported.
"""

import argparse
import itertools
import json
import os
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
from commands import on_all_cores, one_core, timed
from suite_tasks import MUJOCO, SUITE, held_out_saving

ROWS = SUITE | MUJOCO
MUJOCO_TARGET = 0.9


def train_here(name, seed, out):
    """Train, or go on, and print the result."""
    import upside

    row = ROWS[name]
    if Path(out, "run.json").exists():
        agent = upside.resume(out, row.make, progress=False)
    else:
        agent = upside.train(row.make, steps=row.steps, seed=int(seed), out=out, progress=False)
    verdict = agent.verdict.agent
    if name == "Battery":
        score = held_out_saving(agent)
    else:  # a verdict has fewer episodes where they are long
        score = (verdict if len(verdict.returns) == 100 else upside.evaluate(agent, row.make)).mean
    result = {
        "score": score,
        "algorithm": agent.algorithm.name,
        "seconds": json.loads(Path(out, "result.json").read_text())["seconds"],
        "megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }
    print(json.dumps(result))


def train(name, seed, keep):
    out = Path(keep, f"{name}-{seed}")
    if not (kept := out / "benchmark.json").exists():
        with one_core() as pinned:
            command = [*pinned, sys.executable, __file__, "--here", name, seed, out]
            kept.write_text(json.dumps(timed(command, MUJOCO_GL="disable")))
    return json.loads(kept.read_text())


def shown(score):
    return f"{score:,.0f}" if abs(score) >= 1000 else f"{score:.4g}"


def print_row(name, results):
    """Return the median score."""
    row, scores = ROWS[name], [result["score"] for result in results]
    median = np.median(scores)
    missed = " **missed**" * (name in SUITE and bool(median < row.target))
    cells = [
        name,
        f"{row.steps:,}",
        f"`{results[0]['algorithm']}`",
        shown(row.target),
        shown(median) + missed,
        ", ".join(map(shown, scores)),
        f"{np.median([result['seconds'] for result in results]):.0f}",
        f"{max(result['megabytes'] for result in results):,.0f}",
    ]
    print("|", " | ".join(cells), "|", flush=True)
    return median


def report(names, seeds, keep):
    print(
        "| Task | Steps | Chosen | Target | Median | Each seed | Seconds | MB |\n"
        + "|---" * 8
        + "|"
    )
    finished = on_all_cores(lambda job: train(*job, keep), itertools.product(names, seeds))
    medians = {n: print_row(n, list(itertools.islice(finished, len(seeds)))) for n in names}
    if reached := [medians[name] >= SUITE[name].target for name in names if name in SUITE]:
        print(f"\n{sum(reached)} of {len(reached)} rows reach their target.")
    if MUJOCO.keys() <= medians.keys():
        shares = [(medians[n] - r.random) / (r.target - r.random) for n, r in MUJOCO.items()]
        print(f"MuJoCo, normalised mean: {np.mean(shares):.2f}, against {MUJOCO_TARGET}.")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", choices=ROWS, metavar="TASK", help=", ".join(ROWS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--keep", type=os.path.abspath, help="A folder to keep the runs in.")
    parser.add_argument("--here", nargs=3, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.here:
        return train_here(*given.here)
    with tempfile.TemporaryDirectory() as scratch:
        return report(given.names or list(ROWS), given.seeds, given.keep or scratch)


if __name__ == "__main__":
    main()
