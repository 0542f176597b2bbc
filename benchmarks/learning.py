"""Learning targets: the median over seeds of the mean of 100 fresh episodes.

    python benchmarks/learning.py               # every row
    python benchmarks/learning.py ppo Taxi      # rows whose command has all of these words

Each run is the real command on one core, and as many run at once as there are cores.
Settings were tuned on seeds from 100 up, so those are never reported.
"""

import argparse
import itertools
import os
import re
import statistics
import tempfile

from commands import ROOT, on_all_cores, upside

# Budgets stand a little under their round figure, since a run finishes its last iteration.
TARGETS = {
    "CartPole-v1 --algo reinforce --steps 990000": 475,
    "CartPole-v1 --algo udrl --steps 990000": 475,
    "CartPole-v1 --algo a2c --steps 499000": 475,
    "CartPole-v1 --algo ppo --steps 99000": 475,
    "CartPole-v1 --algo dqn --steps 49000": 475,
    "CartPole-v1 --algo wann": 475,
    "MountainCar-v0 --algo dqn --steps 119000": -110,
    "Pendulum-v1 --algo ppo": -175,
    "Pendulum-v1 --algo sac --steps 19900": -170,
    "Taxi-v4 --algo ppo --steps 499000": 7,
    "examples/inventory_env.py:Inventory-v0 --algo ppo --steps 499000": -480_000,
    "LunarLander-v3 --algo ppo --steps 999000 --env-kwargs enable_wind=true": 200,
    "LunarLander-v3 --algo reinforce": 200,
    "LunarLander-v3 --algo dqn --steps 499000": 230,
    "LunarLanderContinuous-v3 --algo sac --steps 199000": 250,
    "LunarLander-v3 --algo udrl-advantage --steps 975000": 260,
    "LunarLander-v3 --algo udrl-advantage --steps 1950000 --delay-rewards": 240,
    "InvertedDoublePendulum-v5 --algo udrl-advantage --steps 2970000 --delay-rewards --until 9100": 9000,
    "Swimmer-v5 --algo udrl-advantage --steps 2980000 --delay-rewards --until 255": 250,
    "Swimmer-v5 --algo es": 340,
    "SwingUp-v0 --algo wann": 900,
}


def with_one_shared_weight(run):
    """Score a tuned WANN graph as it was before tuning."""
    from upside import evaluate, load

    agent = load(run)
    agent.policy = agent.policy.sharing(agent.policy.shared_weight)
    return evaluate(agent).mean


def train(command, seed, keep):
    with tempfile.TemporaryDirectory() as scratch:
        out = os.path.join(keep or scratch, re.sub(r"\W+", "-", f"{command} {seed}"))
        result = upside(f"train {command} --seed {seed} --eval-episodes 100 --out", out)
        if "SwingUp" in command:
            result["shared"] = with_one_shared_weight(out)
    return result | {"seconds": result["whole"]}


def row(label, target, scores, results):
    middle = statistics.median(scores)
    each = ", ".join(f"{score:,.1f}" for score in scores)
    steps, seconds = (max(result[key] for result in results) for key in ("steps", "seconds"))
    verdict = "" if middle >= target else " (missed)"
    return f"| {label} | {target:,} | {middle:,.1f}{verdict} | {each} | {steps:,} | {seconds:.0f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--keep", type=os.path.abspath, help="A folder to keep the runs in.")
    arguments = parser.parse_args()
    os.chdir(ROOT)
    chosen = [command for command in TARGETS if all(word in command for word in arguments.words)]
    print("| `upside train` | Target | Median | Each seed | Steps | Seconds |\n" + "|---" * 6 + "|")
    jobs = itertools.product(chosen, arguments.seeds)
    finished = on_all_cores(lambda job: train(*job, arguments.keep), jobs)
    for command in chosen:
        results = list(itertools.islice(finished, len(arguments.seeds)))
        means = [result["mean"] for result in results]
        print(row(f"`{command}`", TARGETS[command], means, results), flush=True)
        if shared := [result["shared"] for result in results if "shared" in result]:
            print(row("The same graphs with one shared weight", 723, shared, results))


if __name__ == "__main__":
    main()
