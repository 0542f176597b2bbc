"""Studies: the use of all cores, the intervals' coverage, and lanes on Ray.

python benchmarks/studies.py cores
python benchmarks/studies.py coverage
python benchmarks/studies.py rliable      # needs rliable installed
unshare --map-root-user --net python benchmarks/studies.py lanes
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from commands import CORES, ROOT, timed

from upside.report import statistics

UPSIDE = [sys.executable, "-m", "upside", "train"]


def cores():
    run = ["LunarLander-v3", "--steps", 100_000, "--eval-episodes", 20, "--json", "--out"]
    with tempfile.TemporaryDirectory() as out:
        alone = ["taskset", "-c", CORES[0], *UPSIDE, *run]
        timed([*alone, f"{out}/warm", "--steps", 1])
        in_turn = sum(
            timed([*alone, f"{out}/{seed}", "--seed", seed])["whole"] for seed in range(6)
        )
        together = timed([*UPSIDE, *run, f"{out}/study", "--seeds", 6])["whole"]
    print(
        f"Six runs: {in_turn:.1f} s in turn on one core, {together:.1f} s as a study: {together / in_turn:.2f}"
    )


def coverage():
    rng = np.random.default_rng(0)
    kinds = {
        "normal": rng.normal,
        "skewed": lambda size: -rng.gamma(2, size=size),
        "one in five fails": lambda size: rng.normal(size=size) - 10 * (rng.random(size) < 0.2),
    }
    for name, draw in kinds.items():
        cells = []
        for estimate in (statistics.mean, statistics.interquartile_mean):
            truth = estimate(draw(size=1_000_000)).value
            for seeds in (3, 5, 10):
                covered = [
                    low < truth < high for _, low, high in map(estimate, draw(size=(4000, seeds)))
                ]
                cells.append(f"{np.mean(covered):.1%}")
        print(f"| {name} | {', '.join(cells[:3])} | {', '.join(cells[3:])} |")


def rliable():
    from rliable import metrics

    rng, worst = np.random.default_rng(0), 0.0
    for seeds in [3, 5, 10] * 100:
        ours, theirs = rng.integers(20, size=(2, seeds, 1)) * 1.0
        gaps = (
            statistics.mean(ours[:, 0]).value - metrics.aggregate_mean(ours),
            statistics.interquartile_mean(ours[:, 0]).value - metrics.aggregate_iqm(ours),
            statistics.probability_of_improvement(ours[:, 0], theirs[:, 0])
            - metrics.probability_of_improvement(ours, theirs),
        )
        worst = max(worst, *map(abs, gaps))
    print(f"The largest difference from rliable in 300 cases: {worst:.1e}")


def lanes():
    sys.path.append(str(ROOT / "tests"))
    from cluster import two_nodes

    import upside
    from upside.training.launch import training

    def rate(count, address):
        options = upside.Options(steps=10**6, ray=address, env_kwargs={"sleep": 0.02})
        reports = training(
            f"{Path(__file__).with_name('plain_envs.py')}:Plain",
            upside.PPO(n_envs=count, n_steps=64),
            {},
            options,
        )
        first, *_, last = (
            r for r, _ in zip((r for r in reports if hasattr(r, "phases")), range(6), strict=False)
        )
        reports.close()
        seconds = sum(
            last.phases[phase] - first.phases[phase] for phase in ("environment", "acting")
        )
        return (last.steps - first.steps) / seconds

    with two_nodes() as (cluster, _):
        one, many = rate(1, cluster.address), rate(16, cluster.address)
    print(
        f"Steps a second: {one:.1f} with one remote lane, {many:.1f} with 16: {many / one:.1f} times"
    )


globals()[sys.argv[1]]()
