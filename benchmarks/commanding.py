"""Commands and logs: how closely agents deliver what they are asked for.

    python benchmarks/commanding.py [lander cartpole fill-rate clone] [--seeds 0 1 2] [--keep DIR]

Each command gets 100 fresh episodes. Settings were tuned on seeds from 100 up.
"""

import argparse
import itertools
import tempfile

import numpy as np
from commands import WAREHOUSE, on_all_cores, upside

INVENTORY = f"{WAREHOUSE}:Inventory-v0"
STEADY = "gamma=0.97 gae_lambda=0.8 n_steps=64 batch_size=512 ent_coef=0.002"


def swept(run, flags):
    sweep = upside(f"evaluate {run} --sweep {flags}")
    asked, means, medians = (np.array(sweep[key]) for key in ("asked", "means", "median_misses"))
    return asked, abs(means - asked), medians


def train(flags, seed, out):
    return upside(f"train {flags}", "--seed", seed, "--out", out)


def record(policy, episodes, seed, out):
    flags = f"--policy {WAREHOUSE}:{policy} --episodes {episodes} --seed {seed}"
    return upside(f"record {INVENTORY} {flags} --out {out}-logs")["out"]


def lander(seed, out):
    train("LunarLander-v3 --algo udrl-advantage --steps 2950000", seed, out)
    _, misses, medians = swept(out, "--asked -100 -50 0 50 100 150 200 250")
    return {
        "miss of the mean (20)": misses.mean(),
        "miss of the median episode (30)": medians.mean(),
    }


def cartpole(seed, out):
    train("CartPole-v1 --algo udrl-advantage", seed, out)
    asked, _, medians = swept(out, "--asked 50 100 150 200 250 300 350 400 450")
    return {"worst median miss, % (5)": 100 * (medians / asked).max()}


def fill_rate(seed, out):
    logs = record("MixedPlanner", 200, seed, out)
    train(f"--data {logs} --algo udrl-advantage --set commands=fill_rate", seed, out)
    _, misses, _ = swept(
        out, f"fill_rate --env {INVENTORY} --asked 0.7 0.75 0.8 0.85 0.9 0.94 0.97"
    )
    return {"worst miss of the mean (0.015)": misses.max()}


def clone(seed, out):
    logs, scoring = (
        record("heuristic", 100, seed, out),
        f"--baseline {WAREHOUSE}:heuristic --eval-episodes 100",
    )
    run = train(f"{INVENTORY} --data {logs} --steps 997000 --set {STEADY} {scoring}", seed, out)
    return {"return": run["mean"], "the heuristic's": run["baseline"]["mean"]}


CASES = {"lander": lander, "cartpole": cartpole, "fill-rate": fill_rate, "clone": clone}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--keep", help="A folder to keep the runs in.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, jobs = (
            arguments.keep or scratch,
            list(itertools.product(arguments.cases, arguments.seeds)),
        )
        results = on_all_cores(
            lambda job: CASES[job[0]](job[1], f"{folder}/{job[0]}-{job[1]}"), jobs
        )
        for case in arguments.cases:
            own = list(itertools.islice(results, len(arguments.seeds)))
            for name in own[0]:
                values = [result[name] for result in own]
                each = ", ".join(f"{value:,.6g}" for value in values)
                print(f"| {case} | {name} | {np.median(values):,.6g} | {each} |", flush=True)


if __name__ == "__main__":
    main()
